"""A mixture of experts in training: its balancing loss, its metrics, and one curve however it is computed."""

import logging

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.ranks import on_ranks
from tests.support import LANGUAGE_MODEL
from tests.tight_memory import limit_for, train_within
from trainkit.cli.rendering import plan_lines
from trainkit.config.sections.training import TrainingConfig
from trainkit.kernels.dropout import Dropout
from trainkit.models import moe
from trainkit.models.lm_head import LMHead
from trainkit.optim.muon import Muon
from trainkit.optim.optimizer import factory_for
from trainkit.training.metrics.flops import FlopCounter

# A large coefficient, so that any fault in its gradient shows.
EXPERTS = (
    "model={layers: 2, num_experts: 4, moe_transformer_ff: 12, mlp_activation_fn: gated-silu}",
    "training={optim: sgd, learning_rate: 0.1, max_grad_norm: 0, train_steps: 3, router_aux_loss_coef: 2}",
    "training={dropout: 0, attention_dropout: 0, activation_dropout: 0.2, log_attention_entropy: false}",
    "training={batch_size: 200, micro_batches_per_step: 3}",
    "data.valid=",
    "report_every=1",
)


def routers_of(model):
    modules = model.named_modules()
    return {path.removesuffix(".mlp"): each.router for path, each in modules if isinstance(each, moe.MoE)}


def by_formula(model, batches):
    """A step's mean loss for each token, and each layer's probabilities as [all its tokens, experts]."""
    seen = {path: [] for path in routers_of(model)}
    hooks = [
        router.register_forward_hook(lambda _, __, logits, path=path: seen[path].append(logits))
        for path, router in routers_of(model).items()
    ]
    logits = torch.cat([model.lm_head.logits(model(each)) for each in batches])
    labels = torch.cat([torch.as_tensor(each.labels).long() for each in batches])
    for hook in hooks:
        hook.remove()
    return torch.nn.functional.cross_entropy(logits, labels), {
        path: torch.cat(seen[path]).softmax(1) for path in seen
    }


def loads_of(probabilities):
    return {
        path: each.topk(2).indices.flatten().bincount(minlength=4) for path, each in probabilities.items()
    }


def balancing_loss(loads, probabilities):
    losses = [
        4 * (2 * loads[path] / loads[path].sum()) @ each.mean(0) for path, each in probabilities.items()
    ]
    return sum(losses) / len(losses)


@pytest.mark.parametrize(
    "keys",
    [
        "normalization: tokens",
        "normalization: sents, use_ckpting: block",
        slow("use_ckpting: ffn"),
        slow("freeze_encoder: true"),
    ],
)
def test_the_balancing_loss_and_its_gradient_follow_the_formula(project, keys):
    keys = [*EXPERTS, "model.decoder.dense_layers=[0]", f"training={{activation_dropout: 0, {keys}}}"]
    expected_rows, before = [], None
    with trainkit.Trainer(project.recipe_file, keys) as trainer:
        model = trainer._loop.engine.state.model
        for batches in trainer.batches():
            weights = [each for each in model.parameters() if each.requires_grad]
            loss, probabilities = by_formula(model, batches)
            loss = loss + (2 * balancing_loss(before, probabilities) if before else 0)
            if "sents" in keys[-1]:
                loss = loss * sum(len(each.inputs) for each in batches) / sum(each.rows for each in batches)
            expected = [w - 0.1 * g for w, g in zip(weights, torch.autograd.grad(loss, weights), strict=True)]
            trainer.step([*batches, trainkit.Batch.filler(has_source=True)])
            torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)
            before = loads_of(probabilities)
            most = max(4 * each.max() / each.sum() for each in before.values())
            expected_rows.append((balancing_loss(before, probabilities).item(), most.item()))
    for row, (aux_loss, most) in zip(project.rows("train"), expected_rows, strict=True):
        assert row["aux_loss"] == pytest.approx(aux_loss, abs=1e-5)
        assert row["max_expert_load"] == pytest.approx(most, abs=1e-3)
    (row,) = project.rows("experts")
    assert row["layers"] == ["encoder.layers.0", "encoder.layers.1", "decoder.layers.1"]
    shares = torch.stack([each / each.sum() for each in before.values()])
    torch.testing.assert_close(torch.tensor(row["shares"]), shares, atol=1e-3, rtol=0)


