"""The transforms that corrupt a few tokens of each training example."""

import math
from collections.abc import Iterable
from functools import cached_property
from random import Random

from trainkit.config.data import Side
from trainkit.data.transforms.base import Tokens, TokenTransform
from trainkit.data.transforms.makings import TransformContext
from trainkit.data.transforms.rewriting import PROMPT_MARK

MASK = "<mask>"


def chosen_places(tokens: list[str], temperature: float, random: Random) -> list[int]:
    """k of n places, with P(k) proportional to exp(-k x temperature). As k < n, one token always stays."""
    places = [place for place, token in enumerate(tokens) if token != PROMPT_MARK]
    if not places:
        return []
    weights = [math.exp(-count * temperature) for count in range(len(places))]
    return random.sample(places, random.choices(range(len(places)), weights)[0])


class _Noise(TokenTransform):
    is_random = True

    def __init__(self, temperature: float, context: TransformContext) -> None:
        self._temperature = temperature
        self._context = context


class SwitchOut(_Noise):
    def apply(self, example: Tokens, random: Random) -> Tokens:
        return {side: self._switched(list(tokens), side, random) for side, tokens in example.items()}

    def _switched(self, tokens: list[str], side: Side, random: Random) -> list[str]:
        choices = self._ordinary[self._context.owner(side)]
        for place in chosen_places(tokens, self._temperature, random):
            two = random.sample(choices, min(2, len(choices)))
            tokens[place] = next((token for token in two if token != tokens[place]), tokens[place])
        return tokens

    @cached_property
    def _ordinary(self) -> dict[Side, list[str]]:
        """An end token amid a target would teach the model to stop there, and a filler is no text."""
        ordinary = {}
        for side, vocabulary in self._context.vocabularies.items():
            barred = {*self._context.specials, MASK, *vocabulary.tokens_of(vocabulary.filler_ids())}
            ordinary[side] = [token for token in vocabulary.tokens if token not in barred]
        return ordinary


class TokenDrop(_Noise):
    def apply(self, example: Tokens, random: Random) -> Tokens:
        return {side: self._thinned(tokens, random) for side, tokens in example.items()}

    def _thinned(self, tokens: list[str], random: Random) -> list[str]:
        dropped = set(chosen_places(tokens, self._temperature, random))
        return [token for place, token in enumerate(tokens) if place not in dropped]


class TokenMask(_Noise):
    def apply(self, example: Tokens, random: Random) -> Tokens:
        masked = set(chosen_places(example["src"], self._temperature, random))
        return example | {"src": [MASK if at in masked else token for at, token in enumerate(example["src"])]}

    def added_tokens(self, side: Side) -> Iterable[str]:
        return [MASK] if side == "src" else []
