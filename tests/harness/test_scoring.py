"""Batched scores of continuations equal those of a plain pass over each."""

import numpy as np
import pytest
import torch

from tests.hf_models import load_oracle
from trainkit.api.models import load_model
from trainkit.config.sections.inference import InferenceConfig
from trainkit.formats.opening import open_model
from trainkit.harness import scoring
from trainkit.harness.scoring import Continuation, score


@pytest.mark.parametrize("batch", [{}, {"batch_size": 1}, {"batch_size": 25, "batch_type": "tokens"}])
@torch.no_grad()
def test_scores_and_greedy_flags(tiny, monkeypatch, batch):
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 1500)
    oracle, pairs = load_oracle(tiny), []
    for context in np.random.default_rng(0).integers(3, 300, (3, 9)).tolist():
        greedy = oracle.generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)[0, 9:].tolist()
        pairs += [
            (context, each) for each in (greedy, greedy[:1], [7], [*greedy[:2], 7], [7, *greedy], greedy)
        ]
    expected = []
    for context, labels in pairs:
        logprobs = oracle(torch.tensor([context + labels])).logits[0, 8:-1].log_softmax(1)
        total = logprobs[range(len(labels)), labels].sum().item()
        expected.append((pytest.approx(total, abs=1e-4), logprobs.argmax(1).tolist() == labels))
    continuations = [Continuation.of(*each, 96) for each in pairs]
    assert score(load_model(open_model(tiny), "cpu"), continuations, InferenceConfig(**batch)) == expected
    assert {is_greedy for _, is_greedy in expected} == {True, False}


def test_the_choices_of_a_question_read_it_once(tiny, monkeypatch):
    monkeypatch.setattr(scoring, "_CPU_TOKENS", 64)
    model, read = load_model(open_model(tiny), "cpu"), []
    model.decoder.embeddings.register_forward_hook(lambda _, ids, __: read.append(len(ids[0])))
    contexts = [list(range(first, first + 30)) for first in range(10, 15)]
    continuations = [Continuation.of(each, [choice, 4, 5], 96) for choice in (6, 7, 8) for each in contexts]
    score(model, continuations, InferenceConfig())
    assert len(read) > 1 and sum(read) == 5 * (30 + 3 * 2)
