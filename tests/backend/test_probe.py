"""The checks on the real model: each shortcut that would change a logit is found, and not taken."""

import numpy as np
import pytest
import torch
import transformers

import trainkit
from tests.backend.support import Tuned, logits_of
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.models.hf import probe
from trainkit.models.hf.rows import Rows, passes_of
from trainkit.records import Batch

TEXTS = [list(range(10, 22)), [30, 31, 32], [40, 41, 42, 43, 44], [50, 51]]
_MODELING = transformers.models.cohere.modeling_cohere


def loaded(tuned):
    return read_model(open_model(tuned.base), torch.device("cpu"))


def assert_own_logits_and_loss(model, tuned):
    batch = Batch.of(TEXTS, TEXTS)
    with torch.no_grad():
        hidden, expected = model(batch), torch.cat([logits_of(tuned.model, each) for each in TEXTS])
        torch.testing.assert_close(model.lm_head.logits(hidden), expected, atol=1e-4, rtol=0)
        loss = torch.nn.functional.cross_entropy(expected, torch.tensor(batch.labels), reduction="sum")
        torch.testing.assert_close(model.lm_head.cross_entropy(hidden, batch.labels)[0], loss)


def after(monkeypatch, kind, change):
    """Passes the output of that class through `change`."""
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *given, **keys: change(forward(*given, **keys)))


@pytest.fixture
def tuned(tmp_path):
    return Tuned(tmp_path, "causal/cohere", num_hidden_layers=1)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_scale_after_the_head_joins_the_fused_loss(tuned, monkeypatch, is_large):
    monkeypatch.setattr(probe, "_MOST_RESIDENT_BYTES", 0 if is_large else 2**32)
    model = loaded(tuned)
    assert (model.probed.has_own_head, model.probed.logit_scale, model.probed.batching) == (
        False,
        0.0625,
        "packed",
    )
    assert_own_logits_and_loss(model, tuned)


def test_any_other_function_of_the_logits_keeps_the_models_own_head(tuned, monkeypatch):
    after(
        monkeypatch,
        _MODELING.CohereForCausalLM,
        lambda output: type(output)(logits=(9 * output.logits).sin()),
    )
    model = loaded(tuned)
    assert model.probed.has_own_head and model.probed.decoding == "uncached"
    assert_own_logits_and_loss(model, tuned)


@pytest.mark.parametrize(
    ("mixing", "batching"),
    [(lambda states: states.cumsum(1), "padded"), (lambda states: states * len(states), "single")],
)
def test_examples_that_would_see_each_other_are_kept_apart(tuned, monkeypatch, mixing, batching):
    after(monkeypatch, _MODELING.CohereMLP, mixing)
    model = loaded(tuned)
    assert model.probed.batching == batching
    assert_own_logits_and_loss(model, tuned)


def test_a_model_that_sees_later_tokens_is_refused(tuned, monkeypatch):
    after(monkeypatch, _MODELING.CohereMLP, lambda states: states.flip(1))
    with pytest.raises(trainkit.UserError, match="cohere model: it is not causal"):
        trainkit.check(tuned.recipe_file)


def test_a_model_that_changes_its_weights_is_refused(tuned, monkeypatch):
    forward = _MODELING.CohereMLP.forward

    def counting(self, states):
        self.up_proj.weight[0, 0] += 1e-6
        return forward(self, states)

    monkeypatch.setattr(_MODELING.CohereMLP, "forward", counting)
    with pytest.raises(trainkit.UserError, match=r"it changes .*up_proj\.weight as it runs"):
        loaded(tuned)


def test_rows_hold_each_token_once_and_a_long_sequence_does_not_widen_the_others():
    lengths = np.array([3, 900, 2, 4, 800, *[5] * 20])
    rows = Rows.of(lengths, packs=True)
    assert rows.shape == (3, 900) and len(set(rows.places)) == lengths.sum()
    texts = [[number] * length for number, length in enumerate(lengths)]
    parts = [(batch := Batch.of(texts, texts)).select(each) for each in passes_of(None, lengths, "padded")]
    assert sorted(np.concatenate([each.inputs for each in parts])) == batch.inputs.tolist()
    assert sum(each.rows for each in parts) == 25
    assert sum(each.target_lengths.max() * len(each.target_lengths) for each in parts) < 2 * lengths.sum()


def test_a_model_that_runs_its_own_head_gets_the_loss_s_gradient(tuned, monkeypatch):
    after(
        monkeypatch,
        _MODELING.CohereForCausalLM,
        lambda output: type(output)(logits=(9 * output.logits).sin()),
    )
    model, batch = loaded(tuned), Batch.of(TEXTS, TEXTS)
    logits = model(batch).detach().requires_grad_()
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels), reduction="sum")
    losses = model.lm_head.cross_entropy(logits, batch.labels)[0], expected
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in losses))
