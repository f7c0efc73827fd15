"""Incremental decoding over transformers' own cache, whatever that holds: keys and values, or states."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.models.base import Prompted
from trainkit.models.hf import library
from trainkit.models.hf.model import HFModel
from trainkit.records import Batch, Integers


@dataclass
class _Group:
    """Rows that go through the model together.

    texts, sources: each row's tokens. `inputs` are what each call gets again: the masks, the encoder's output
    and the cache. A model without a cache has none.
    """

    texts: list[list[int]]
    sources: list[Sequence[int]] | None
    inputs: dict[str, Any] = field(default_factory=dict)

    def keep(self, rows: Integers, model: HFModel) -> None:
        if np.array_equal(rows, np.arange(len(self.texts))):
            return
        self.texts = [self.texts[row].copy() for row in rows]
        self.sources = self.sources and [self.sources[row] for row in rows]
        index = model.ids(rows)
        for name, each in self.inputs.items():
            if isinstance(each, Tensor):
                self.inputs[name] = each[index]
            elif name == "encoder_outputs":
                each.last_hidden_state = each.last_hidden_state[index]
            else:
                each.reorder_cache(index)


class HFCache:
    """Groups of rows, each with its own cache. Row i is row `places[i]` of all the groups in turn."""

    def __init__(self, model: HFModel, groups: list[_Group], places: Integers) -> None:
        self._model, self.device = model, model.device
        self.groups, self.places = groups, places

    @property
    def bounds(self) -> Integers:
        return np.cumsum([0, *(len(each.texts) for each in self.groups)])

    def select(self, parents: Integers, requests: Integers | None) -> None:
        wanted, bounds = self.places[parents], self.bounds
        owners = np.searchsorted(bounds, wanted, "right") - 1
        for number in (kept := np.unique(owners)):
            self.groups[number].keep(wanted[owners == number] - bounds[number], self._model)
        self.groups = [self.groups[number] for number in kept]
        self.places = owners.argsort(kind="stable").argsort()

    def fork(self, owners: Integers) -> None:
        self.select(owners, owners)

    def merge(self, other: "HFCache") -> None:
        self.places = np.concatenate([self.places, other.places + len(self.places)])
        self.groups += other.groups


class HFRunner:
    """A `DecodingRunner`. Requests that joined at different steps take a forward pass each."""

    def __init__(self, model: HFModel) -> None:
        self._model, self._mode = model, model.probed.decoding
        self.has_encoder = model.architecture.encoder is not None
        takes = inspect.signature(model.hf.forward).parameters
        self._cache_key = next((each for each in ("cache", "past_key_values") if each in takes), "cache")

    def prefill(self, requests: Sequence[Prompted]) -> tuple[HFCache, Tensor]:
        members: dict[int, list[int]] = {}
        for number, each in enumerate(requests):
            is_alone, any_length = (
                self._model.probed.batching == "single",
                self._mode in ("padded", "uncached"),
            )
            members.setdefault(number if is_alone else 0 if any_length else len(each.prompt), []).append(
                number
            )
        groups = [
            _Group(
                [list(requests[number].prompt) for number in numbers],
                [requests[number].source or [] for number in numbers] if self.has_encoder else None,
            )
            for numbers in members.values()
        ]
        cache = HFCache(self._model, groups, np.concatenate(list(members.values())).argsort())
        return cache, self._next_logits(cache)

    def decode(self, caches: Sequence[HFCache], tokens: Sequence[Integers]) -> Sequence[Tensor]:
        for cache, new in zip(caches, tokens, strict=True):
            texts = [text for group in cache.groups for text in group.texts]
            for place, token in zip(cache.places.tolist(), new.tolist(), strict=True):
                texts[place].append(token)
        return [self._next_logits(each) for each in caches]

    def _next_logits(self, cache: HFCache) -> Tensor:
        compute = self._from_the_start if self._mode == "uncached" else self._with_cache
        return torch.cat([compute(each) for each in cache.groups])[self._model.ids(cache.places)]

    def _from_the_start(self, group: _Group) -> Tensor:
        batch = Batch.of(group.texts, group.texts, group.sources)
        last = self._model.ids(np.cumsum(batch.target_lengths) - 1)
        return self._model.lm_head.logits(self._model(batch)[last])

    def _with_cache(self, group: _Group) -> Tensor:
        model, lengths = self._model, np.array([len(each) for each in group.texts])
        if self._cache_key in group.inputs:
            ids, positions = np.array([each[-1:] for each in group.texts]), lengths[:, None] - 1
            if self._mode == "padded":
                group.inputs["attention_mask"] = functional.pad(
                    group.inputs["attention_mask"], (0, 1), value=1
                )
        else:
            ids, positions = self._start(group, lengths)
        keys = {"decoder_input_ids" if self.has_encoder else "input_ids": model.ids(ids)}
        keys |= {} if self._mode == "plain" else {"position_ids": model.ids(positions)}
        has_own_head = model.probed.has_own_head
        output = model.run(None if has_own_head else _last_only, use_cache=True, **group.inputs, **keys)
        group.inputs[self._cache_key] = output[self._cache_key]
        return model.lm_head.logits(output.logits[:, -1]) if has_own_head else output.logits[:, -1]

    def _start(self, group: _Group, lengths: Integers) -> tuple[Integers, Integers]:
        """Encodes any sources. Returns the prompts, padded on the left, and positions: [rows, slots]."""
        model, width = self._model, lengths.max()
        if group.sources:
            sizes = np.array([len(each) for each in group.sources])
            inputs = model.encoder_inputs(np.concatenate(group.sources), sizes)
            model.prepare()
            with library.quietly():
                encoded = model.hf.get_encoder()(**inputs, return_dict=True)
            group.inputs = {"encoder_outputs": encoded, "attention_mask": inputs["attention_mask"]}
        positions = np.arange(width) - (width - lengths)[:, None]
        if self._mode == "padded":
            group.inputs = {"attention_mask": model.ids((positions >= 0).astype(np.int64))}
        return np.array([each[:1] * (width - len(each)) + each for each in group.texts]), positions.clip(0)


def _last_only(hidden: Tensor, head: nn.Module) -> Tensor:
    return head(hidden[:, -1:])
