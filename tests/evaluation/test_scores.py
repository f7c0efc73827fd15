import math

import numpy as np
import pytest
import sacrebleu
import torch

import trainkit
from tests.padded import make_batch, padded_loss
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, SAMPLED_SUBWORDS
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model


def evaluate(project, *files, **keys):
    return trainkit.evaluate(project.run, *(project.folder / name for name in files), device="cpu", **keys)


def assert_equals_validation(project, row):
    expected = project.rows("valid")[-1]
    assert row.keys() - {"note"} >= expected.keys()
    for key in expected.keys() - {"event", "corpus"}:
        is_text = isinstance(expected[key], str)
        assert row[key] == (expected[key] if is_text else pytest.approx(expected[key], rel=1e-5))


def test_evaluate_equals_validation_and_sacrebleu_on_the_written_output(trained):
    row = evaluate(trained, "valid.src", "valid.tgt")
    assert_equals_validation(trained, row)
    written = list(trainkit.predict(trained.run, trained.lines("valid.src"), device="cpu"))
    references = [trained.lines("valid.tgt")]
    assert 0 < row["bleu"] == sacrebleu.corpus_bleu(written, references).score
    assert row["chrf"] == sacrebleu.corpus_chrf(written, references).score
    assert row["ter"] == sacrebleu.corpus_ter(written, references).score
    assert [each["prediction"] for each in trained.rows("samples")[-1]["samples"]] == written[:3]


def test_perplexity_and_accuracy_equal_the_padded_model_s(trained):
    folder = trained.run / "latest" / "model"
    description = ModelDescription.read(folder)
    source, target = description.codec.vocabularies.values()
    sources = [np.array(source.ids_of(line.split())) for line in trained.lines("valid.src")]
    targets = [np.array(target.ids_of([*line.split(), "</s>"])) for line in trained.lines("valid.tgt")]
    _, nll, correct = padded_loss(
        read_model(open_model(folder), torch.device("cpu")), make_batch(sources, targets)
    )
    row, tokens = evaluate(trained, "valid.src", "valid.tgt", metrics=[]), sum(map(len, targets))
    assert (row["tokens"], row["accuracy"]) == (tokens, 100 * correct.item() / tokens)
    assert row["perplexity"] == pytest.approx(math.exp(nll / tokens), rel=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        (*SAMPLED_SUBWORDS, "training.average_decay=0.1", "training.label_smoothing=0.2"),
        ("transforms=[filtertoolong]", "transforms_configs.filtertoolong.src_seq_length=3"),
        ("training.compute_dtype=bf16", "training.use_amp=false"),
    ],
    ids=["sampled, averaged and smoothed", "filtered", "bf16"],
)
def test_what_training_does_to_its_data_and_weights_leaves_the_two_equal(project, overrides):
    project.train(*overrides, "valid_metrics=[chrF]")
    assert_equals_validation(project, evaluate(project, "valid.src", "valid.tgt"))


def test_a_language_model_scores_lines_with_their_end_tokens(project):
    project.train(*LANGUAGE_MODEL)
    row = evaluate(project, "valid.src")
    assert_equals_validation(project, row)
    assert row["tokens"] == sum(len(line.split()) + 1 for line in project.lines("valid.src"))
    assert "end token is scored" in row["note"]


def test_running_text_is_scored_in_windows(project):
    project.train(*RUNNING_TEXT)
    assert_equals_validation(project, evaluate(project, "valid.src", window=16))


def test_files_that_do_not_suit_are_refused(trained):
    with pytest.raises(UserError, match="name them with --tgt"):
        evaluate(trained, "valid.src")
    with pytest.raises(UserError, match=r"valid\.src has 20 lines, but .*train\.tgt has 300"):
        evaluate(trained, "valid.src", "train.tgt")
