"""Holding an answer to a grammar, within limits."""
