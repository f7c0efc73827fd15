"""Whether a translation has other numbers than its source."""

import regex

# A comma, a point or a space before three digits groups thousands, in one language or another.
_GROUPING = regex.compile(r"(?<=\d)[,.'’\s](?=\d{3}(?!\d))")
_DIGITS = regex.compile(r"\d{1,100}")
# 3 pm is 15 Uhr.
_CLOCK_HOURS = 12
_YEARS = range(1900, 2100)


def numbers_differ(source: str, target: str) -> bool:
    """Each side must have a number that the other lacks: one that is missing may be spelled out."""
    ours, theirs = _numbers(source), _numbers(target)
    # The 1980s are die 80er.
    if short := {each for each in ours | theirs if each in _YEARS and each % 100 in ours ^ theirs}:
        ours, theirs = ({each % 100 if each in short else each for each in side} for side in (ours, theirs))
    return _has_other(ours, theirs) and _has_other(theirs, ours)


def _numbers(text: str) -> set[int]:
    return {int(each) for each in _DIGITS.findall(_GROUPING.sub("", text))}


def _has_other(numbers: set[int], others: set[int]) -> bool:
    hours = {each % _CLOCK_HOURS for each in others if each <= 2 * _CLOCK_HOURS}
    return any(each > 2 * _CLOCK_HOURS or each % _CLOCK_HOURS not in hours for each in numbers - others)
