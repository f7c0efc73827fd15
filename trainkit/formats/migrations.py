"""Brings the `config.json` of an older model folder up to date. Frozen: add to it, but change nothing."""

from typing import Any


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Fills in what older writers left out. Version 2 gained keys over time, so it may lack some too."""
    added_since_version_1: dict[str, Any] = {
        "running_text": False,
        "published_tokenizer": None,  # Still left out beside a native tokenizer.
        "corpus_keys": {},
        "answers": False,
        "affix_choices": {},
        "dropout": {},
        "reading": {},
        "lineage": None,
        "adapter": None,
        "quantization": None,
        "backend": "native",
    }
    return added_since_version_1 | config
