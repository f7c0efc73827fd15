"""One module for each section of a recipe, or for each group of keys under `training:`."""
