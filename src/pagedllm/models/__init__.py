"""Running the user's own model on pages, without changing it."""
