"""The quickstart's corpus: numbers in digits, and the same numbers in English words."""

from random import Random

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"

_VALIDATION_SIZE = 500
# Long numbers would crowd out short ones, so each length has its own count.
_NUMBERS_BY_DIGITS = {3: 900, 4: 5000, 5: 8000, 6: 10000}


def spell(number: int) -> str:
    """The words of a number below a million."""
    if number < 20:
        return _SMALL.split()[number]
    if number < 100:
        head, rest = _TENS.split()[number // 10 - 2], number % 10
    elif number < 1000:
        head, rest = f"{spell(number // 100)} hundred", number % 100
    else:
        head, rest = f"{spell(number // 1000)} thousand", number % 1000
    return f"{head} {spell(rest)}" if rest else head


def numbers_corpus() -> dict[str, str]:
    """File names and their text. No validation number is among the training numbers."""
    random = Random(0)
    numbers = [
        n
        for digits, count in _NUMBERS_BY_DIGITS.items()
        for n in random.sample(range(10 ** (digits - 1), 10**digits), count)
    ]
    random.shuffle(numbers)
    # The hundred shortest are too few to be learnt from one sighting an epoch.
    parts = {
        "valid": numbers[:_VALIDATION_SIZE],
        "train": [*numbers[_VALIDATION_SIZE:], *list(range(100)) * 8],
    }
    return {
        f"{part}.{side}": "".join(f"{write(number)}\n" for number in own)
        for part, own in parts.items()
        for side, write in (("digits", str), ("words", spell))
    }
