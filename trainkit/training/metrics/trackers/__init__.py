"""Sends a run's recipe and metrics to W&B, MLflow or Trackio, each from a process of its own."""
