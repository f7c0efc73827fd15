"""A corpus's files, their indexes, and which of its records are read when."""
