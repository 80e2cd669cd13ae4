"""Guessing an answer's next tokens."""
