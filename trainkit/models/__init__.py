"""The models that are trained and decoded."""
