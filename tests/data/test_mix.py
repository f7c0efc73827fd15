from collections import Counter
from itertools import cycle, islice

from hypothesis import given
from hypothesis import strategies as st

from trainkit.config.sections.training import TrainingConfig
from trainkit.data.corpus.mix import Mix

CORPORA = st.dictionaries(
    st.sampled_from("abcd"), st.tuples(st.integers(1, 60), st.integers(1, 5)), min_size=1
)


def buckets(corpora, **keys):
    lengths, weights = ({name: pair[side] for name, pair in corpora.items()} for side in (0, 1))
    mix, read = Mix(lengths, weights, TrainingConfig(**{"batch_size": 1, **keys})), Counter()
    for number in range(10**6):
        if not (shares := mix.shares(number, read)):
            return
        read.update(shares)
        yield shares


@given(CORPORA, st.integers(1, 50))
def test_buckets_are_consecutive_stretches_of_the_rotation(corpora, size):
    rope = cycle([name for name, (_, weight) in corpora.items() for _ in range(weight)])
    for shares in islice(buckets(corpora, bucket_size=size), 12):
        assert 0 < sum(shares.values()) <= size
        assert +Counter(shares) == Counter(islice(rope, sum(shares.values())))


@given(CORPORA, st.integers(1, 50), st.integers(1, 3))
def test_epochs_read_each_corpus_exactly_that_often(corpora, size, epochs):
    total = sum(map(Counter, buckets(corpora, bucket_size=size, epochs=epochs)), Counter())
    assert total == {name: epochs * length for name, (length, _) in corpora.items()}


def test_a_bucket_holds_at_most_one_pass_of_a_small_corpus():
    assert next(buckets({"a": (100, 1)})) == {"a": 100}
    assert next(buckets({"a": (100, 1), "b": (10**6, 3)})) == {"a": 100, "b": 300}


def test_a_tiny_corpus_does_not_starve_the_batches():
    assert sum(next(buckets({"a": (2, 1), "b": (10**6, 1)}, batch_size=64)).values()) == 8 * 64


def test_buckets_grow_from_their_first_size():
    sizes = buckets({"a": (10**6, 1)}, bucket_size=100, bucket_size_init=10, bucket_size_increment=40)
    assert [shares["a"] for shares in islice(sizes, 5)] == [10, 50, 90, 100, 100]


def test_long_lines_lower_the_default_bucket_but_not_a_chosen_one():
    for keys, size in (({}, 64), ({"bucket_size": 500}, 500)):
        assert Mix({"a": 10**6}, {"a": 1}, TrainingConfig(**keys), 2**20).shares(0, {}) == {"a": size}
