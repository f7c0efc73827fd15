"""Estimates what a run holds, and fits it into the memory that there is."""
