"""Hugging Face model families: each translates its config and weight names, in both directions."""
