"""The transforms that turn text into tokens, and tokens back into text."""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from random import Random

from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.data.transforms.base import TransformContext
from trainkit.errors import UserError
from trainkit.readers.words import (
    NEWLINE,
    SPACE,
    is_blank,
    join_characters,
    join_words,
    split_at_newlines,
    split_characters,
    split_words,
)
from trainkit.tokenization.bpe import SEPARATOR, Merges, join_pieces
from trainkit.tokenization.onmt import CASE_TOKENS, OnmtTokenizer
from trainkit.tokenization.sentencepiece import WORD_START, SubwordModel

# How Hugging Face tokenizers spell the space before a word: as SentencePiece, as GPT-2, or as it is.
_HF_WORD_STARTS = (WORD_START, "Ġ", " ")


class Tokenizer:
    """Splits on spaces. Subclasses do more. A language model's tokenizer is only asked for `src`."""

    samples = False
    pads_line_breaks = False
    """Whether its output may have spaces around a line break that was not tokenized with its line."""

    def __init__(self, context: TransformContext) -> None:
        self._markers = markers = context.all_markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers))})") if markers else None

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        """`random` is None outside training."""
        return split_words(" ".join(self.around_markers(text)))

    def around_markers(self, text: str) -> list[str]:
        """Text and markers in turn, so that the markers are at the odd places."""
        return self._marker.split(text) if self._marker else [text]

    def words(self, tokens: list[str]) -> list[list[str]]:
        """A source's tokens, grouped by word. A line break is a word."""
        words = [tokens[:1]] if tokens else []
        for before, token in pairwise(tokens):
            if NEWLINE in (before, token) or self._starts_word(before, token):
                words.append([])
            words[-1].append(token)
        return words

    def _starts_word(self, before: str, token: str) -> bool:
        return True

    def join(self, tokens: list[str], side: Side) -> str:
        return join_words(tokens)

    def added_tokens(self, side: Side) -> Iterable[str]:
        """Tokens that any text may need, though the training text does not."""
        return ()


class SentencePiece(Tokenizer):
    def __init__(self, context: TransformContext) -> None:
        super().__init__(context)
        options = context.options.sentencepiece
        self._models = {
            side: each for side, each in context.subwords.items() if isinstance(each, SubwordModel)
        }
        self._sampling = {side: options.sampling(side) for side in self._models if options.samples(side)}
        self.samples = bool(self._sampling)

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        model, pieces = self._models[side], []
        lines = text.replace("\n", NEWLINE).split(NEWLINE)
        for line in lines if model.is_lossless else (" ".join(split_words(each)) for each in lines):
            parts = self.around_markers(line)
            if len(parts) == 1 or self._pieces[side].issuperset(parts[1::2]):
                pieces += self._split_line(line, side, random)
            else:
                parts[0] = " " * model.marks_starts + parts[0]
                for place, part in enumerate(parts):
                    pieces += [part] if place % 2 else self._split_midline(part, side, random)
            pieces.append(NEWLINE)
        return pieces[:-1]

    def _split_line(self, line: str, side: Side, random: Random | None) -> list[str]:
        if random and side in self._sampling:
            return self._models[side].sample(line, *self._sampling[side], random)
        return self._models[side].split(line)

    def _split_midline(self, text: str, side: Side, random: Random | None) -> list[str]:
        """Text beside a marker. Its pieces spell just the spaces that it has."""
        model, core = self._models[side], text.strip(" ")
        pieces = self._split_line(core, side, random) if core else []
        if model.kind == "word":
            return pieces
        before = len(text) - len(text.lstrip(" "))
        after = len(text) - before - len(core)
        if pieces and pieces[0].startswith(WORD_START) and before:
            before -= 1
        elif pieces and pieces[0].startswith(WORD_START):
            bare = pieces[0].removeprefix(WORD_START)
            pieces[:1] = [bare] if bare in self._pieces[side] else list(bare)
        return [*[WORD_START] * before, *pieces, *[WORD_START] * after]

    @cached_property
    def _pieces(self) -> dict[Side, set[str]]:
        return {side: set(model.pieces()) for side, model in self._models.items()}

    def _starts_word(self, before: str, token: str) -> bool:
        return token.startswith(WORD_START)

    def join(self, tokens: list[str], side: Side) -> str:
        if (model := self._models[side]).is_lossless:
            return NEWLINE.join(map(model.join, split_at_newlines(tokens)))
        return join_words(split_words(model.join(tokens)))


