"""The transforms that turn text into tokens, and tokens back into text."""

import re
from collections.abc import Iterable
from random import Random

from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.data.transforms.base import TransformContext
from trainkit.errors import UserError
from trainkit.readers.words import (
    NEWLINE,
    is_blank,
    join_characters,
    join_words,
    split_at_newlines,
    split_characters,
    split_words,
)
from trainkit.tokenization.bpe import Merges, join_pieces
from trainkit.tokenization.onmt import CASE_TOKENS, OnmtTokenizer
from trainkit.tokenization.sentencepiece import SubwordModel


class Tokenizer:
    """Splits on spaces. Subclasses do more. A language model's tokenizer is only asked for `src`."""

    samples = False

    def __init__(self, context: TransformContext) -> None:
        pass

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        """`random` is None outside training."""
        return split_words(text)

    def join(self, tokens: list[str], side: Side) -> str:
        return join_words(tokens)

    def added_tokens(self, side: Side) -> Iterable[str]:
        """Tokens that any text may need, though the training text does not."""
        return ()


class SentencePiece(Tokenizer):
    def __init__(self, context: TransformContext) -> None:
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
            if random and side in self._sampling:
                pieces += model.sample(line, *self._sampling[side], random)
            else:
                pieces += model.split(line)
            pieces.append(NEWLINE)
        return pieces[:-1]

    def join(self, tokens: list[str], side: Side) -> str:
        if (model := self._models[side]).is_lossless:
            return NEWLINE.join(map(model.join, split_at_newlines(tokens)))
        return join_words(split_words(model.join(tokens)))


class Bpe(Tokenizer):
    def __init__(self, context: TransformContext) -> None:
        options = context.options_of("bpe")
        self._merges = {side: each for side, each in context.subwords.items() if isinstance(each, Merges)}
        if any(each.is_from_lua for each in self._merges.values()):
            raise UserError(
                "these BPE codes come from OpenNMT's Lua tools, so they need onmt_tokenize, not bpe"
            )
        self._dropouts = {side: options.sampling(side)[1] for side in self._merges}
        self._end = context.end_token
        self.samples = any(self._dropouts.values())

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        merges, dropout = self._merges[side], self._dropouts[side] if random else 0
        pieces: list[str] = []
        for word in split_words(text.replace(self._end, f" {self._end} ")):
            if word in (NEWLINE, self._end):
                pieces.append(word)
            else:
                pieces += merges.sample(word, dropout, random) if dropout else merges.split(word)
        return pieces

    def join(self, tokens: list[str], side: Side) -> str:
        return NEWLINE.join(map(join_pieces, split_at_newlines(tokens)))


class OnmtTokenize(Tokenizer):
    def __init__(self, context: TransformContext) -> None:
        self._options = options = context.options_of("onmt_tokenize")
        sides = dict.fromkeys(map(context.owner, SIDES))
        self._tokenizers = {side: OnmtTokenizer(options, side, context.subwords.get(side)) for side in sides}
        self._by_placeholder = {placeholder: token for token, placeholder in options.mapped_tokens}
        protected = [*(token for token, _ in options.mapped_tokens), context.end_token]
        self._protected = re.compile(f"({'|'.join(map(re.escape, protected))})")
        self.samples = any(map(options.samples, sides))

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        tokens: list[str] = []
        for place, part in enumerate(
            [] if is_blank(text) else self._protected.split(text.replace("\n", NEWLINE))
        ):
            if part:
                tokens += [part] if place % 2 else self._tokenizers[side].split(part, random)
        return [self._by_placeholder.get(each, each) for each in tokens] if self._by_placeholder else tokens

    def join(self, tokens: list[str], side: Side) -> str:
        return self._tokenizers[side].join(tokens)

    def added_tokens(self, side: Side) -> Iterable[str]:
        markup = CASE_TOKENS if self._options.arguments(side).get("case_markup") else ()
        return [*markup, *(token for token, _ in self._options.mapped_tokens)]


class Characters(Tokenizer):
    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        return [] if is_blank(text) else split_characters(text.replace("\n", NEWLINE))

    def join(self, tokens: list[str], side: Side) -> str:
        return join_characters(tokens)


class HuggingFaceTokenize(Tokenizer):
    """Its inverse is the codec's, which also knows the text that an output continues."""

    def __init__(self, context: TransformContext) -> None:
        assert context.hf_tokenizer
        self._tokenizer, self._vocabulary = context.hf_tokenizer, context.vocabularies["src"]

    def split(self, text: str, side: Side, random: Random | None) -> list[str]:
        encode = self._tokenizer.encode_target if side == "tgt" else self._tokenizer.encode
        ids = [] if is_blank(text) else encode(text.replace(NEWLINE, "\n"))
        return self._vocabulary.tokens_of(self._tokenizer.within(ids, len(self._vocabulary)))


TOKENIZERS: dict[str, type[Tokenizer]] = {
    "sentencepiece": SentencePiece,
    "bpe": Bpe,
    "onmt_tokenize": OnmtTokenize,
    "characters": Characters,
    "huggingface_tokenize": HuggingFaceTokenize,
}
