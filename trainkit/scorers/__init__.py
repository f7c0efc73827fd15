"""Metrics that take a whole corpus's texts at once: COMET, and the user's functions."""