class Bpe(Tokenizer):
    def __init__(self, context: TransformContext) -> None:
        super().__init__(context)
        options = context.options_of("bpe")
        self._merges = {side: each for side, each in context.subwords.items() if isinstance(each, Merges)}
        if any(each.is_from_lua for each in self._merges.values()):
            raise UserError(
                "these BPE codes come from OpenNMT's Lua tools, so they need onmt_tokenize, not bpe"
            )
        self._dropouts = {side: options.sampling(side)[1] for side in self._merges}
        self._end = context.end_token
        self._whole = {NEWLINE, self._end, *self._markers}
        self.samples = any(self._dropouts.values())

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        merges, dropout = self._merges[side], self._dropouts[side] if random else 0
        pieces: list[str] = []
        for word in super().split(text.replace(self._end, f" {self._end} "), side, None):
            if word in self._whole:
                pieces.append(word)
            else:
                pieces += merges.sample(word, dropout, random) if dropout else merges.split(word)
        return pieces

    def join(self, tokens: list[str], side: Side) -> str:
        return NEWLINE.join(map(join_pieces, split_at_newlines(tokens)))

    def _starts_word(self, before: str, token: str) -> bool:
        return not before.endswith(SEPARATOR)


class OnmtTokenize(Tokenizer):
    pads_line_breaks = True

    def __init__(self, context: TransformContext) -> None:
        super().__init__(context)
        self._vocabularies = context.vocabularies
        self._options = options = context.options_of("onmt_tokenize")
        sides = dict.fromkeys(map(context.owner, SIDES))
        self._tokenizers = {side: OnmtTokenizer(options, side, context.subwords.get(side)) for side in sides}
        self._by_placeholder = {placeholder: token for token, placeholder in options.mapped_tokens}
        protected = [*(token for token, _ in options.mapped_tokens), context.end_token]
        # The library keeps a placeholder whole by itself, and knows the spacing around it.
        protected += [each for each in self._markers if not re.fullmatch("｟[^｟｠]*｠", each)]
        self._protected = re.compile(f"({'|'.join(map(re.escape, protected))})")
        self.samples = any(map(options.samples, sides))

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        tokens: list[str] = []
        for place, part in enumerate(
            [] if is_blank(text) else self._protected.split(text.replace("\n", NEWLINE))
        ):
            if part:
                tokens += [part] if place % 2 else self._tokenizers[side].split(part, random)
        if self._markers and (vocabulary := self._vocabularies.get(side)):
            # A rare marker may have no token with a joiner attached, so the joiner then stands alone.
            parts = ([each] if each in vocabulary else self.around_markers(each) for each in tokens)
            tokens = [each for part in parts for each in part if each]
        return [self._by_placeholder.get(each, each) for each in tokens] if self._by_placeholder else tokens

    def join(self, tokens: list[str], side: Side) -> str:
        return self._tokenizers[side].join(tokens)

    def added_tokens(self, side: Side) -> Iterable[str]:
        markup = CASE_TOKENS if self._options.arguments(side).get("case_markup") else ()
        spacing = [self._joiner(side) or WORD_START] if self._markers else []
        return [*markup, *(token for token, _ in self._options.mapped_tokens), *spacing]

    def _joiner(self, side: Side) -> str | None:
        arguments = self._options.arguments(side)
        return arguments.get("joiner", "￭") if arguments.get("joiner_annotate") else None

    @cached_property
    def _word_marks(self) -> tuple[str | None, str]:
        """The source's joiner, and what starts each word if it has none."""
        spelt = "".join(self.split("a b", "src", None))
        return self._joiner("src"), next((each for each in (WORD_START, "Ġ") if each in spelt), "")

    def _starts_word(self, before: str, token: str) -> bool:
        joiner, start = self._word_marks
        return (
            not (before.endswith(joiner) or token.startswith(joiner)) if joiner else token.startswith(start)
        )


class Characters(Tokenizer):
    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        tokens: list[str] = []
        for place, part in enumerate([] if is_blank(text) else self.around_markers(text)):
            tokens += [part] if place % 2 else split_characters(part.replace("\n", NEWLINE))
        return tokens

    def join(self, tokens: list[str], side: Side) -> str:
        return join_characters(tokens)

    def _starts_word(self, before: str, token: str) -> bool:
        return token == SPACE


class HuggingFaceTokenize(Tokenizer):
    """Its inverse is the codec's, which also knows the text that an output continues."""

    pads_line_breaks = True

    def __init__(self, context: TransformContext) -> None:
        super().__init__(context)
        assert context.hf_tokenizer
        self._tokenizer, self._vocabulary = context.hf_tokenizer, context.vocabularies["src"]

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        encode = self._tokenizer.encode_target if side == "tgt" else self._tokenizer.encode
        ids = [] if is_blank(text) else encode(text.replace(NEWLINE, "\n"))
        return self._vocabulary.tokens_of(self._tokenizer.within(ids, len(self._vocabulary)))

    @cached_property
    def _marks_starts(self) -> bool:
        return any(token.startswith(_HF_WORD_STARTS) for token in self.split("a b", "src", None))

    def _starts_word(self, before: str, token: str) -> bool:
        return token.startswith(_HF_WORD_STARTS) if self._marks_starts else not token.startswith("##")


TOKENIZERS: dict[str, type[Tokenizer]] = {
    "sentencepiece": SentencePiece,
    "bpe": Bpe,
    "onmt_tokenize": OnmtTokenize,
    "characters": Characters,
    "huggingface_tokenize": HuggingFaceTokenize,
}
