import json
from collections import Counter
from dataclasses import asdict
from itertools import islice

import numpy as np
import psutil
import pytest

from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, SAMPLED_SUBWORDS, sentence_pairs, write_lines
from trainkit.data.stream import prefetched
from trainkit.errors import RunError, UserError
from trainkit.readers.words import NEWLINE
from trainkit.records import Cursor

ONCE = "training.single_pass=true"
SECOND_CORPUS = "data.other={path_src: other.src, path_tgt: other.tgt, weight: 3}"


def take(project, *overrides, count=None, cursor=None, first=1, size=1):
    with project.stream(*overrides) as (stream, codec):
        stream.check_corpora()
        return list(islice(stream.steps(cursor or Cursor(), first, lambda _: size), count)), codec


def plain(steps):
    return json.dumps([asdict(step) for step in steps], default=lambda each: np.asarray(each).tolist())


def sequences(steps, codec, side="labels"):
    found = []
    for batch in (batch for step in steps for batch in step.batches):
        lengths = batch.source_lengths if side == "source" else batch.target_lengths
        vocabulary = codec.vocabularies["src"] if side == "source" else codec.output_vocabulary
        found += [
            " ".join(vocabulary.tokens_of(ids))
            for ids in np.split(getattr(batch, side), np.cumsum(lengths)[:-1])
        ]
    return found


def test_one_pass_holds_each_pair_once_with_start_and_end_tokens(project):
    steps, codec = take(project, ONCE, "training.bucket_size=70", size=3)
    found = zip(*(sequences(steps, codec, side) for side in ("source", "inputs", "labels")), strict=True)
    expected = [(source, f"<s> {target}", f"{target} </s>") for source, target in sentence_pairs(300, seed=1)]
    assert Counter(found) == Counter(expected)
    assert [step.ends_data for step in steps] == [False] * (len(steps) - 1) + [True]
    with project.stream(ONCE, "training.bucket_size=70") as (stream, _):
        assert not stream.has_ended(steps[-2].cursor)
        assert stream.has_ended(steps[-1].cursor)


def test_a_language_model_gets_one_sequence_a_line(project):
    steps, codec = take(project, *LANGUAGE_MODEL, ONCE)
    assert Counter(sequences(steps, codec)) == Counter(f"{line} </s>" for line in project.lines("train.src"))
    assert steps[0].batches[0].source is None


@pytest.mark.parametrize(
    "overrides",
    [
        (*SAMPLED_SUBWORDS, SECOND_CORPUS),
        (*RUNNING_TEXT, "training.epochs=3"),
        ("training.batch_type=sents",),
    ],
    ids=["sampled mix", "running text", "sentences"],
)
def test_the_stream_goes_on_from_any_cursor_as_if_unbroken(project, overrides):
    project.write_pairs("other", sentence_pairs(25, seed=9))
    overrides = (*overrides, "training.bucket_size=40")
    steps, _ = take(project, *overrides, count=30, size=2)
    assert steps[-1].cursor.bucket > 3
    for done, step in enumerate(steps[:-2], start=1):
        cursor = Cursor(**json.loads(json.dumps(asdict(step.cursor))))
        again, _ = take(project, *overrides, count=2, cursor=cursor, first=done + 1, size=2)
        assert plain(again) == plain(steps[done : done + 2])


def test_workers_and_prefetching_change_nothing_even_with_sampling(project):
    alone, _ = take(project, *SAMPLED_SUBWORDS, count=150)
    others = set(psutil.Process().children())  # The server that forks other tests' ranks stays.
    with project.stream(*SAMPLED_SUBWORDS, "training.num_workers=2") as (stream, _):
        shared = list(islice(prefetched(stream.steps(Cursor(), 1, lambda _: 1), 5), 150))
        assert len(set(psutil.Process().children()) - others) == 2
    assert plain(shared) == plain(alone)
    assert set(psutil.Process().children()) == others


def test_sampling_differs_by_epoch_but_keeps_the_text(project):
    steps, codec = take(project, *SAMPLED_SUBWORDS, "training.epochs=2")
    split = sequences(steps, codec, "source")
    assert Counter(split[:300]) != Counter(split[300:])
    restored = [codec.pipeline().restore(line.split(), "src") for line in split]
    assert Counter(restored) == Counter(project.lines("train.src") * 2)


