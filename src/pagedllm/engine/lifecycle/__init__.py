"""Finding a model's engine, and keeping it true to a model that the user may change."""
