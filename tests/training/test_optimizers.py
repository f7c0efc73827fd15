"""The optimizers within whole runs: resuming, adapters, precision and layouts."""

import re

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.ranks import train_on
from trainkit.errors import UserError
from trainkit.parallel.state import ParallelState

ELEMENTWISE = ("adagrad", "adadelta", "sparseadam", "pagedadamw32bit")
WHOLE = ("adafactor", "adamw8bit", "pagedadamw8bit")
# The feed-forward's matrices are large enough for 8 bits. Large epsilons do not blow rounding errors up.
KEYS = (
    "model={transformer_ff: 130, mlp_activation_fn: gelu}",
    "training={train_steps: 4, micro_batches_per_step: 2, adam_eps: 0.01, adagrad_accumulator_init: 0.1}",
    "training.weight_decay=0.1",
    "data.valid=",
)
HALF = "training={compute_dtype: fp16, use_amp: false, train_steps: 6}"


def with_optimizer(name):
    return (*KEYS, f"training={{optim: {name}, learning_rate: {1 if name == 'adadelta' else 0.01}}}")


@pytest.mark.parametrize("precision", ["training.compute_dtype=fp32", slow(HALF)], ids=["fp32", "fp16"])
@pytest.mark.parametrize("name", [*ELEMENTWISE, *WHOLE, "muon"])
def test_a_resumed_run_is_the_unbroken_one_and_check_foretells_its_state(project, name, precision):
    keys = (*with_optimizer(name), precision)
    last = project.train(*keys, run="unbroken").step
    project.train(*keys, f"training.train_steps={last - 2}")
    project.train(*keys)
    project.assert_same_run("run", "unbroken")
    state = project.tensors()
    assert not state["weights.generator.weight"].equal(project.tensors(last - 2)["weights.generator.weight"])
    held = sum(each.nbytes for key, each in state.items() if key.startswith("optimizer.") and each.ndim)
    assert trainkit.check(project.recipe_file, keys)["memory_bytes"]["optimizer"] == held


@pytest.mark.parametrize(
    "name", ["adagrad", "adamw8bit", *map(slow, ("adadelta", "adafactor", "sparseadam"))]
)
def test_reset_optim_keeps_or_forgets_the_state(project, name):
    keys = with_optimizer(name)
    project.train(*keys, run="unbroken")
    project.train(*keys, "training.train_steps=2", run="first")
    for mode, steps, updates in (("none", 4, 4), ("states", 4, 2), ("keep_states", 1, 3), ("all", 1, 1)):
        project.train(
            *keys, f"training={{train_from: first, reset_optim: {mode}, train_steps: {steps}}}", run=mode
        )
        assert project.tensors(run=mode)["optimizer.generator.weight.step"] == updates
    torch.testing.assert_close(project.tensors(run="none"), project.tensors(run="unbroken"), atol=0, rtol=0)


def test_another_optimizer_s_count_is_not_taken_over_with_fresh_moments(project, caplog):
    project.train(*with_optimizer("adagrad"), "training.train_steps=2")
    project.train(*with_optimizer("adam"), "training.train_steps=3")
    assert project.tensors()["optimizer.generator.weight.step"] == 1
    assert "starts afresh" in caplog.text
    project.train(*with_optimizer("pagedadamw32bit"))
    assert project.tensors()["optimizer.generator.weight.step"] == 2


def test_state_that_a_layout_places_as_a_copy_is_restored(project, monkeypatch):
    """As a shard of paged memory is on a GPU."""
    keys = with_optimizer("pagedadamw32bit")
    project.train(*keys, run="unbroken")
    project.train(*keys, "training.train_steps=2")
    monkeypatch.setattr(
        ParallelState,
        "placed",
        lambda own, name, part: part if part.is_set_to(own.local[name]) else part.clone(),
    )
    project.train(*keys)
    project.assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    "name", ["sparseadam", *map(slow, ("adagrad", "adadelta", "adafactor", "adamw8bit"))]
)
def test_an_adapter_trains_and_resumes(project, name):
    project.train(*KEYS, "training.train_steps=1", run="base")
    keys = (
        *with_optimizer(name),
        "training={train_from: base, reset_optim: all, lora_layers: all-linear, lora_embedding: true}",
        "training={lora_rank: 32, lora_plus_ratio: 2}",
    )
    project.train(*keys, run="unbroken")
    project.train(*keys, "training.train_steps=2")
    project.train(*keys)
    project.assert_same_run("run", "unbroken")
    assert all(each.any() for each in project.tensors(part="model").values())


@pytest.mark.parametrize(
    "name", ["sparseadam", *map(slow, ("adagrad", "adadelta", "adafactor", "adamw8bit"))]
)
def test_frozen_weights_have_no_state_and_stay(project, name):
    keys = (
        *with_optimizer(name),
        "training={freeze_encoder: true, train_steps: 2, save_checkpoint_steps: 1}",
    )
    project.train(*keys)
    before, after = project.tensors(1), project.tensors(2)
    assert not any(key.startswith("optimizer.encoder.layers") for key in after)
    for key in (key for key in after if key.startswith("weights.") and after[key].ndim > 1):
        assert after[key].equal(before[key]) == key.startswith("weights.encoder.layers")


SHARDED = ("zero_stage: 1", "zero_stage: 3", "tensor_parallel_size: 2")
UNSHARDED = ("zero_stage: 0", "pipeline_parallel_size: 2", "sequence_parallel_size: 2")
QUICK = {("sparseadam", "zero_stage: 3"), ("adafactor", "pipeline_parallel_size: 2")}
LAYOUTS = [
    *((name, layout) for name in ELEMENTWISE for layout in SHARDED[1:]),
    *((name, layout) for name in ("sparseadam", "adafactor", "adamw8bit") for layout in UNSHARDED),
]


@pytest.mark.parametrize(("name", "layout"), [each if each in QUICK else slow(*each) for each in LAYOUTS])
def test_two_ranks_go_on_along_one_process_s_curve(project, name, layout):
    keys = (*with_optimizer(name), "training={dropout: 0, attention_dropout: 0, train_steps: 6}")
    project.train(*keys, run="alone")
    project.train(*keys, "training.train_steps=2")
    train_on(2, project, *keys, f"training={{{layout}, train_steps: 4}}")
    project.train(*keys)
    if "8bit" not in name:
        project.assert_same_curve("run", "alone")
        return
    # A moment within rounding of the edge between two codes may fall to either.
    ours, theirs = (project.tensors(run=run, part="model") for run in ("run", "alone"))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", [*SHARDED, "parallel_mode: tensor_parallel, zero_stage: 2"])
@pytest.mark.parametrize("name", WHOLE)
def test_a_layout_that_would_change_the_update_is_refused_with_one_that_works(project, name, layout):
    keys = [f"training={{optim: {name}, world_size: 2, {layout}}}"]
    with pytest.raises(UserError, match=f"shards each .* but `{name}`") as refusal:
        trainkit.check(project.recipe_file, keys)
    advice = " with ".join(re.findall(r"zero_stage=0|(?<=would work: )[^;\n]+", str(refusal.value)))
    assert project.recipe(*keys, *(f"training.{each}" for each in advice.split(" with ")))


def test_ranks_that_a_launcher_brings_are_refused_too(project):
    with pytest.raises(UserError, match="zero_stage=0 would work"):
        project.recipe("training={optim: adafactor, zero_stage: 1}").fit.check(2)
