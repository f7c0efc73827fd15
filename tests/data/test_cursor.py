"""Properties of the stream, over corpora, buckets, steps and ranks of any size."""

import json
from collections import Counter
from dataclasses import asdict
from itertools import islice

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import write_lines
from trainkit import Recipe
from trainkit.comm import DataRank
from trainkit.data.codec.loading import load_codec
from trainkit.data.corpus.corpora import Corpora
from trainkit.data.stream import DataStream
from trainkit.records import Cursor

# On both sides of a block of 256 lines.
SIZES = (1, 7, 40, 257)
# Shrinking a failure would take minutes.
EXAMPLES = settings(max_examples=25, phases=[Phase.generate])
CORPORA = st.dictionaries(st.sampled_from(SIZES), st.integers(1, 4), min_size=1, max_size=3)
BATCHING = st.fixed_dictionaries(
    {
        "bucket_size": st.integers(10, 300),
        "bucket_size_init": st.sampled_from([-1, 5]),
        "bucket_size_increment": st.integers(5, 40),
        "batch_type": st.sampled_from(["sents", "tokens"]),
        "batch_size": st.integers(6, 40),
        "batch_size_multiple": st.integers(1, 3),
        "epochs": st.sampled_from([None, 1, 2]),
    }
)
STEP_SIZES = st.lists(st.integers(1, 5), min_size=1, max_size=3)


def line(size, number):
    """Its first word tells it from all others. Of seven lines, one is empty and one too long."""
    return "" if number % 7 == 3 else f"{size}-{number}" + " x" * (9 if number % 7 == 5 else number % 4)


@pytest.fixture(scope="module")
def stream_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cursor")
    lines = {size: [line(size, number) for number in range(size)] for size in SIZES}
    words = {word for own in lines.values() for text in own for word in text.split()}
    vocabulary = write_lines(folder / "vocab", sorted(words))
    paths = {size: str(write_lines(folder / f"{size}.txt", own)) for size, own in lines.items()}

    def make(weights, batching, seed, transforms=()):
        recipe = Recipe(
            seed=seed,
            src_vocab=str(vocabulary),
            transforms=list(transforms),
            data={str(size): {"path_src": paths[size], "weight": weight} for size, weight in weights.items()},
            model={"architecture": "transformer_lm"},
            training={**batching, "context_length": 6, "num_workers": 0},
        )
        codec = load_codec(recipe)
        return DataStream(recipe, Corpora.open(recipe).training, codec), codec

    return make


def cycling(sizes):
    return lambda number: sizes[number % len(sizes)]


def content(step):
    batches = {
        at: each.labels.tolist() for at, each in zip(step.indices, step.batches, strict=True) if each.rows
    }
    return batches, (step.number, step.tokens, step.rows, step.cursor, step.dropped, step.ends_data)


@EXAMPLES
@given(
    CORPORA,
    BATCHING,
    STEP_SIZES,
    st.integers(0, 9),
    st.lists(st.tuples(st.integers(1, 8), st.integers(1, 3)), min_size=1, max_size=4),
)
def test_stopping_anywhere_and_going_on_with_other_ranks_changes_no_step(
    stream_of, weights, batching, sizes, seed, legs
):
    def steps(cursor, first, count, data_rank):
        stream, _ = stream_of(weights, batching, seed, ["tokendrop"])
        return list(map(content, islice(stream.steps(cursor, first, cycling(sizes), data_rank), count)))

    cursor, joined = Cursor(), []
    for count, ranks in legs:
        for shares in zip(
            *(steps(cursor, len(joined) + 1, count, DataRank(rank, ranks)) for rank in range(ranks)),
            strict=True,
        ):
            batches, counts = zip(*shares, strict=True)
            assert all(each == counts[0] for each in counts)
            joined.append(({at: batch for own in batches for at, batch in own.items()}, counts[0]))
            assert sum(map(len, batches)) == len(joined[-1][0])
            cursor = Cursor(**json.loads(json.dumps(asdict(counts[0][3]))))
    assert joined == steps(Cursor(), 1, sum(count for count, _ in legs), DataRank())


@EXAMPLES
@given(CORPORA, BATCHING, STEP_SIZES, st.integers(1, 2))
def test_each_epoch_trains_or_counts_each_line_once(stream_of, weights, batching, sizes, epochs):
    stream, codec = stream_of(weights, batching | {"epochs": epochs}, 1)
    steps = list(stream.steps(Cursor(), 1, cycling(sizes)))
    labels = [each for step in steps for batch in step.batches for each in batch.labels.tolist()]
    kept = [line(size, number) for size in weights for number in range(size) if number % 7 not in (3, 5)]
    expected = Counter(word for text in kept * epochs for word in [*text.split(), "</s>"])
    assert Counter(codec.output_vocabulary.tokens_of(labels)) == expected
    assert (sum(step.rows for step in steps), sum(step.tokens for step in steps)) == (
        epochs * len(kept),
        len(labels),
    )
    assert [step.ends_data for step in steps] == [False] * (len(steps) - 1) + [True]
    assert not list(stream.steps(steps[-1].cursor, len(steps) + 1, cycling(sizes)))
    dropped = sum(total for own in steps[-1].dropped.values() for total in own.values())
    assert dropped == epochs * (sum(weights) - len(kept))
