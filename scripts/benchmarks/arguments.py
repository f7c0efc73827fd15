"""Argument types that the workloads share."""

import argparse
from pathlib import Path


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def absolute_path(text: str) -> Path:
    """Children run in the scratch folder, where a relative path would mean something else."""
    return Path(text).expanduser().absolute()
