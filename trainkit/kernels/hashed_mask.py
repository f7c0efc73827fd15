"""Dropout's random decisions, as a hash of a seed and a position: a CPU and a shader compute the same ones.

Position p takes 16 bits of word p // 2. Words come in blocks, and word i of block b is
`mix(mix(i) ^ mix(mix(b ^ the seed's low half) ^ its high half))`.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainkit.kernels.dispatch import Op

# A block stays in a CPU's cache through all passes of the hash.
BLOCK_WORDS = 2**15
# Chris Wellons's `lowbias32`.
MIX_FACTORS = (0x7FEB352D, 0x846CA68B)
_WORD = 2**32 - 1


@Op
def hashed_mask(keep: Tensor, seed: int, start: int, dropped_levels: int) -> Tensor:
    """Fills `keep`, [n] bytes, from position `start` on: 0 where its 16 bits are below `dropped_levels`."""
    kept, stop, size = keep.numpy().view(np.bool_), start + len(keep), 2 * BLOCK_WORDS
    words, spare = np.empty((2, BLOCK_WORDS), np.uint32)
    for first in range(start - start % size, stop, size):
        low, high = max(start - first, 0), min(stop - first, size)
        part, key = slice(low // 2, (high + 1) // 2), _mixed(_mixed(first // size ^ seed) ^ seed >> 32)
        # The first shift distributes over ^, so it is in the table already.
        np.bitwise_xor(_table()[part], np.uint32(key ^ key >> 16), out=words[part])
        _finish(words[part], spare[part])
        levels = words.view(np.uint16)[low:high]
        np.greater_equal(levels, dropped_levels, out=kept[first + low - start : first + high - start])
    return keep


def _mixed(word: int) -> int:
    word &= _WORD
    word = (word ^ word >> 16) * MIX_FACTORS[0] & _WORD
    word = (word ^ word >> 15) * MIX_FACTORS[1] & _WORD
    return word ^ word >> 16


def _finish(words: NDArray[np.uint32], spare: NDArray[np.uint32]) -> None:
    """`_mixed` after its first shift, in place."""
    for factor, shift in zip(MIX_FACTORS, (15, 16), strict=True):
        words *= np.uint32(factor)
        words ^= np.right_shift(words, np.uint32(shift), out=spare)


@cache
def _table() -> NDArray[np.uint32]:
    words = np.arange(BLOCK_WORDS, dtype=np.uint32)  # They are too small for a first shift to matter.
    _finish(words, np.empty_like(words))
    return words ^ words >> np.uint32(16)
