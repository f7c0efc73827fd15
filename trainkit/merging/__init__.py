"""Model merging, with mergekit's methods and recipes."""
