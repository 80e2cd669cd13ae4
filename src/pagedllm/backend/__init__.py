"""transformers' `generate`, on the engine."""
