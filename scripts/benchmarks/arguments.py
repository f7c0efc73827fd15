"""Arguments that the workloads share."""

import argparse
import os
from pathlib import Path


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def absolute_path(text: str) -> Path:
    """Children run in the scratch folder, where a relative path would mean something else."""
    return Path(text).expanduser().absolute()


def add_data_argument(parser: argparse.ArgumentParser, holds: str) -> None:
    parser.add_argument(
        "--data",
        type=absolute_path,
        default=os.environ.get("TRAINKIT_DATA") or None,
        metavar="DIR",
        help=f"the folder that holds {holds} (default: $TRAINKIT_DATA)",
    )