def test_a_resume_passes_a_retry_and_the_modules_all_follow_one_curve(project, monkeypatch):
    project.train(*EXPERTS, run="whole")
    project.train(*EXPERTS, "training.train_steps=2", run="resumed")
    project.train(*EXPERTS, run="resumed")
    assert project.rows("train", "resumed") == project.rows("train", "whole")
    torch.testing.assert_close(project.tensors(run="resumed"), project.tensors(run="whole"), atol=0, rtol=0)

    limit = limit_for(project.recipe_file, EXPERTS, 0.4)
    assert min(train_within(limit, project.recipe_file, EXPERTS)) > 3
    project.assert_same_curve("run", "whole", 2e-6)

    calls, cross_entropy = [], LMHead.cross_entropy

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) == 6:
            raise torch.OutOfMemoryError
        return cross_entropy(*arguments, **options)

    monkeypatch.setattr(LMHead, "cross_entropy", failing)
    monkeypatch.setattr(moe, "_expert_linear", lambda _: None)
    project.train(*EXPERTS, run="retried")
    project.assert_same_curve("retried", "whole", 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "zero_stage: 0",
        "zero_stage: 3, use_ckpting: block",
        "tensor_parallel_size: 2",
        "pipeline_parallel_size: 2, pipeline_schedule: interleaved, use_ckpting: ffn",
        "sequence_parallel_size: 2",
    ],
)
def test_two_ranks_resume_one_process_s_curve(project, layout):
    """Three micro-batches leave a filler, on a data-parallel rank or in the pipeline."""
    keys = [*EXPERTS, *["training.activation_dropout=0"] * ("sequence" in layout)]
    project.train(*keys, run="alone")
    project.train(*keys, "training.train_steps=1")
    on_ranks(2, trainkit.train, project.recipe_file, [*keys, f"training={{world_size: 2, {layout}}}"])
    torch.testing.assert_close(project.tensors(), project.tensors(run="alone"), atol=2e-6, rtol=0)
    for ours, theirs in zip(project.rows("train"), project.rows("train", "alone"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.slow
def test_the_loss_scale_applies_to_the_balancing_loss(project):
    keys = [*EXPERTS, *LANGUAGE_MODEL[:2], "training={router_aux_loss_coef: 20, learning_rate: 0.001}"]
    project.train(*keys, run="fp32")
    project.train(*keys, "training={compute_dtype: fp16}")
    first, second, _ = (row["grad_norm"] for row in project.rows("train", "fp32"))
    assert second > 1.5 * first
    assert project.rows("train")[1]["grad_norm"] == pytest.approx(second, rel=0.05)


def test_a_published_model_s_coefficient_holds_for_later_runs(make_tuning):
    tuning = make_tuning("mixtral", router_aux_loss_coef=0.25)
    tuning.train("training.train_steps=1", "data.valid=")
    assert tuning.recipe().training.balancing_weight == 0.25
    assert tuning.recipe("training.train_from=run").training.balancing_weight == 0.25
    assert tuning.recipe("training.router_aux_loss_coef=0").training.balancing_weight == 0
    assert TrainingConfig().balancing_weight == 0.01


@pytest.mark.slow
def test_adapters_drop_the_same_in_passes_and_through_the_modules(make_tuning, monkeypatch):
    tuning = make_tuning("mixtral", router_aux_loss_coef=1.0)
    keys = [
        "training={lora_layers: [q_proj, experts], lora_dropout: 0.2, batch_size: 16, train_steps: 3}",
        "training={optim: sgd, learning_rate: 0.3, log_attention_entropy: false}",
        "data.valid=",
    ]
    assert max(train_within(limit_for(tuning.recipe_file, keys, 0.5), tuning.recipe_file, keys)) > 1
    monkeypatch.setattr(moe, "_expert_linear", lambda _: None)
    tuning.train(*keys, "training.use_ckpting=lora", run="modules")
    tuning.assert_same_curve("run", "modules", 5e-6)


def test_decoding_skips_idle_experts_and_training_gives_them_zeros(project):
    with trainkit.Trainer(project.recipe_file, EXPERTS) as trainer:
        layer, ran = trainer._loop.engine.state.model.decoder.layers[0].mlp, []
        layer(torch.ones(1, 32), Dropout()).sum().backward()
        assert sorted(bool(each.down_proj.weight.grad.any()) for each in layer.experts) == [0, 0, 1, 1]
        for expert in layer.experts:
            expert.register_forward_hook(lambda *_: ran.append(None))
        with torch.no_grad():
            layer(torch.ones(1, 32), Dropout())
        assert len(ran) == 2


def test_only_the_active_experts_count(project, caplog):
    """Two experts of 12 units do the work of one layer of 24. Each of the four routers has 4 x 32 weights."""
    dense = [*EXPERTS, "model={num_experts: 0, transformer_ff: 24, moe_transformer_ff: null}"]
    batch, flops = trainkit.Batch.of([[5] * 7], [[5] * 7], [[5] * 7]), []
    caplog.set_level(logging.INFO)
    for keys in (dense, EXPERTS):
        with trainkit.Trainer(project.recipe_file, keys) as trainer:
            flops.append(FlopCounter(trainer._loop.engine.state.model).of(batch))
    assert flops[1] == flops[0] + 6 * 7 * 4 * 4 * 32
    plain, plan = (trainkit.check(project.recipe_file, each) for each in (dense, EXPERTS))
    active = plan["active_parameters"]
    assert active == plain["parameters"] + 4 * 4 * 32 == plain["active_parameters"] + 4 * 4 * 32
    assert f"{active:,} active" in caplog.text and f"{active:,} active" in "\n".join(plan_lines(plan))
    assert "router_aux_loss_coef" in caplog.text  # It has no effect on the dense model.


def test_muon_leaves_the_router_to_adam():
    config, layer = TrainingConfig(optim="muon"), "decoder.layers.0.mlp"
    assert factory_for(f"{layer}.experts.0.down_proj.weight", 2, config) is Muon
    assert factory_for(f"{layer}.router.weight", 2, config) is not Muon


def test_tensorboard_has_each_layer_s_load(project):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    project.train(*EXPERTS, "tensorboard=true", "training.train_steps=1")
    logged, (row,) = (
        events.EventAccumulator(str(project.run / "tensorboard")).Reload(),
        project.rows("experts"),
    )
    assert logged.Histograms("expert_shares/decoder.layers.1")[0].histogram_value.bucket == row["shares"][3]
    assert logged.Scalars("max_expert_load/decoder.layers.1")[0].value == pytest.approx(row["max_loads"][3])
    assert "train/aux_loss" in logged.Tags()["scalars"]
