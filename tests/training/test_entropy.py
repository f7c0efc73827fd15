import logging
import math

import numpy as np
import pytest
import torch

import trainkit
from tests.padded import make_batch, padded_logits
from tests.ranks import on_ranks
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT
from trainkit.errors import UserError
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.records import Cursor
from trainkit.training.metrics import entropy

KEYS = (
    "model={layers: 2, heads: 4, heads_kv: 2, sliding_window: 4, position_encoding_type: Rotary}",
    "training={train_steps: 1, micro_batches_per_step: 2, param_init_method: normal, param_init: 0.3}",
    "data.valid=",
)


def by_formula(project, keys, monkeypatch):
    """For the first micro-batch under the saved weights, from the softmaxes of the padded transformer."""
    with project.stream(*keys) as (stream, _):
        batch = next(stream.steps(Cursor(), 1, lambda _: 2)).batches[0]
    model, seen, softmax = read_model(open_model(project.run), torch.device("cpu")), [], torch.Tensor.softmax
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "softmax", lambda *own: seen.append(softmax(*own)) or seen[-1])
        padded_logits(model, batch)
    sites = [(kind, layer) for layer in (0, 1) for kind in ("self", "context")[: 1 + bool(model.encoder)]]
    heads, is_real = seen[-4 * len(sites) :], np.arange(seen[-1].shape[1]) < batch.target_lengths[:, None]
    of_heads = [-torch.xlogy(each, each).sum(-1)[is_real].mean().item() for each in heads]
    return dict(zip(sites, np.reshape(of_heads, (-1, 4)).mean(1), strict=True))


S0, S1, C0, C1 = ("self", 0), ("self", 1), ("context", 0), ("context", 1)


@pytest.mark.parametrize(
    ("data", "choice", "combine", "sites"),
    [
        ((), "", np.mean, [S0, S1, C0, C1, C1]),
        ((), "attention_entropy_layers: [0]", np.mean, [S0, C0]),
        ((), "attention_entropy_types: [std]", np.mean, [C1]),
        ((), "attention_entropy_types: [self], attention_entropy_aggregation: max", max, [S0, S1]),
        ((), "attention_entropy_aggregation: min", min, [S0, S1, C0, C1]),
        (LANGUAGE_MODEL, "", np.mean, [S0, S1, S1]),
    ],
)
def test_the_figure_follows_its_formula(project, monkeypatch, data, choice, combine, sites):
    keys = (*data, *KEYS, f"training={{{choice}}}")
    project.train(*keys)
    expected = by_formula(project, keys, monkeypatch)
    (row,) = project.rows("train")
    assert row["attention_entropy"] == pytest.approx(combine([expected[each] for each in sites]), abs=1e-5)


def test_even_attention_over_the_opening_of_a_long_window(project):
    keys = "training={context_length: 900, batch_size: 900, param_init_method: uniform, param_init: 1e-9}"
    project.train(*RUNNING_TEXT, keys, "training={learning_rate: 0, train_steps: 1}", "data.valid=")
    (row,) = project.rows("train")
    assert row["attention_entropy"] == pytest.approx(math.lgamma(513) / 512, abs=1e-5)


@pytest.mark.parametrize(
    ("sources", "targets", "kept"),
    [([3, 4, 1], [2, 2, 2], ([3, 4], [2, 2])), ([2, 2], [9, 1], ([2], [7])), ([30], [3], ([7], [3]))],
)
def test_the_probe_takes_a_bounded_opening(sources, targets, kept):
    batch = make_batch(*([np.arange(length) for length in side] for side in (sources, targets)))
    opening = entropy.batch_prefix(batch, 7)
    assert (opening.source_lengths.tolist(), opening.target_lengths.tolist()) == kept
    assert (len(opening.source), len(opening.inputs)) == tuple(map(sum, kept))


def test_the_probe_changes_nothing_else(project):
    keys = ("training={train_steps: 3, average_decay: 0.1}", "report_every=1", "data.valid=")
    random_state = torch.get_rng_state()
    project.train(*keys)
    assert torch.get_rng_state().equal(random_state)
    project.train(*keys, "training.log_attention_entropy=false", run="off")
    torch.testing.assert_close(project.tensors(), project.tensors(run="off"), atol=0, rtol=0)
    rows = project.rows()
    assert all(row.pop("attention_entropy") > 0 for row in rows)
    assert rows == project.rows(run="off")


def test_an_adapter_s_figure_is_that_of_the_model_that_it_makes(project, monkeypatch):
    project.train(*KEYS, run="base")
    keys = "training={train_from: base, reset_optim: all, lora_layers: all-linear, learning_rate: 0.1}"
    project.train(*KEYS, keys, "training={lora_dropout: 0.5, attention_entropy_types: [std]}")
    expected = by_formula(project, (*KEYS, "training.model_path=base"), monkeypatch)[C1]
    assert project.rows("train")[0]["attention_entropy"] == pytest.approx(expected, abs=1e-5)


def train_as_if_large(folder, overrides):
    entropy.SMALL_MODEL_BYTES = 0
    trainkit.train(folder / "recipe.yaml", overrides)


@pytest.mark.parametrize("is_set", [False, True])
def test_a_large_divided_model_is_probed_only_on_request(project, is_set):
    keys = [*KEYS, "training.zero_stage=3", *["training.log_attention_entropy=true"] * is_set]
    on_ranks(2, train_as_if_large, project.folder, keys)
    assert ("attention_entropy" in project.rows("train")[0]) == is_set
    assert ("entropy is left out" in (project.run / "logs/rank_0.log").read_text()) != is_set
    assert trainkit.load_recipe(project.run / "recipe.yaml").training.given("log_attention_entropy") == is_set


@pytest.mark.parametrize(
    ("layout", "is_left_out"),
    [
        ("zero_stage: 0", False),
        ("sequence_parallel_size: 2", False),
        ("zero_stage: 1", True),
        ("pipeline_parallel_size: 2", True),
        ("tensor_parallel_size: 2", True),
    ],
)
def test_check_says_where_it_is_left_out(project, caplog, layout, is_left_out):
    caplog.set_level(logging.INFO, "trainkit")
    model = "model={layers: 4, hidden_size: 1024, transformer_ff: 4096}"
    trainkit.check(project.recipe_file, [model, f"training={{world_size: 2, {layout}}}"])
    assert ("entropy is left out" in caplog.text) == is_left_out


@pytest.mark.parametrize(
    ("data", "choice", "message"),
    [
        ((), "attention_entropy_types: [cross]", "`cross` is not a type of attention; choose from self"),
        ((), "attention_entropy_layers: [0, 2]", "has no layer 2; its layers are numbered from 0 to 1"),
        ((), "attention_entropy_layers: []", "_layers: leaves nothing to measure: the list is empty"),
        (
            (),
            "attention_entropy_types: [std], attention_entropy_layers: [0]",
            "`std` measures the last layer",
        ),
        (LANGUAGE_MODEL, "attention_entropy_types: [context]", "a language model has no `context`"),
    ],
)
def test_unknown_types_and_layers_are_errors(project, data, choice, message):
    with pytest.raises(UserError, match=message):
        project.recipe(*data, *KEYS, f"training={{{choice}}}")


def test_a_type_that_adds_nothing_gets_a_notice(project, caplog):
    choice = "training={attention_entropy_types: [self, context, std], attention_entropy_layers: [0]}"
    project.recipe(*LANGUAGE_MODEL, *KEYS, choice)
    assert "`context` has no effect" in caplog.text and "`std` has no effect" in caplog.text
