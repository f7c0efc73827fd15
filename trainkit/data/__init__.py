"""Turns corpora into each step's batches, as a pure function of recipe, data and position."""
