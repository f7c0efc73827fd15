"""What a step computes. These use SGD, because Adam hides a wrongly scaled gradient."""

import math
from itertools import islice

import pytest
import torch

from tests.padded import padded_loss
from tests.support import LANGUAGE_MODEL, initialise
from trainkit.errors import RunError
from trainkit.models.transformer import NativeModel
from trainkit.records import Cursor
from trainkit.training.engine import Engine

PLAIN_SGD = (
    "training={optim: sgd, learning_rate: 0.5, dropout: 0, attention_dropout: 0, max_grad_norm: 0}",
    "report_every=1",
)


def plain_training(project, overrides, sizes):
    """Trains the padded model in a textbook loop. Returns its weights, and a row for each step."""
    recipe, rows = project.recipe(*overrides), []
    training = recipe.training
    with project.stream(*overrides) as (stream, codec):
        steps = list(islice(stream.steps(Cursor(), 1, lambda step: sizes[step - 1]), len(sizes)))
    model = NativeModel(recipe.model.resolved(), *codec.sizes).materialize(torch.device("cpu"))
    initialise(model, "xavier_uniform", 0, recipe.seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in steps:
        loss, nll, correct = map(
            sum,
            zip(*(padded_loss(model, each, training.label_smoothing) for each in step.batches), strict=True),
        )
        tokens = sum(len(each.labels) for each in step.batches)
        loss = loss / (
            tokens if training.normalization == "tokens" else sum(each.rows for each in step.batches)
        )
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), training.max_grad_norm or math.inf)
        optimizer.step()
        figures = {"loss": loss, "nll": nll / tokens, "perplexity": (nll / tokens).exp(), "grad_norm": norm}
        rows.append(
            {key: each.item() for key, each in figures.items()}
            | {"tokens": tokens, "accuracy": 100 * correct.item() / tokens}
        )
    return {name: each.detach() for name, each in model.named_parameters()}, rows


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        (("training.label_smoothing=0.1",), [1, 1, 1, 1]),
        ((*LANGUAGE_MODEL, "training.micro_batches_per_step=3"), [3, 3, 3, 3]),
        (
            (
                "training={accum_count: [2, 1, 3], accum_steps: [0, 1, 3]}",
                "training={normalization: sents, max_grad_norm: 1}",
            ),
            [2, 1, 1, 3],
        ),
        (
            (
                "share_vocab=true",
                "model={share_embeddings: true, share_decoder_embeddings: true}",
                "training.max_grad_norm=0.05",
            ),
            [1] * 4,
        ),
    ],
    ids=["smoothed", "language model", "schedule by sentences", "tied and clipped"],
)
def test_a_run_equals_a_textbook_loop_on_the_padded_model(project, overrides, sizes):
    overrides = (*PLAIN_SGD, *overrides, "training.train_steps=4")
    project.train(*overrides)
    weights, rows = plain_training(project, overrides, sizes)
    torch.testing.assert_close(project.tensors(part="model"), weights, atol=1e-5, rtol=0)
    for found, expected in zip(project.rows("train"), rows, strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("normalization", ["tokens", "sents"])
def test_examples_of_1_and_99_tokens_give_one_update_together_or_apart(project, normalization):
    project.write_pairs("train", [("a", "b"), ("a", "c " * 98)])
    keys = f"batch_type: sents, train_steps: 1, learning_rate: 0.05, normalization: {normalization}"
    shared = (*PLAIN_SGD, f"training={{{keys}}}")
    project.train(*shared, "training.batch_size=2", run="together")
    project.train(*shared, "training.batch_size=1", "training.accum_count=2", run="apart")
    torch.testing.assert_close(
        project.tensors(run="together"), project.tensors(run="apart"), atol=1e-5, rtol=1e-6
    )


def test_dropout_follows_its_schedule(project):
    project.train(*PLAIN_SGD, run="never")
    for key, other in (("dropout", "attention_dropout"), ("attention_dropout", "dropout")):
        project.train(
            *PLAIN_SGD, f"training={{{key}: [0, 0.5], {other}: [0, 0], dropout_steps: [0, 3]}}", run=key
        )
        same = [
            a == b for a, b in zip(project.rows("train", "never"), project.rows("train", key), strict=True)
        ]
        assert same == [True] * 3 + [False] * 3


@pytest.mark.parametrize("use_amp", ["true", "false"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_training_stays_close_to_fp32(project, dtype, use_amp):
    project.train(*PLAIN_SGD, "training.learning_rate=0.1", run="fp32")
    project.train(
        *PLAIN_SGD, "training.learning_rate=0.1", f"training={{compute_dtype: {dtype}, use_amp: {use_amp}}}"
    )
    ours, exact = project.rows("train"), project.rows("train", "fp32")
    assert ours[0]["nll"] != exact[0]["nll"]
    assert ours[0]["nll"] == pytest.approx(exact[0]["nll"], rel=0.01)
    first_update = next(step for step, row in enumerate(ours) if not row["skipped_updates"])
    assert ours[first_update]["grad_norm"] == pytest.approx(
        exact[first_update]["grad_norm"], rel=0.5 if first_update else 0.05
    )
    assert project.rows("valid")[0]["nll"] == pytest.approx(project.rows("valid", "fp32")[0]["nll"], rel=0.1)
    stored = torch.float32 if use_amp == "true" else {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    assert {each.dtype for each in project.tensors(part="model").values()} == {stored}


def test_the_model_folder_holds_the_average_and_the_state_both(project):
    project.train("training={average_decay: 0.01, save_checkpoint_steps: 1}")
    name = "generator.weight"
    before, after = project.tensors(5), project.tensors(6)
    torch.testing.assert_close(
        after[f"average.{name}"], before[f"average.{name}"].lerp(after[f"weights.{name}"], 9 / 16)
    )
    assert project.tensors(6, part="model")[name].equal(after[f"average.{name}"])


def poison(monkeypatch, steps):
    apply = Engine.apply

    def poisoned(engine, step, scale):
        if step in steps:
            engine.state.model.generator.bias.grad[0] = math.nan
        return apply(engine, step, scale)

    monkeypatch.setattr(Engine, "apply", poisoned)


def test_one_non_finite_gradient_skips_one_update(project, monkeypatch):
    poison(monkeypatch, [3])
    project.train("training.save_checkpoint_steps=1", "report_every=1")
    torch.testing.assert_close(project.tensors(2), project.tensors(3), atol=0, rtol=0)
    assert [row["skipped_updates"] for row in project.rows("train")] == [0, 0, 1, 0, 0, 0]
    assert project.rows("train")[2]["grad_norm"] is None


def test_a_lasting_one_fails_the_run_and_prunes_no_good_checkpoint(project, monkeypatch):
    poison(monkeypatch, range(4, 99))
    with pytest.raises(RunError, match="not finite in the 5 steps up to 8"):
        project.train("training={save_checkpoint_steps: 1, keep_checkpoint: 1, train_steps: 20}")
    assert project.steps()[:2] == [2, 3]


def test_a_run_that_really_diverges_is_no_success(project):
    with pytest.raises(RunError, match="not finite"):
        project.train(*PLAIN_SGD, "training.learning_rate=1e30")
