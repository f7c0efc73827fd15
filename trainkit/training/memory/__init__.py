"""Estimates a run's memory, and plans its steps to fit."""
