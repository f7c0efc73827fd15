"""Moved to `encoding`."""

from trainkit.data.encoding import check_tokenizer_coverage

__all__ = ["check_tokenizer_coverage"]
