"""Turns hidden states into loss sums."""
