"""Images, with no code for each model: the user's own `forward` runs until it calls its language model."""
