"""Text files, vocabularies and subword models."""
