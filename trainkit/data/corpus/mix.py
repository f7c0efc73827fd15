"""Which records of which corpora make up each bucket. This is arithmetic alone: no text is read."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainkit.config.sections.training import TrainingConfig

# Enough for a few full batches, when one pass of a tiny corpus would leave a mixed bucket almost empty.
_MIN_BATCHES = 8
_DEFAULT_BUCKET_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Mix:
    """Corpora in a rotation that takes `weights[name]` records from each in turn.

    `record_bytes` is the mean size of a record's text, in the corpus where that is largest.
    """

    lengths: Mapping[str, int]
    weights: Mapping[str, int]
    training: TrainingConfig
    record_bytes: float = 1.0

    @property
    def bucket_size(self) -> int:
        """In records. The default assumes short lines, and is lowered for long ones to bound memory."""
        if self.training.given("bucket_size"):
            return self.training.bucket_size
        return min(self.training.bucket_size, max(1, int(_DEFAULT_BUCKET_BYTES / self.record_bytes)))

    def shares(self, bucket: int, read: Mapping[str, int]) -> dict[str, int]:
        """How many records bucket number `bucket` takes from each corpus. Empty once the data has ended."""
        read = {name: read.get(name, 0) for name in self.lengths}
        size, passes = self._nominal_size(bucket), self.training.passes
        if passes is None and len(self.lengths) > 1:
            return self._rotate(list(read), sum(read.values()), min(size, self._one_pass()))
        epoch = min(read[name] // length for name, length in self.lengths.items())
        if passes is not None and epoch >= passes:
            return {}
        left = {name: max(0, (epoch + 1) * length - read[name]) for name, length in self.lengths.items()}
        return self._within_epoch(left, sum(read.values()), size)

    def _nominal_size(self, bucket: int) -> int:
        training = self.training
        if training.bucket_size_init <= 0:
            return self.bucket_size
        return min(self.bucket_size, training.bucket_size_init + bucket * training.bucket_size_increment)

    def _one_pass(self) -> int:
        """A bucket's size before a corpus repeats in it: sorting would put the copies in one batch."""
        turn, training = sum(self.weights.values()), self.training
        passes = [length * turn // self.weights[name] for name, length in self.lengths.items()]
        full_batches = training.batch_size * (_MIN_BATCHES if training.batch_type == "sents" else 1)
        return max(min(passes), min(full_batches, max(passes)))

    def _within_epoch(self, left: Mapping[str, int], place: int, size: int) -> dict[str, int]:
        """A corpus that has finished the epoch leaves the rotation, and waits for the others."""
        taken = dict.fromkeys(left, 0)
        while (room := size - sum(taken.values())) and (names := [n for n in left if taken[n] < left[n]]):
            for name, share in self._rotate(names, place + size - room, room).items():
                taken[name] = min(left[name], taken[name] + share)
        return taken

    def _rotate(self, names: list[str], place: int, count: int) -> dict[str, int]:
        """Each corpus's share of the `count` slots that follow slot `place` of the rotation."""
        turn = sum(self.weights[name] for name in names)
        shares, first_slot = {}, 0
        for name in names:
            weight = self.weights[name]
            before, after = (
                slots // turn * weight + min(max(slots % turn - first_slot, 0), weight)
                for slots in (place, place + count)
            )
            shares[name] = after - before
            first_slot += weight
        return shares
