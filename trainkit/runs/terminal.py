"""Keeps names and samples from users' files from giving commands to a terminal."""

import re

# C0 and C1 less the tab and the line feed, and the stand-ins for a file name's bytes that are not UTF-8.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Spells out each control character, as Python would write it in a string."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_line(text: str) -> str:
    """For a place where even a line break would pass for the program's own."""
    return escape_controls(text).replace("\n", r"\n")
