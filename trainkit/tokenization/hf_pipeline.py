"""Moved to `hf_settings`."""

from trainkit.tokenization.hf_settings import PIPELINE_FILE

__all__ = ["PIPELINE_FILE"]
