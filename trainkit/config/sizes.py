"""Amounts of memory, as users write and read them, and the sizes that no real model passes."""

import re

MAX_LAYERS = 1000
MAX_VOCABULARY = 2**21

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *([kmgt])(i?)b?", re.IGNORECASE)


def parse_size(text: str) -> int | None:
    """In bytes: `16GiB` counts in 1,024s, and `16GB` in 1,000s. None if it is no size with a unit."""
    match = _SIZE.fullmatch(text.strip())
    return match and int(
        float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)
    )


def format_size(size: float, space: str = " ") -> str:
    return f"{size / 2**30:.2f}{space}GiB" if size >= 2**30 else f"{size / 2**20:.0f}{space}MiB"
