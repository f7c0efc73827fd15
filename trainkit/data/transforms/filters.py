"""The transforms that drop training examples."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from trainkit.config.sections.tokenizers import SIDES
from trainkit.config.sections.transform_options import CleanConfig
from trainkit.data.transforms.base import Texts, TextTransform, Tokens, TokenTransform, TransformContext
from trainkit.readers.words import split_words

_FOUR_OF_A_KIND = re.compile(r"([^0-9])\1{3}")
# Without a bound, the search would take the square of a line's length.
_LONGEST_PHRASE = 20
_BYTES_RATIO, _SLACK_BYTES = 3.5, 10


class LengthFilter(TokenTransform):
    """`fits(length, limit)` says whether a side may stay."""

    def __init__(self, options: Any, context: TransformContext, fits: Callable[[int, int], bool]) -> None:
        self._limits = {side: getattr(options, f"{context.owner(side)}_seq_length") for side in SIDES}
        self._fits = fits

    def keeps(self, example: Tokens) -> bool:
        return all(self._fits(len(tokens), self._limits[side]) for side, tokens in example.items())


class Clean(TextTransform):
    def __init__(self, options: CleanConfig) -> None:
        import regex

        super().__init__(options)
        # A combining mark's script is Inherited: it belongs to its letter, which is judged anyway.
        foreign = [f"[^{_properties([*options.scripts_ok, 'Inherited'])}]"] if options.scripts_ok else []
        banned = [f"[{_properties(options.scripts_nok)}]"] if options.scripts_nok else []
        self._scripts = {
            rule: regex.compile(each[0])
            for rule, each in (("scripts_ok", foreign), ("scripts_nok", banned))
            if each
        }

    def keeps(self, example: Texts) -> bool:
        return self.broken_rule(example) is None

    def broken_rule(self, example: Texts) -> str | None:
        """The first option that drops it."""
        words = {side: split_words(text) for side, text in example.items()}
        if len(example) == 2 and self.options.src_eq_tgt and words["src"] == words["tgt"]:
            return "src_eq_tgt"
        if len(example) == 2 and self._is_lopsided(example, words.values()):
            return "src_tgt_ratio"
        return next(
            (rule for side, text in example.items() for rule in self._broken(text.strip(), words[side])), None
        )

    def _is_lopsided(self, example: Texts, words: Iterable[list[str]]) -> bool:
        if ratio := self.options.src_tgt_ratio:
            shorter, longer = sorted(len(each) + 1 for each in words)
            return bool(longer > ratio * shorter)
        # Languages differ far less in bytes than in words.
        shorter, longer = sorted(len(each.encode()) + _SLACK_BYTES for each in example.values())
        return longer > _BYTES_RATIO * shorter

    def _broken(self, text: str, words: list[str]) -> Iterator[str]:
        options = self.options
        verdicts = {
            "avg_tok_min": len(text) < options.avg_tok_min * len(words),
            "avg_tok_max": options.avg_tok_max is not None and len(text) > options.avg_tok_max * len(words),
            "same_char": options.same_char and _FOUR_OF_A_KIND.search(text),
            "same_word": options.same_word and _repeats_thrice(words),
            **{rule: each.search(text) for rule, each in self._scripts.items()},
        }
        return (rule for rule, is_broken in verdicts.items() if is_broken)


def _properties(scripts: Sequence[str]) -> str:
    return "".join(rf"\p{{{script}}}" for script in scripts)


def _repeats_thrice(words: list[str]) -> bool:
    if len(words) - len(set(words)) < 2:
        return False
    for period in range(1, min(len(words) // 3, _LONGEST_PHRASE) + 1):
        run = 0
        for word, later in zip(words, words[period:], strict=False):
            run = run + 1 if word == later else 0
            if run == 2 * period:
                return True
    return False
