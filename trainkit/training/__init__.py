"""Assembles a run, and drives its loop."""
