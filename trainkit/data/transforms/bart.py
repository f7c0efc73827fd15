"""BART's noise: sentence permutation, masking and text infilling, insertion, and rotation."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate, chain, islice
from random import Random

import regex

from trainkit.config.sections.augmentations import BartConfig
from trainkit.config.sections.tokenizers import Side
from trainkit.data.transforms.base import Tokens, TokenTransform, TransformContext
from trainkit.data.transforms.rewriting import MASK, ordinary_tokens
from trainkit.readers.words import NEWLINE, split_at_newlines

# A full stop ends a sentence only at a word's end, and so not in `3.5`.
_FULL_STOP = regex.compile(r"[.?!…।؟][\"'”’»)\]]*$")
_UNSPACED_STOP = regex.compile(r"[。！？][」』”）]*￭?$")
_LONGEST_SPAN = 256

Words = list[list[str]]


def _share(count: int, ratio: float) -> int:
    """Rounded up, but 30 x 0.1 is 3."""
    return math.ceil(round(count * ratio, 9))


class Bart(TokenTransform):
    """`words_of` groups tokens into words."""

    is_random = True
    options: BartConfig

    def __init__(
        self, options: BartConfig, context: TransformContext, words_of: Callable[[list[str]], Words]
    ) -> None:
        super().__init__(options)
        self._context, self._words_of = context, words_of
        mean = options.poisson_lambda
        chances = (math.exp(k * math.log(mean) - mean - math.lgamma(k + 1)) for k in range(_LONGEST_SPAN))
        self._poisson = list(accumulate(chances))

    def added_tokens(self, side: Side) -> Iterable[str]:
        options = self.options
        writes = options.insert_ratio or (options.mask_ratio and options.replace_length)
        return [MASK] if side == "src" and writes else []

    def apply(self, example: Tokens, random: Random) -> Tokens:
        options, tokens = self.options, example["src"]
        if not tokens:
            return example
        if options.permute_sent_ratio:
            tokens = self._permuted(tokens, random)
        if options.mask_ratio:
            # An example with an empty source would be dropped.
            tokens = self._masked(tokens, random) or [random.choice(tokens)]
        if count := _share(len(tokens), options.insert_ratio):
            places, rest = set(random.sample(range(len(tokens) + count), count)), iter(tokens)
            tokens = [self._mask(random) if at in places else next(rest) for at in range(len(tokens) + count)]
        if random.random() < options.rotate_ratio:
            start = random.randrange(len(tokens))
            tokens = tokens[start:] + tokens[:start]
        return example | {"src": tokens}

    def _permuted(self, tokens: list[str], random: Random) -> list[str]:
        """Line breaks end sentences too, and keep their places among them."""
        lines = [self._sentences(line) for line in split_at_newlines(tokens)]
        sentences = list(chain.from_iterable(lines))
        places = sorted(
            random.sample(range(len(sentences)), _share(len(sentences), self.options.permute_sent_ratio))
        )
        moved = dict(zip(places, random.sample(places, len(places)), strict=True))
        shuffled = (sentences[moved.get(place, place)] for place in range(len(sentences)))
        joined = ([*chain.from_iterable(islice(shuffled, len(line))), NEWLINE] for line in lines)
        return list(chain.from_iterable(joined))[:-1]

    def _sentences(self, tokens: list[str]) -> Words:
        sentences: Words = [[]]
        for word in self._words_of(tokens):
            for place, token in enumerate(word, start=1):
                sentences[-1].append(token)
                if _UNSPACED_STOP.search(token) or (place == len(word) and _FULL_STOP.search("".join(word))):
                    sentences.append([])
        return list(filter(None, sentences))

    def _masked(self, tokens: list[str], random: Random) -> list[str]:
        """Spans are shuffled in among the units that stay, so none overlap, and the ratio is exact."""
        options = self.options
        units = [[each] for each in tokens] if options.mask_length == "subword" else self._words_of(tokens)
        count = _share(len(units), options.mask_ratio)
        plan: list[int | None] = [*self._span_lengths(count, random), *[None] * (len(units) - count)]
        random.shuffle(plan)
        masked, rest = list[str](), iter(units)
        for length in plan:
            if length is None:
                masked += next(rest)
                continue
            covered = sum(map(len, islice(rest, length)))
            masks = max(covered, 1) if options.replace_length == -1 else options.replace_length
            masked += [self._mask(random) for _ in range(masks)]
        return masked

    def _span_lengths(self, total: int, random: Random) -> list[int]:
        """A span of no words inserts a mask."""
        if self.options.mask_length != "span-poisson":
            return [1] * total
        lengths = []
        while total:
            lengths.append(min(total, random.choices(range(_LONGEST_SPAN), cum_weights=self._poisson)[0]))
            total -= lengths[-1]
        return lengths

    def _mask(self, random: Random) -> str:
        return random.choice(self._ordinary) if random.random() < self.options.random_ratio else MASK

    @cached_property
    def _ordinary(self) -> list[str]:
        return ordinary_tokens(self._context, "src")
