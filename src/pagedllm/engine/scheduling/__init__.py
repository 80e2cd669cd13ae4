"""Choosing the tokens of each step."""
