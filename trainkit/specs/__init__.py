"""A model's shape as plain data, which all other packages read in place of its modules."""
