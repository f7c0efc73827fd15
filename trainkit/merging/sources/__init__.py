"""The models that are merged, as tensors by name."""
