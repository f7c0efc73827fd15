import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainkit.data.batching import BatchRule, batch_by_length

LENGTHS = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30)), max_size=80)


def cut(pairs, rule):
    source, target = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return source, target, batch_by_length(source, target, rule)


@given(LENGTHS, st.integers(30, 200))
def test_token_batches_are_sorted_as_full_as_can_be_and_hold_each_row_once(pairs, budget):
    source, target, batches = cut(pairs, BatchRule(budget, "tokens"))
    order = [row for batch in batches for row in batch]
    assert sorted(order) == list(range(len(pairs)))
    assert [max(pairs[row]) for row in order] == sorted(map(max, pairs))
    for batch, following in zip(batches, [*batches[1:], None], strict=False):
        assert max(source[batch].sum(), target[batch].sum()) <= budget
        if following is not None:
            larger = np.append(batch, following[0])
            assert max(source[larger].sum(), target[larger].sum()) > budget


@given(LENGTHS, st.integers(1, 12), st.integers(1, 5), st.sampled_from(["sents", "tokens"]))
def test_rows_round_down_to_the_multiple_and_none_is_lost(pairs, size, multiple, unit):
    _, _, batches = cut(pairs, BatchRule(size * (30 if unit == "tokens" else 1), unit, multiple))
    assert sorted(row for batch in batches for row in batch) == list(range(len(pairs)))
    assert all(len(batch) % multiple == 0 or len(batch) < multiple for batch in batches)
    assert unit == "tokens" or all(len(batch) <= size for batch in batches)


@given(LENGTHS, st.integers(1, 60), st.integers(1, 5))
def test_only_a_row_that_goes_alone_is_ever_over_the_budget(pairs, budget, multiple):
    source, target, batches = cut(pairs, BatchRule(budget, "tokens", multiple))
    assert all(
        len(batch) == 1 or max(source[batch].sum(), target[batch].sum()) <= budget for batch in batches
    )
    assert all(len(batch) for batch in batches) and sum(map(len, batches)) == len(pairs)


@given(LENGTHS, st.integers(1, 12))
def test_batches_of_sentences_are_full_but_for_the_last(pairs, size):
    full, rest = divmod(len(pairs), size)
    assert list(map(len, cut(pairs, BatchRule(size, "sents"))[2])) == [size] * full + [rest] * (rest > 0)


@given(LENGTHS, st.integers(1, 90), st.sampled_from(["sents", "tokens"]), st.randoms())
def test_given_their_ties_the_order_in_which_rows_arrive_changes_no_batch(pairs, size, unit, random):
    source, target, batches = cut(pairs, BatchRule(size, unit))
    order = np.array(random.sample(range(len(pairs)), len(pairs)), dtype=np.int64)
    again = batch_by_length(source[order], target[order], BatchRule(size, unit), ties=order)
    assert [order[batch].tolist() for batch in again] == [batch.tolist() for batch in batches]
