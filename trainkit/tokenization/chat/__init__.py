"""Chat templates, and the assistant masks that say which of their tokens are trained."""
