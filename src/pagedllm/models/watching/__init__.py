"""Finding the user's code in a model, and noticing what has changed."""
