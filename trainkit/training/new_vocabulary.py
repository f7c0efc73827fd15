"""Carries a model's weights over to another vocabulary, for `update_vocab`."""

import logging

import torch
from torch import Tensor

from trainkit.config.data import Side
from trainkit.data.codec import NativeCodec, TextCodec
from trainkit.errors import UserError
from trainkit.formats.weights import Weights

logger = logging.getLogger(__name__)

_NEW = -1
_SPECIAL_ROLES = ("unk_token", "pad_token", "bos_token", "eos_token", "start_token")


class RemappedVocabulary:
    """A token keeps its rows wherever it now stands. A new one gets the mean row."""

    def __init__(self, weights: Weights, before: TextCodec, now: TextCodec) -> None:
        self._weights = weights
        self._output_side = now.output_side
        self._old_ids = {side: _old_ids(before, now, side) for side in now.vocabularies}
        self.meta_tensors = {
            name: each if (ids := self._ids_for(name)) is None else each[ids.clamp(min=0).to("meta")]
            for name, each in weights.meta_tensors.items()
        }

    def _ids_for(self, name: str) -> Tensor | None:
        if name == "encoder.embeddings.weight":
            return self._old_ids["src"]
        is_by_token = name == "decoder.embeddings.weight" or name.startswith("generator.")
        return self._old_ids[self._output_side] if is_by_token else None

    def read(self, name: str) -> Tensor:
        stored = self._weights.read(name)
        if (ids := self._ids_for(name)) is None:
            return stored
        rows = stored[ids.clamp(min=0)]
        # In fp64, so that the number of threads does not show.
        rows[ids == _NEW] = stored.mean(0, dtype=torch.float64).to(stored.dtype)
        return rows


def _old_ids(before: TextCodec, now: TextCodec, side: Side) -> Tensor:
    """For each token, its id in `before`. A special token that is spelt anew goes by its role."""
    assert isinstance(before, NativeCodec) and isinstance(now, NativeCodec)
    old, new = before.vocabularies[side], now.vocabularies[side]
    places = {token: place for place, token in enumerate(old.tokens)}
    ids = [places.get(token, _NEW) for token in new.tokens]
    specials = {new[token] for token in now.specials.special_tokens()}
    for role in _SPECIAL_ROLES:
        if ids[place := new[getattr(now.specials, role)]] == _NEW:
            ids[place] = old[getattr(before.specials, role)]
    fillers = set(new.filler_ids())
    ordinary = [ids[place] for place in set(range(len(ids))) - specials - fillers]
    if not (kept := len(ordinary) - ordinary.count(_NEW)):
        hint = "check that both split their text in the same way"
        raise UserError(f"update_vocab: the {side} vocabulary shares no token with train_from's; {hint}")
    logger.info("The %s vocabulary keeps %d tokens, and gains %d", side, kept, len(ordinary) - kept)
    return torch.tensor([_NEW if place in fillers else each for place, each in enumerate(ids)])
