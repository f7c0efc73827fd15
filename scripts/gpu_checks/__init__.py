"""`scripts/check-gpu`. The supervising process imports only the standard library."""
