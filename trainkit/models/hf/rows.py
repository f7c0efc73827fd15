"""Lays a micro-batch's sequences out in rows, which is how the models of transformers take them."""

from dataclasses import dataclass

import numpy as np

from trainkit.records import Integers
from trainkit.specs.backend import Batching

# A pass may compute on this many times its tokens, and so many slots more, before another is cheaper.
_MOST_PADDED = 1.5
_PASS_SLOTS = 512
# Packed rows need a full mask, which the fastest attention kernels do not take.
_MOST_PACKED = 0.8


@dataclass(frozen=True)
class Rows:
    """places: [tokens], each one's index among the flattened slots. is_packed: if sequences share a row."""

    shape: tuple[int, int]
    places: Integers
    within: Integers
    is_packed: bool

    @classmethod
    def of(cls, lengths: Integers, *, packs: bool = False) -> "Rows":
        """Rows are as wide as the longest sequence, so packing makes attention no dearer."""
        width, count = int(lengths.max()), len(lengths)
        starts: Integers = np.arange(count) * width
        if packs and (packed := _packed_starts(lengths, width)).max() // width + 1 <= _MOST_PACKED * count:
            starts = packed
        within = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
        rows = int(starts.max()) // width + 1
        return cls((rows, width), starts.repeat(lengths) + within, within, rows < count)

    @property
    def is_full(self) -> bool:
        """Whether the slots are just the tokens, in order."""
        return not self.is_packed and len(self.places) == self.shape[0] * self.shape[1]

    def filled(self, values: Integers | int, padding: int) -> Integers:
        """[tokens] -> [rows, slots]"""
        slots = np.full(self.shape[0] * self.shape[1], padding, np.int64)
        slots[self.places] = values
        return slots.reshape(self.shape)


def _packed_starts(lengths: Integers, width: int) -> Integers:
    """First fit, from the longest sequence down."""
    used, starts = np.zeros(len(lengths), np.int64), np.zeros(len(lengths), np.int64)
    for index in np.argsort(-lengths, kind="stable"):
        row = np.argmax(used + lengths[index] <= width)
        starts[index] = row * width + used[row]
        used[row] += lengths[index]
    return starts


def passes_of(
    source: Integers | None, target: Integers, batching: Batching, group: int = 1
) -> list[Integers]:
    """The sequences of each pass, in whole groups. They depend on the lengths alone, as does dropout."""
    members = np.arange(len(target)).reshape(-1, group)
    if batching != "padded":
        return [members.ravel()] if batching == "packed" else list(members)
    sides = np.stack([each[members].max(1) for each in (source, target) if each is not None], 1)
    order, passes = np.argsort(-sides.sum(1), kind="stable"), list[Integers]()
    while len(order):
        slots = np.maximum.accumulate(sides[order]).sum(1) * np.arange(1, len(order) + 1)
        fits = slots <= _MOST_PADDED * sides[order].sum(1).cumsum() + _PASS_SLOTS
        size = int(np.flatnonzero(fits)[-1]) + 1
        passes.append(members[np.sort(order[:size])].ravel())
        order = order[size:]
    return passes
