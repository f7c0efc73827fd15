"""Resolves what a run is, and where it starts, before any tensor exists."""
