"""How a model writes its replies, learned from its chat template."""
