"""Adapters as a column: a shadow holds all of them, and each token has the number of those that it runs with."""
