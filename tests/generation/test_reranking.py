import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import trainkit
from tests.generation.test_predict import LINES, predict
from tests.support import SUBWORDS
from trainkit.errors import UserError
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.generation.request import Completion, Request
from trainkit.generation.reranking import pairwise_chrf, with_coverage_penalty


def chrf(hypothesis, reference):
    return sacrebleu.sentence_chrf(hypothesis, [reference]).score / 100


@given(st.lists(st.text("abü ", max_size=12), min_size=1, max_size=4))
def test_chrf_is_sacrebleus(texts):
    wanted = [[chrf(hypothesis, reference) for reference in texts] for hypothesis in texts]
    np.testing.assert_allclose(pairwise_chrf(texts), wanted, atol=1e-9)


def test_mbr_picks_the_sample_that_is_most_like_the_others(trained):
    keys, differs = {"temperature": 1.5, "top_k": 6, "seed": 1}, False
    for line, picked in zip(LINES[:6], predict(trained.run, LINES[:6], mbr=7, **keys), strict=True):
        samples = predict(trained.run, [line], n_best=7, **keys)
        gains = {each: sum(chrf(each, other) for other in samples) for each in samples}
        assert gains[picked] == pytest.approx(max(gains.values()))
        differs |= picked != samples[0]
    assert differs


@pytest.mark.parametrize("kind", ["wu", "summary"])
def test_the_coverage_penalty_follows_the_attention_of_the_exported_model(project, kind):
    project.train(*SUBWORDS, "model.layers=2", "training.train_steps=4")
    trainkit.export(project.run, project.folder / "hf", format="hf")
    oracle = transformers.AutoModelForSeq2SeqLM.from_pretrained("hf", attn_implementation="eager")
    source = transformers.AutoTokenizer.from_pretrained("hf")("red dog runs", return_tensors="pt")
    ids = oracle.generate(**source, num_beams=1, min_new_tokens=5, max_new_tokens=5)
    with torch.no_grad():
        weights = oracle(**source, decoder_input_ids=ids[:, :-1], output_attentions=True).cross_attentions
    coverage = weights[-1][0].mean(0).sum(0)
    wanted = -coverage.clamp(max=1).log().sum() if kind == "wu" else (coverage - 1).clamp(min=0).sum()
    model = read_model(open_model(project.run), torch.device("cpu"), torch.float32)
    request = Request(ids[0, :1].tolist(), source["input_ids"][0].tolist(), None)
    [output] = with_coverage_penalty(
        model, request, [Completion(ids[0, 1:].tolist(), [], -1.0, "length")], kind, 0.5
    )
    assert output.score == pytest.approx(-1 - 0.5 * wanted.item(), abs=1e-4)


def test_the_coverage_penalty_reorders_a_beam(trained):
    plain, covered = (
        [each.split("\t") for each in predict(trained.run, LINES[:1], n_best=5, with_score=True, **keys)]
        for keys in ({}, {"coverage_penalty": "wu", "beta": 5})
    )
    assert sorted(text for text, _ in plain) == sorted(text for text, _ in covered)
    scores = [float(score) for _, score in covered]
    assert scores == sorted(scores, reverse=True) and sum(scores) < sum(float(score) for _, score in plain)


@pytest.mark.parametrize(
    "keys",
    [
        {"coverage_penalty": "wu"},
        {"coverage_penalty": "wu", "beta": 0.2, "top_k": 3},
        {"mbr": 4, "n_best": 5},
    ],
)
def test_keys_that_do_not_go_together_are_refused(trained, keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        predict(trained.run, LINES, **keys)
