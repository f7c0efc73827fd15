"""Scores a model on a corpus. Validation and `trainkit evaluate` both come here."""
