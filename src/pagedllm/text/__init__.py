"""Between text and requests."""
