"""Training objectives: each turns a model's output into loss sums."""
