"""Commits, restores and prunes training state."""
