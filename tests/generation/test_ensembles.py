import pytest
import torch

import trainkit
from tests.generation.test_predict import LINES, SEARCHES, predict
from tests.support import LANGUAGE_MODEL, SUBWORDS, Project, write_lines
from trainkit.errors import UserError
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model


def texts_and_scores(lines):
    texts, scores = zip(*(line.split("\t") for line in lines), strict=True)
    return texts, list(map(float, scores))


@pytest.mark.parametrize("avg_raw_probs", [False, True])
@pytest.mark.parametrize("keys", [*SEARCHES, {"beam_size": 1, "repetition_penalty": 1.5}])
def test_a_model_with_itself_is_that_model(trained, keys, avg_raw_probs):
    alone = texts_and_scores(predict(trained.run, LINES, with_score=True, **keys))
    keys = keys | {"ensemble": [trained.run] * 2, "avg_raw_probs": avg_raw_probs, "batch_size": 9}
    together = texts_and_scores(predict(trained.run, LINES, with_score=True, **keys))
    assert together[0] == alone[0] and together[1] == pytest.approx(alone[1], abs=2e-4)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The vocabulary of `trained`, in another shape."""
    project = Project(tmp_path_factory.mktemp("other"))
    project.train("seed=8", "model={layers: 2, hidden_size: 16}", "training.train_steps=20")
    return project


@torch.no_grad()
def logprobs(run, source, target):
    """[tokens, vocabulary] by one pass with no cache, and the tokens."""
    stored = open_model(run)
    model, codec = read_model(stored, torch.device("cpu"), torch.float32), stored.description.codec
    sources = [codec.framed_source([codec.vocabularies["src"][each] for each in source.split()], None, 99)]
    ids = [*(codec.output_vocabulary[each] for each in target.split()), codec.end_id]
    hidden = model(trainkit.Batch.of([[*codec.opening(), *ids[:-1]]], [ids], sources))
    return model.lm_head.logits(hidden).log_softmax(1), ids


@pytest.mark.parametrize("avg_raw_probs", [False, True])
def test_scores_are_those_of_the_mean_distribution(trained, other, avg_raw_probs):
    keys = {"ensemble": [other.run], "avg_raw_probs": avg_raw_probs, "length_penalty": "none"}
    sources = LINES[:8]
    texts, scores = texts_and_scores(predict(trained.run, sources, with_score=True, **keys))
    wanted = []
    for pair in zip(sources, texts, strict=True):
        (one, ids), (two, _) = logprobs(trained.run, *pair), logprobs(other.run, *pair)
        mean = ((one.exp() + two.exp()) / 2).log() if avg_raw_probs else ((one + two) / 2).log_softmax(1)
        wanted.append(mean[range(len(ids)), ids].sum().item())
    assert scores == pytest.approx(wanted, abs=2e-4)
    assert texts_and_scores(predict(trained.run, sources, tgt=texts, **keys))[1] == pytest.approx(
        wanted, abs=2e-4
    )


def test_eoles_list_of_models_is_an_ensemble(trained, other, tmp_path):
    from trainkit.cli.predict import predict_files

    write_lines(tmp_path / "in", LINES[:5])
    keys = [f"model_path: [{trained.run}, {other.run}]", "src: in", "with_score: true"]
    predict_files(write_lines(tmp_path / "keys.yaml", keys), [], {"output": tmp_path / "out"}, force=False)
    wanted = predict(trained.run, LINES[:5], ensemble=[other.run], with_score=True)
    assert (tmp_path / "out").read_text("utf-8").splitlines() == wanted
    assert wanted != predict(trained.run, LINES[:5], with_score=True)


@pytest.mark.parametrize(
    ("keys", "message"), [(SUBWORDS, "another vocabulary"), (LANGUAGE_MODEL, "the other is a language model")]
)
def test_models_that_read_other_tokens_are_refused(trained, project, keys, message):
    project.train(*keys, "training.train_steps=1")
    with pytest.raises(UserError, match=message):
        predict(trained.run, LINES, ensemble=[project.run])
