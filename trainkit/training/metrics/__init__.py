"""What a run reports: metrics, logs and profiles."""
