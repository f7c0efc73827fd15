"""Each of trainkit's tokenizers in the parts of a `tokenizers` pipeline.

No space survives into a text's tokens, so a space is free for two uses. One before a token hides it: the
model can write it, and no text gives it. One after a token sets it apart, which is how a tag stays whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from trainkit.data.codec.base import NativeCodec
from trainkit.readers.words import NEWLINE, SPACE, TAB
from trainkit.tokenization.bpe import SEPARATOR, WORD_END, Merges
from trainkit.tokenization.sentencepiece import WORD_START, SubwordModel

HIDDEN = " "
_BLANKS = "[ \t\r]+"


def escaped(text: str) -> str:
    """For Oniguruma, which gives a meaning to some of the escapes that `re.escape` writes."""
    return "".join(f"\\{each}" if each in r"\^$.|?*+()[]{}" else each for each in text)


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(escaped, sorted(set(texts), key=lambda each: (-len(each), each))))


def rewriting(pattern: str, content: str) -> Any:
    return normalizers.Replace(Regex(pattern), content)


def restoring(pattern: str, content: str) -> Any:
    return decoders.Replace(Regex(pattern), content)


def _split(pattern: str, behavior: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), behavior)


def _without_separators() -> Any:
    return _split("(?<=[^ ]) ", "removed")


class Words:
    """Splits on spaces. Subclasses do more."""

    space = " "
    """What `normalizers` make of a space."""
    line_start = ""
    """What a line that is not empty begins with."""

    def __init__(self, codec: NativeCodec) -> None:
        self._codec, self._source = codec, codec.vocabularies["src"]

    def obstacles(self) -> Iterator[str]:
        yield from ()

    def pieces(self) -> list[str]:
        """The tokens that the pipeline needs, whether or not the vocabulary has them."""
        return []

    def spelling(self, token: str) -> str:
        is_readable = token in self._source
        return HIDDEN * (not is_readable) + ("\n" if token == NEWLINE else token)

    def normalizers(self) -> list[Any]:
        """They are given a text whose line breaks are `NEWLINE`."""
        return [normalizers.Replace(NEWLINE, "\n")]

    def pre_tokenizers(self, tokens: Sequence[str]) -> list[Any]:
        return [_split(_BLANKS, "removed"), _split("\n", "isolated")]

    def model(self, ids: dict[str, int]) -> Any:
        """`ids` are by spelling, in their order."""
        return models.WordLevel(ids, self._unknown)

    def joiners(self) -> list[Any]:
        """From tokens to one text."""
        return [decoders.WordPiece(prefix=HIDDEN, cleanup=False), decoders.Fuse()]

    def cleaners(self) -> list[Any]:
        return [restoring(" *\n *", "\n"), restoring(r"\A +| +\z", "")]

    @property
    def _unknown(self) -> str:
        return self.spelling(self._codec.specials.unk_token)


class Characters(Words):
    space = SPACE

    def normalizers(self) -> list[Any]:
        return [*super().normalizers(), rewriting("[ \r]", SPACE), normalizers.Replace("\t", TAB)]

    def pre_tokenizers(self, tokens: Sequence[str]) -> list[Any]:
        tags = any_of(each for each in self._source.tokens if len(each) > 1)
        units = _split(f"(?:{tags}) |{SPACE}|{TAB}|\n|.", "isolated")
        return [units, _split(" ", "removed")]

    def joiners(self) -> list[Any]:
        return [decoders.Replace(SPACE, " "), decoders.Replace(TAB, "\t"), decoders.Fuse()]

    def cleaners(self) -> list[Any]:
        return []


class Bpe(Words):
    """`tokenizers` marks a word's last piece, where subword-nmt marks the others."""

    @cached_property
    def _codes(self) -> Merges:
        codes = self._codec.subwords["src"]
        assert isinstance(codes, Merges)
        return codes

    def obstacles(self) -> Iterator[str]:
        if not self._codes.glues_word_end:
            yield "BPE codes of version 0.1, in which a word's end is a symbol of its own"

    def pieces(self) -> list[str]:
        return list(self._pieces)

    @cached_property
    def _pieces(self) -> dict[str, None]:
        parts = (each for left, right in self._codes.pairs() for each in (left, right, left + right))
        return dict.fromkeys(
            each.removesuffix(WORD_END) if each.endswith(WORD_END) else each + SEPARATOR for each in parts
        )

    def spelling(self, token: str) -> str:
        if token in self._codec.specials.special_tokens():
            return token
        goes_on = token.endswith(SEPARATOR) and token != SEPARATOR
        spelt = token.removesuffix(SEPARATOR) if goes_on else token.replace(NEWLINE, "\n") + WORD_END
        return HIDDEN * (token not in self._source and token not in self._pieces) + spelt

    def model(self, ids: dict[str, int]) -> Any:
        return models.BPE(ids, self._codes.pairs(), unk_token=self._unknown, end_of_word_suffix=WORD_END)

    def joiners(self) -> list[Any]:
        unknown = restoring(rf"\A{escaped(self._unknown)}\z", f"{self._unknown} ")
        return [unknown, decoders.Replace(WORD_END, " "), decoders.Fuse()]


