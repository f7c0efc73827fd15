"""The checks that span several sections of a recipe."""
