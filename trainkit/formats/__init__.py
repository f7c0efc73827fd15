"""The one reader and the one writer of model folders."""
