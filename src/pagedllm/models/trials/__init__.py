"""Learning a model by running it beside stock, and refusing what would be wrong."""
