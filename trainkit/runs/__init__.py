"""The layout of a run folder: its steps, manifests, metrics and lock."""
