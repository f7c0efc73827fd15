"""Cleans corpora of duplicates, leaks, wrong languages and misaligned pairs."""
