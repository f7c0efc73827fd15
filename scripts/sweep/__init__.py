"""Trains a tiny model of every text type in transformers for one step, and compares it with transformers."""
