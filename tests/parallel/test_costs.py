"""`check`'s forecast against what ranks really hold and send, and what is kept of their checkpoints."""

import os
import threading

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.ranks import on_ranks, train_on
from trainkit.checkpoint import tensors
from trainkit.parallel.gathered_weights import GatheredWeights
from trainkit.parallel.timing import peak_bytes
from trainkit.training.engine import Engine

KEYS = (
    "model={layers: 2, hidden_size: 64, transformer_ff: 256}",
    "training={train_steps: 2, accum_count: 3}",
    "data.valid=",
)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, "zero_stage: 0"),
        slow(3, "zero_stage: 1"),
        slow(2, "zero_stage: 2, gradient_compression: bf16"),
        (4, "zero_stage: 3, shard_size: 2"),
    ],
)
def test_check_foretells_each_rank_s_memory_and_traffic(project, size, layout):
    keys = (*KEYS, f"training={{world_size: {size}, {layout}}}")
    train_on(size, project, *keys)
    plan, rows = trainkit.check(project.recipe_file, keys), project.rows("ranks")
    assert [(row["rank"], row["step"], row["host"]) for row in rows] == [
        (rank, 2, os.uname().nodename) for rank in range(size)
    ]
    assert rows[0]["parameter_bytes"] == plan["memory_bytes"]["weights"]
    assert rows[0]["optimizer_bytes"] == pytest.approx(plan["memory_bytes"]["optimizer"], rel=0.01)
    assert rows[0]["bytes_sent_per_step"] == pytest.approx(sum(plan["bytes_sent_per_step"].values()), abs=10)
    # The one report's entropy probe gathers the weights, which is no part of a step.
    probe = plan["memory_bytes"]["weights"] * (plan["layout"]["shards"] - 1)
    steps = 2 * sum(plan["bytes_sent_per_step"].values())
    assert rows[0]["bytes_sent"] == pytest.approx(steps + probe, rel=0.05)


def test_check_plans_seven_billion_parameters_on_512_ranks(project):
    model = "model={architecture: transformer_lm, layers: 32, hidden_size: 4096, heads: 32}"
    feed_forward = "model={transformer_ff: 11008, mlp_activation_fn: gated-silu}"
    keys = [
        model,
        feed_forward,
        "data.valid=",
        "data.main.path_tgt=",
        "training={world_size: 512, zero_stage: 3}",
    ]
    plan = trainkit.check(project.recipe_file, keys)
    count, memory = plan["parameters"], plan["memory_bytes"]
    assert 6.4e9 < count < 7e9 and not project.run.exists()
    assert memory["weights"] + memory["gradients"] + memory["optimizer"] == pytest.approx(
        16 * count / 512, rel=0.05
    )
    assert sum(plan["bytes_sent_per_step"].values()) == pytest.approx(3 * 4 * count, rel=0.05)


def most_blocks_lent(recipe):
    counts, fill = [], GatheredWeights._fill

    def counting(loan, names):
        fill(loan, names)
        firsts = (loan._owners[own[0]][0] for own in loan._block_names)
        counts.append(sum(getattr(*slot) is not None and not getattr(*slot).is_meta for slot in firsts))

    GatheredWeights._fill = counting
    trainkit.train(recipe, [KEYS[0], "training={zero_stage: 3, train_steps: 1}", "inference.max_length=4"])
    return max(counts)


def test_at_stage_3_validation_holds_one_block_at_a_time(project):
    assert on_ranks(2, most_blocks_lent, project.recipe_file) == [1, 1]


def train_while_saving(recipe, overrides):
    """The save of step 1 cannot write before step 2 has changed the weights."""
    moved_on, apply, save = threading.Event(), Engine.apply, tensors.save_tensors
    Engine.apply = lambda engine, step, scale: (apply(engine, step, scale), step == 2 and moved_on.set())[0]
    tensors.save_tensors = lambda *arguments: save(*arguments) if moved_on.wait(60) else 1 / 0
    trainkit.train(recipe, overrides)


@pytest.mark.parametrize("stage", [slow(0), 3])
def test_each_rank_writes_its_share_of_a_snapshot_while_training_goes_on(project, stage):
    keys = [*KEYS, f"training={{zero_stage: {stage}, save_checkpoint_steps: 1}}"]
    on_ranks(2, train_while_saving, project.recipe_file, keys)
    train_on(2, project, *keys, "training.train_steps=1", run="stopped")
    ours, theirs = project.tensors(1), project.tensors(1, "stopped")
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    first, second = (path.stat().st_size for path in (project.run / "step_1" / "state").iterdir())
    assert first == pytest.approx(second, rel=0.2)


def test_saving_by_the_clock_and_keeping_every_nth_step(project):
    keys = "training={save_checkpoint_minutes: 1e-9, keep_checkpoint: 2, keep_checkpoint_every: 3}"
    train_on(2, project, keys, "training.train_steps=8", "data.valid=", "training.gpu_verbose_level=1")
    assert project.steps() == [3, 6, 7, 8]
    assert [row["step"] for row in project.rows("ranks")] == [2, 2, 4, 4, 6, 6, 8, 8]


def peak_growth(recipe, stage):
    before = peak_bytes(torch.device("cpu"))
    model = "model={layers: 12, hidden_size: 384, transformer_ff: 1536}"
    training = f"training={{zero_stage: {stage}, model_path: run{stage}, accum_count: 1}}"
    trainkit.train(recipe, [*KEYS, model, training])
    return peak_bytes(torch.device("cpu")) - before


@pytest.mark.slow
def test_peak_memory_at_stage_3_is_under_half_of_stage_0_s(project):
    whole, sharded = (max(on_ranks(4, peak_growth, project.recipe_file, stage)) for stage in (0, 3))
    assert sharded < whole / 2