def test_the_seed_decides_the_order(project):
    assert plain(take(project, count=5)[0]) != plain(take(project, "seed=8", count=5)[0])


def test_weights_set_the_shares(project):
    project.write_pairs("other", [("extra", "extra")] * 500)
    steps, codec = take(
        project, SECOND_CORPUS, "training.bucket_size=80", "training.batch_size=4096", count=6
    )
    assert Counter(line == "extra" for line in sequences(steps, codec, "source")) == {True: 360, False: 120}


def test_dropped_examples_are_counted_and_the_first_is_named(project, caplog):
    project.write_pairs(
        "train", [("a", "a"), ("", "a"), ("a", " "), ("a " * 9, "a"), ("a", "a " * 6), ("a " * 6, "a")]
    )
    limits = (
        "transforms=[filtertoolong]",
        "transforms_configs.filtertoolong.src_seq_length=8",
        "training.context_length=6",
    )
    steps, codec = take(project, ONCE, *limits)
    assert steps[-1].dropped == {"main": {"empty": 2, "filtertoolong": 1, "overlong": 1}}
    assert sequences(steps, codec, "source") == ["a", "a a a a a a"]
    assert "train.src:4: this example, and any like it, is dropped by filtertoolong" in caplog.text
    assert "train.tgt:5" in caplog.text
    steps, codec = take(project, ONCE, *limits, "training.overlong=truncate")
    assert steps[-1].dropped["main"]["truncated"] == 1
    assert "a a a a a a" in sequences(steps, codec)


def test_the_level_for_empty_lines(project, caplog):
    project.write_pairs("train", [("a", "a"), ("a", "")])
    take(project, ONCE, "skip_empty_level=silent")
    assert "an empty line" not in caplog.text
    with pytest.raises(UserError, match=r"train\.tgt:2: this line is empty"):
        take(project, ONCE, "skip_empty_level=error", "training.num_workers=1")


def test_a_corpus_that_the_filters_empty_is_named(project):
    project.write_pairs("other", [("a b c", "d")] * 4)
    own_filter = "data.other.transforms=[filtertoolong]", "transforms_configs.filtertoolong.src_seq_length=2"
    with pytest.raises(UserError, match=r"other\.src .* is left: 4 dropped by filtertoolong"):
        take(project, SECOND_CORPUS, *own_filter)


def test_running_text_fills_windows_with_every_token_once(project):
    documents = [[f"w{file}-{line} x" if line % 5 else "" for line in range(41)] for file in range(3)]
    for number, lines in enumerate(documents):
        write_lines(project.folder / "texts" / f"{number}.txt", lines)
    steps, codec = take(
        project, *RUNNING_TEXT, "data.main.path_txt=texts", "training.epochs=2", "training.batch_size=16"
    )
    whole = [" ".join([*f" {NEWLINE} ".join(lines).split(), "</s>"]) for lines in documents]
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    for epoch in (first, second):
        assert sorted(len(step.batches[0].labels) for step in epoch)[1:] == [16] * (len(epoch) - 1)
        assert Counter(" ".join(sequences(epoch, codec)).split()) == Counter(" ".join(whole).split())
        assert all(any(sequence in document for document in whole) for sequence in sequences(epoch, codec))
    assert set(sequences(first, codec)) != set(sequences(second, codec))
    for inputs, labels in zip(sequences(steps, codec, "inputs"), sequences(steps, codec), strict=True):
        assert inputs.split() == ["<s>", *labels.split()[:-1]]


def test_a_dead_worker_is_an_error_not_a_hang(project):
    with project.stream("training.num_workers=1", "training.batch_size=4096") as (stream, _):
        steps = prefetched(stream.steps(Cursor(), 1, lambda _: 1), 1)
        next(steps)
        next(each for each in psutil.Process().children() if "trainkit.data.workers" in each.cmdline()).kill()
        with pytest.raises(RunError, match="a data worker died"):
            list(islice(steps, 20))
