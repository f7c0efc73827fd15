"""Starts and supervises the ranks of a node."""
