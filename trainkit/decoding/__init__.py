"""Greedy, sampled and beam generation."""
