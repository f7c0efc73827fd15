"""Muon, whose update is a function of a whole matrix, gives the model of one process on any layout."""

import pytest
import torch
from torch import distributed

import trainkit
from tests.parallel.test_model_parallel import MODELS, WHOLE_RUN, slow, train_alone
from tests.ranks import on_ranks, train_on
from trainkit.comm import Meter
from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.optim.muon import MatrixWork
from trainkit.optim.optimizer import Optimizer
from trainkit.parallel.full_matrices import Axis, ShardedMatrices, by_rows

# Some leave a rank a short run, or none. Names that start with `i` are cut by inputs.
SHAPES = {"a": (5, 7), "i1": (1, 3), "b": (2, 9), "i2": (6, 5), "c": (8, 2), "i3": (3, 2)}
MUON = (*WHOLE_RUN, "training={optim: muon, weight_decay: 0.1}", "data.valid=")
KEYS = (*MODELS["translation"], "model.layers=2", "valid_metrics=[]", *MUON)


def by_name(name):
    return int(name.startswith("i"))


def part_of(whole, name, axes):
    for axis in (each for each in reversed(axes) if each.dimension):
        along = axis.dimension(name)
        runs = whole.chunk(axis.size, along)
        whole = runs[axis.rank] if axis.rank < len(runs) else whole.narrow(along, 0, 0)
    return whole.clone()


def flip_all():
    """For each pair of axes, how many matrices this rank flipped."""
    distributed.init_process_group("gloo")
    groups = [
        distributed.new_subgroups_by_enumeration(each)[0] for each in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    ]
    wholes = {
        name: torch.arange(rows * columns * 1.0).view(rows, columns)
        for name, (rows, columns) in SHAPES.items()
    }
    counts = []

    def flipped(whole):
        counts[-1] += 1
        return whole.flip(0, 1)

    for dimensions in ((None, by_rows), (None, by_name), (by_rows, by_name)):
        meter = Meter()
        axes = [Axis.of(group, meter, each) for group, each in zip(groups, dimensions, strict=True)]
        spread, parts = (
            ShardedMatrices(SHAPES, axes),
            {name: part_of(wholes[name], name, axes) for name in SHAPES},
        )
        counts.append(0)
        for names in spread.rounds(SHAPES):
            spread.apply(flipped, {name: parts[name] for name in names})
        for name, whole in wholes.items():
            assert parts[name].equal(part_of(whole.flip(0, 1), name, axes))
        assert meter.bytes_sent == spread.sent_bytes(SHAPES)
    return counts


def test_each_matrix_is_joined_on_one_rank_and_the_ranks_share_the_work():
    for counts in zip(*on_ranks(4, flip_all), strict=True):
        assert sorted(counts) == [1, 1, 2, 2]


def train_split(project, keys, size, layout, run="run"):
    """Returns the run's name. Its ranks must have sent what `check` foretells."""
    keys = (*keys, f"training={{world_size: {size}, {layout}}}")
    train_on(size, project, *keys, run=run)
    plan = trainkit.check(project.recipe_file, [*keys, f"training.model_path={run}"])["ranks"]
    foretold = [sum(each["bytes_sent_per_step"].values()) for each in plan]
    sent = [row["bytes_sent_per_step"] for row in project.rows("ranks", run)[-size:]]
    # Only the traffic of a split depends on the lengths in each batch.
    assert sent == pytest.approx(foretold, rel=0.05 if "parallel" in layout else 1e-4)
    return run


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        slow(2, "zero_stage: 0"),
        slow(3, "zero_stage: 1"),
        slow(2, "zero_stage: 2"),
        slow(4, "zero_stage: 3, shard_size: 2"),
        slow(2, "tensor_parallel_size: 2"),
        (4, "tensor_parallel_size: 2, zero_stage: 3"),
        slow(4, "tensor_parallel_size: 2, sequence_parallel_size: 2"),
        slow(4, "pipeline_parallel_size: 2, zero_stage: 1"),
        slow(2, "sequence_parallel_size: 2, zero_stage: 2"),
    ],
)
def test_any_layout_gives_one_process_s_updates_for_the_traffic_foretold(project, size, layout):
    project.assert_same_curve(train_split(project, KEYS, size, layout), train_alone(project, KEYS))


@pytest.mark.slow
def test_a_stage_without_moving_matrices_leaves_the_others_to_theirs(project):
    keys = (*KEYS, "training.freeze_encoder=true")
    run = train_split(project, keys, 4, "pipeline_parallel_size: 2, zero_stage: 3")
    project.assert_same_curve(run, train_alone(project, keys))


@pytest.mark.slow
def test_an_adapter_s_thin_matrices_are_joined_too(project):
    project.train(*KEYS, "training.train_steps=1", run="base")
    keys = (
        *KEYS,
        "training={train_from: base, reset_optim: all, lora_layers: all-linear, lora_rank: 2}",
        "training={lora_plus_ratio: 2, lora_dropout: 0}",
    )
    project.assert_same_curve(train_split(project, keys, 3, "zero_stage: 3"), train_alone(project, keys))


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_on_its_layout_and_to_rounding_on_others(project):
    layout = "zero_stage: 3"
    for steps, run in ((4, "unbroken"), (2, "broken"), (4, "broken"), (2, "moved")):
        train_split(project, (*KEYS, f"training.train_steps={steps}"), 2, layout, run)
    project.assert_same_run("broken", "unbroken")
    train_on(2, project, *KEYS, "training={train_steps: 3, tensor_parallel_size: 2}", run="moved")
    project.train(*KEYS, run="moved")
    project.assert_same_curve("moved", "unbroken")


def step_16_bit_shards():
    distributed.init_process_group("gloo")
    axes, config = [Axis.of(distributed.group.WORLD, Meter(), by_rows)], OptimizerConfig(optim="muon")
    shapes = {f"layers.0.{name}": shape for name, shape in SHAPES.items()}
    torch.manual_seed(0)
    wholes = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    parts = {name: part_of(each, name, axes) for name, each in wholes.items()}
    alone, spread = (
        Optimizer(wholes, config),
        Optimizer(parts, config, work=MatrixWork(ShardedMatrices(shapes, axes))),
    )
    for _ in range(3):
        for name, whole in wholes.items():
            whole.grad = torch.randn_like(whole)
            parts[name].grad = part_of(whole.grad, name, axes)
        alone.step(0.1)
        spread.step(0.1)
    for name, whole in wholes.items():
        torch.testing.assert_close(parts[name], part_of(whole, name, axes))
    return axes[0].meter.bytes_sent, ShardedMatrices(shapes, axes).sent_bytes(shapes)


def test_16_bit_weights_are_widened_a_round_at_a_time():
    for sent, by_rounds in on_ranks(3, step_16_bit_shards):
        assert sent == 3 * by_rounds
