"""Which pages each request holds, and which are kept for later ones."""
