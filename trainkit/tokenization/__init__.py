"""Vocabularies, tokenizers and chat templates."""
