"""Data and sequence parallelism for users' own modules and loops."""
