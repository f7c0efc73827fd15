"""The splitting strategies and the pipeline's cuts, against brute force."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkit import SequenceParallelConfig, UserError
from trainkit.parallel.sequence.partition import (
    STRATEGIES,
    KeyRanges,
    SequencePartition,
    Work,
    imbalance,
    split,
)
from trainkit.parallel.stages import _balanced_boundaries, stage_cost

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=5).map(np.array)


def shares_of(strategy, lengths, ranks, token_cost=1, window=0, **options):
    options = {"max_sequence_length_per_device": 10**6, **options}
    key_ranges = KeyRanges(np.array(lengths), causal=True, window=window)
    shares = split(
        Work(key_ranges, token_cost), ranks, SequenceParallelConfig(splitting_strategy=strategy, **options)
    )
    return SequencePartition(key_ranges, shares, shares)


def tokens_of(*arguments, **options):
    return [each.tolist() for each in shares_of(*arguments, **options).queries]


@given(LENGTHS, st.booleans(), st.integers(0, 6))
def test_a_sight_is_its_mask(lengths, causal, window):
    key_ranges, owners = KeyRanges(lengths, causal, window), np.repeat(np.arange(len(lengths)), lengths)
    for query, owner in enumerate(owners):
        seen = [
            key
            for key, other in enumerate(owners)
            if other == owner and not (causal and key > query) and not 0 < window <= abs(query - key)
        ]
        assert list(range(key_ranges.first[query], key_ranges.stop[query])) == seen


@given(LENGTHS, st.integers(1, 9), st.sampled_from([*STRATEGIES, "dynamic"]))
def test_every_token_falls_to_one_rank(lengths, ranks, strategy):
    shares = tokens_of(strategy, lengths, ranks)
    assert len(shares) == ranks and all(each == sorted(each) for each in shares)
    assert sorted(token for each in shares for token in each) == list(range(lengths.sum()))


def test_each_strategy_cuts_where_it_says():
    assert tokens_of("equal_chunks", [3, 4], 3) == [[0, 1, 2], [3, 4], [5, 6]]
    assert tokens_of("attention_based", [8, 4], 2) == [[0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10]]
    assert list(map(len, tokens_of("complexity_based", [1000], 4))) == [500, 207, 159, 134]
    assert list(map(len, tokens_of("semantic_boundaries", [9, 3, 10, 8], 3))) == [9, 13, 8]
    assert list(map(len, tokens_of("semantic_boundaries", [1, 29], 3))) == [10, 10, 10]


@pytest.mark.parametrize("ranks", [2, 3, 4, 7])
@pytest.mark.parametrize("lengths", [[16384], [48503], [700, 31, 4000, 1], [15] * 300, [*range(5, 30)] * 20])
def test_zig_zag_work_differs_by_under_five_percent(lengths, ranks):
    assert imbalance(shares_of("attention_based", lengths, ranks).pairs()) <= 0.05


def test_dynamic_takes_the_cheapest_that_fits():
    assert tokens_of("dynamic", [4096], 4) == tokens_of("attention_based", [4096], 4)
    halo = {"window": 64, "communication_pattern": "point_to_point", "token_cost": 1000}
    assert all(np.all(np.diff(each) == 1) for each in tokens_of("dynamic", [4096], 4, **halo))
    assert max(map(len, tokens_of("dynamic", [3, 90, 7], 4, max_sequence_length_per_device=25))) == 25


@pytest.mark.parametrize("strategy", [*STRATEGIES, "dynamic"])
def test_the_size_that_a_refusal_names_fits(strategy):
    with pytest.raises(UserError, match="sequence_parallel_size of") as refusal:
        shares_of(strategy, [1000], 2, max_sequence_length_per_device=300)
    size = int(str(refusal.value).split()[-1])
    assert (
        max(map(len, tokens_of(strategy, [1000], size)))
        <= 300
        < max(map(len, tokens_of(strategy, [1000], size - 1)))
    )


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=4, max_size=9), st.integers(1, 4))
def test_no_cuts_make_the_worst_stage_cheaper(parts, count):
    costs = list(zip(*parts, strict=True))

    def worst(cuts):
        return max(
            stage_cost(*(sum(each[a:b]) / sum(each) for each in costs), count) for a, b in pairwise(cuts)
        )

    found = _balanced_boundaries(*costs, count)
    assert len(set(found)) == count + 1
    assert worst(found) == min(
        worst((0, *each, len(parts))) for each in combinations(range(1, len(parts)), count - 1)
    )
