"""The bytes that one layer's split attention sends from each rank. This is arithmetic on lengths."""

import numpy as np
from numpy.typing import NDArray

from trainkit.config.splits import SequenceParallelConfig
from trainkit.parallel.sequence.attention import pattern_for
from trainkit.parallel.sequence.division import SequencePartition

_WIDE_BYTES = 4  # Partial results and their gradients travel in fp32.

Bytes = NDArray[np.float64]


def attention_traffic(
    config: SequenceParallelConfig,
    partition: SequencePartition,
    ulysses_size: int,
    shape: tuple[int, int, int],
    element_bytes: int,
) -> tuple[Bytes, Bytes]:
    """In the forward and in the backward pass, as [ranks]. `shape` is heads, key heads and their width."""
    heads, key_heads, width = shape
    queries, keys = (np.array(list(map(len, each)), float) for each in (partition.queries, partition.keys))
    pattern, ranks = pattern_for(config, partition), len(queries)
    if pattern == "tree_reduce":
        shown, answered = queries * (ranks - 1) * heads, (queries.sum() - queries) * heads
        return (
            shown * width * element_bytes + answered * (width + 1) * _WIDE_BYTES,
            (shown * (3 * width + 1) + answered * width) * _WIDE_BYTES,
        )
    if pattern == "point_to_point":
        halos, row = partition.with_halos(config.overlap_size), 2 * key_heads * width * element_bytes
        takers = np.bincount(np.concatenate(halos)) - 1
        lent = np.array([takers[own].sum() for own in partition.keys], float)
        return lent * row, (np.array(list(map(len, halos))) - keys) * row
    query_width, pair_width = heads // ulysses_size * width, 2 * max(1, key_heads // ulysses_size) * width
    run_queries, run_keys = (
        each.reshape(-1, ulysses_size).sum(1).repeat(ulysses_size) for each in (queries, keys)
    )
    swapped = (queries * (ulysses_size - 2) + run_queries) * query_width
    # A rank passes on the keys of every run but the next, and the gradients of every run's but its own.
    passed = (keys.sum() - np.roll(run_keys, -ulysses_size)) * pair_width
    return (
        (swapped + keys * (ulysses_size - 1) * pair_width + passed) * element_bytes,
        (swapped + (run_keys - keys) * pair_width + passed) * element_bytes
        + (keys.sum() - run_keys) * pair_width * _WIDE_BYTES,
    )
