"""Which language a line is in, by py3langid."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE

# A language with this share of a side is taken to belong there, as in a multilingual corpus.
_LEAST_SHARE = 0.2
# Another language must be this much likelier. Short lines and close languages then stay.
_LEAST_ODDS = 10
# With fewer letters, a line is as often a name or a label.
_LEAST_LETTERS = 20


@cache
def identifier() -> Any:
    try:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier
    except ImportError as error:
        hint = "install trainkit's `filter` extra (`pip install py3langid`), or pass --skip language"
        raise UserError(f"identifying languages needs a library; {hint}") from error
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def checked_codes(codes: Sequence[str], flag: str) -> list[str]:
    if unknown := [each for each in codes if each not in identifier().labels]:
        known = ", ".join(sorted(identifier().labels))
        raise UserError(
            f"{flag}: `{unknown[0]}` cannot be identified; pass --skip language, or one of {known}"
        )
    return list(codes)


def usual_languages(sample: Sequence[str]) -> list[str]:
    """Empty if the lines are in no language that the library knows well."""
    judged = [_plain(each) for each in sample if _is_long_enough(each)]
    counts = Counter(identifier().classify(each)[0] for each in judged)
    usual = [code for code, count in counts.most_common() if count >= _LEAST_SHARE * len(judged)]
    return usual if 2 * sum(map(counts.__getitem__, usual)) > len(judged) else []


def is_foreign(text: str, languages: Collection[str]) -> bool:
    if (
        not languages
        or not _is_long_enough(text)
        or identifier().classify(text := _plain(text))[0] in languages
    ):
        return False
    ranked = identifier().rank(text)
    return bool(ranked[0][1] > _LEAST_ODDS * sum(chance for code, chance in ranked if code in languages))


def _plain(text: str) -> str:
    return text.replace(NEWLINE, " ")


def _is_long_enough(text: str) -> bool:
    """In bytes, since a Chinese character says as much as several letters."""
    return len("".join(filter(str.isalpha, _plain(text))).encode()) >= _LEAST_LETTERS
