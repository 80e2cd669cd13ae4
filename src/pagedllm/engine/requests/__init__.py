"""A request: what is asked, how far it has come, and what has been found."""
