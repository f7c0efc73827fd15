"""Dropout for rows that have left their micro-batch, as the rows of an expert have."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainkit.kernels.dropout import Dropout, Mask, MaskStream
from trainkit.seeds import derive_seed

# SplitMix64's increment, and its rounds of a shift and a factor, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


@dataclass(frozen=True)
class RowDropout(Dropout):
    """A row's masks are a function of its seed and the site, in any order of the rows and on any rank.

    seeds: [rows] of int64, or None outside training. Only they differ among the ranks that exchange rows, so
        a rank that receives rows takes `replace(dropout, seeds=their_seeds)`.
    shard: which of the equal parts of an expert's inner units this rank has, under tensor parallelism.
    """

    seeds: Tensor | None = None
    shard: int = 0

    @classmethod
    def of(cls, dropout: Dropout, tokens: Tensor, experts: Tensor, count: int) -> "RowDropout":
        """tokens, experts: [rows], each row's token in the pass, and its expert among `count`."""
        if not dropout.path:
            return cls()
        first = dropout.part.tokens(dropout.tokens)[0].start if dropout.part else 0
        seeds = _mixed((tokens + first) * count + experts + derive_seed(*dropout.path) % 2**62)
        return cls(dropout.on_activations().rate, seeds=seeds, shard=dropout.tensor_rank)

    def split(self, counts: list[int]) -> list["RowDropout"]:
        if self.seeds is None:
            return [self] * len(counts)
        return [replace(self, seeds=each) for each in self.seeds.split(counts)]

    def mask(self, like: Tensor, site: str) -> Mask:
        """like: [rows, width]. Of a site's path only the last part counts: the seeds stand for the rest."""
        if not self.rate or self.seeds is None:
            return Mask()
        stream, width = MaskStream((), self.rate, 0, like.device), like.shape[1]
        # Four decisions from each word.
        skipped, offset = divmod(self.shard * width if site == "hidden" else 0, 4)
        words = torch.arange(skipped, skipped - (-(offset + width) // 4), device=like.device)
        bits = _mixed(
            self.seeds[:, None] + (words + derive_seed(site.rpartition(".")[2]) % 2**62) * _INCREMENT
        )
        levels = bits.view(torch.int16)[:, offset : offset + width]
        return Mask((levels >= stream.dropped_levels - 2**15).view(torch.uint8), stream.scale)


def _mixed(words: Tensor) -> Tensor:
    """SplitMix64's hash of each, in place."""
    for shift, factor in _ROUNDS:
        words.bitwise_xor_((words >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    return words
