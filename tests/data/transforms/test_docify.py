import json
from collections import Counter
from itertools import islice
from random import Random

import pytest

import trainkit
from tests.data.test_stream import plain
from tests.data.transforms.support import one_pass, pipeline
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, write_lines
from trainkit.formats.opening import open_model
from trainkit.readers.words import NEWLINE
from trainkit.records import Cursor

DOCIFY = "transforms=[docify]"
SEPARATOR = f" {NEWLINE} "


def options(length, context):
    return f"transforms_configs.docify={{doc_length: {length}, max_context: {context}}}"


def numbered(count):
    """Pairs that start with their number, and some blank ones."""
    random = Random(3)
    return [
        tuple(f"{side}{number}" + " x" * random.randrange(6) for side in "st")
        if random.random() > 0.1
        else ("", "")
        for number in range(count)
    ]


def documents(examples):
    return Counter((source, labels.removesuffix(" </s>")) for source, labels in examples.elements())


def joined(pairs):
    return tuple(SEPARATOR.join(side) for side in zip(*pairs, strict=True))


def by_hand(pairs, length, context):
    """Greedily, starting anew at each blank pair and at each block of 256 lines."""
    found = [[]]
    for number, pair in enumerate(pairs):
        grown = [*found[-1], pair]
        is_full = len(grown) > context + 1 or max(len(side.split()) for side in joined(grown)) > length
        if is_full or not pair[0] or number % 256 == 0:
            found.append([])
        found[-1] += [pair] * bool(pair[0])
    return Counter(joined(each) for each in found if each)


@pytest.mark.parametrize(
    ("length", "context", "bucket"), [(12, 3, 1000), (12, 3, 97), (200, 1, 97), (200, 0, 1000)]
)
def test_an_epoch_has_each_line_once_in_the_same_documents_for_any_bucket_size(
    project, length, context, bucket
):
    project.write_pairs("train", pairs := numbered(560))
    keys = DOCIFY, options(length, context), f"training.bucket_size={bucket}", "skip_empty_level=error"
    examples, dropped = one_pass(project, *keys)
    assert documents(examples) == by_hand(pairs, length, context) and not dropped


@pytest.mark.parametrize(
    "limit",
    [
        ("transforms_configs.filtertoolong={src_seq_length: 10, tgt_seq_length: 10}",),
        ("training.context_length=10",),
    ],
)
def test_no_line_is_lost_to_a_limit_that_only_its_document_would_pass(project, limit):
    project.write_pairs("train", pairs := numbered(80))
    keys = "transforms=[docify, prefix, filtertoolong]", "data.main.src_prefix=<doc>", options(200, 9)
    examples, dropped = one_pass(project, *keys, *limit)
    lines = [line for source, _ in examples.elements() for line in source[len("<doc> ") :].split(SEPARATOR)]
    assert Counter(lines) == Counter(source for source, _ in pairs if source) and not dropped
    assert len(lines) > examples.total()


def test_a_dropped_line_is_counted_once_and_parts_its_neighbours(project):
    pairs = [(each, each.upper()) for each in "abcdefghi"]
    pairs[1], pairs[4] = ("same", "same"), ("e", "")
    project.write_pairs("train", pairs)
    write_lines(project.folder / "scores", [1, 1, 0.8, 0.9, 1, 1, 0, 1, 1])
    keys = "transforms=[clean, docify]", options(50, 5), "data.main.path_sco=scores", "training.bucket_size=2"
    examples, dropped = one_pass(project, *keys)
    assert {source.replace(SEPARATOR, "") for source, _ in examples.elements()} == {"a", "cd", "f", "hi"}
    assert dropped == {"main": {"clean.src_eq_tgt": 1, "empty": 1, "score_threshold": 1}}
    shown = trainkit.preview(project.recipe_file, keys[:-1])["examples"]
    assert {each["score"] for each in shown if each["source"] == ["c", NEWLINE, "d"]} == {0.85}


def test_held_out_lines_are_in_no_training_document(project):
    project.write_pairs("train", [(f"s{number}", f"t{number}") for number in range(10)])
    examples, _ = one_pass(project, DOCIFY, "data.valid=", "data.main.valid_fraction=0.3")
    assert sorted(source.replace(SEPARATOR, "") for source, _ in examples) == ["s0s1", "s2s3", "s4s5", "s6"]


def test_a_language_model_joins_lines_but_running_text_is_left_alone(project, caplog):
    write_lines(project.folder / "train.src", ["a", "b", "", "c"])
    assert one_pass(project, *LANGUAGE_MODEL, DOCIFY)[0] == {
        ("", f"a{SEPARATOR}b </s>"): 1,
        ("", "c </s>"): 1,
    }
    assert one_pass(project, *RUNNING_TEXT, DOCIFY) == one_pass(project, *RUNNING_TEXT)
    assert "so docify skips it" in caplog.text


def test_transforms_before_it_act_on_each_line_and_later_ones_on_the_document():
    own = pipeline("prefix", "docify", "suffix", prefix={"tgt_prefix": ">"}, suffix={"tgt_suffix": "."})
    tokens = own.apply({"src": f"a{NEWLINE}b", "tgt": f"A{NEWLINE}B"}).tokens
    assert tokens == {"src": ["a", NEWLINE, "b"], "tgt": [">", "A", NEWLINE, ">", "B", "."]}
    assert own.restore(tokens["tgt"], "tgt") == f"A{NEWLINE}B"


@pytest.mark.slow
def test_workers_and_a_resume_give_the_same_noisy_documents(project):
    keys = "transforms=[tokendrop, docify, switchout]", "training.bucket_size=70"

    def steps(*more, cursor=None, first=1):
        with project.stream(*keys, *more) as (stream, _):
            return list(islice(stream.steps(cursor or Cursor(), first, lambda _: 1), 41 - first))

    alone = steps()
    assert alone[-1].cursor.read["main"] > 300
    assert plain(steps("training.num_workers=2")) == plain(alone)
    assert plain(steps(cursor=alone[16].cursor, first=18)) == plain(alone[17:])


@pytest.mark.slow
def test_a_model_learns_from_the_line_before_and_is_saved_as_a_document_model(project):
    pairs = [("dog", "Hund"), ("it", "er"), ("cat", "Katze"), ("it", "sie")]
    project.write_pairs("train", pairs * 4)
    project.write_pairs("valid", pairs)
    learns = "training={train_steps: 60, learning_rate: 0.01, dropout: 0, attention_dropout: 0}"
    project.train(DOCIFY, learns, "valid_metrics=[chrF]")
    lines = [f"dog{NEWLINE}it", f"cat{NEWLINE}it"]
    assert list(trainkit.predict(project.run, lines)) == [f"Hund{NEWLINE}er", f"Katze{NEWLINE}sie"]
    row, scores = project.rows("valid")[-1], trainkit.evaluate(project.run, "valid.src", "valid.tgt")
    assert row["chrf"] == scores["chrf"] == 100 and row["tokens"] == scores["tokens"] == 8
    corpus = json.dumps({"transforms": ["docify", "prefix"], "src_prefix": "red"})
    project.train(f"data.main={corpus}", "data.valid={transforms: [prefix], src_prefix: red}", run="other")
    assert open_model(project.folder / "other").description.codec.transforms == ["docify", "prefix"]
