"""From a conversation to the text that its chat template writes."""