class SentencePiece(Words):
    space = WORD_START

    def __init__(self, codec: NativeCodec) -> None:
        super().__init__(codec)
        source, target = codec.subwords["src"], codec.subwords["tgt"]
        assert isinstance(source, SubwordModel) and isinstance(target, SubwordModel)
        self._model, self._target_model, self._pieces = source, target, set(source.pieces())
        self._symbols = source.symbols()
        self._pairs = {pair for piece in [*source.scores, *self._symbols] for pair in pairwise(piece)}
        self._target_pieces = set(target.pieces())
        self.line_start = WORD_START * source.marks_starts

    def obstacles(self) -> Iterator[str]:
        yield from (f"a SentencePiece model with {each}" for each in self._model.unusual_settings())

    def pieces(self) -> list[str]:
        return [*self._model.pieces(), NEWLINE]

    def spelling(self, token: str) -> str:
        if token == NEWLINE:
            return "\n"
        is_plain = token in self._pieces or self._is_uncovered(token) or self._break_in(token)
        return token if is_plain else HIDDEN + token

    def _is_uncovered(self, token: str) -> bool:
        """Characters that have no piece come out as they are, and a vocabulary file may have counted them."""
        is_counted = token in self._source and not self._model.has_bytes
        return is_counted and self._pieces.isdisjoint(token)

    def _break_in(self, token: str) -> int:
        """Where a text that spells a tag or a special token is split in any case, or 0.

        A unigram model would find such a token in the text, where SentencePiece never does.
        """
        if token in self._target_pieces and token not in self._pieces:
            return 0
        for place, pair in enumerate(pairwise(token), start=1):
            # Without bytes, neighbours that have no piece are one unknown token.
            if pair not in self._pairs and (self._model.has_bytes or not self._pieces.isdisjoint(pair)):
                return place
        return 0

    def normalizers(self) -> list[Any]:
        model = self._model
        steps = [] if model.is_lossless else [rewriting(_BLANKS, " "), rewriting(r"\A | \z", "")]
        if model.character_map:
            steps.append(normalizers.Precompiled(model.character_map))
        if model.collapses_spaces:
            steps += [rewriting(" +", " "), rewriting(r"\A | \z", "")]
        normalized = normalizers.Sequence(steps).normalize_str
        margin = "" if model.is_lossless else " ?"
        return [
            *steps,
            rewriting(margin + escaped(normalized(NEWLINE)) + margin, "\n"),
            # SentencePiece does not normalize these.
            *(normalizers.Replace(normalized(s), s) for s in self._symbols if normalized(s) not in (s, "")),
            normalizers.Replace(" ", WORD_START),
        ]

    def pre_tokenizers(self, tokens: Sequence[str]) -> list[Any]:
        tails: dict[str, list[str]] = {}
        for token in tokens:
            is_text = token in self._model.scores or token in self._symbols or token == NEWLINE
            if not is_text and (place := self._break_in(token)):
                tails.setdefault(token[:place], []).append(token[place:])
        breaks = "|".join(f"{escaped(head)}(?=(?:{any_of(each)})(?! ))" for head, each in tails.items())
        return [
            *([_split(breaks, "merged_with_previous")] if breaks else []),
            _without_separators(),
            _split(any_of(["\n", *self._symbols]), "isolated"),
        ]

    def model(self, ids: dict[str, int]) -> Any:
        model = self._model
        if model.kind == "bpe":
            options = {"fuse_unk": True, "byte_fallback": model.has_bytes, "ignore_merges": True}
            return models.BPE(ids, model.merges(), unk_token=self._unknown, **options)
        scored = [(each, model.scores.get(each, 0.0)) for each in ids]
        return models.Unigram(scored, ids[self._unknown], model.has_bytes)

    def joiners(self) -> list[Any]:
        return [decoders.Replace(WORD_START, " "), decoders.ByteFallback(), decoders.Fuse()]

    def cleaners(self) -> list[Any]:
        if not self._target_model.is_lossless:
            return [restoring(_BLANKS, " "), *super().cleaners()]
        return [restoring("(?<![^\n]) ", "")] if self._target_model.marks_starts else []


SPLITTERS: dict[str | None, type[Words]] = {
    None: Words,
    "characters": Characters,
    "bpe": Bpe,
    "sentencepiece": SentencePiece,
}
