"""Initializes a job's process groups, and ends every rank when one fails."""
