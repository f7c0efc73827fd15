"""Exports a translation model that was trained from scratch to transformers."""
