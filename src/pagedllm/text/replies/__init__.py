"""From an answer's tokens to its text, reasoning and calls of tools."""
