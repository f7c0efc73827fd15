"""`check`'s plan as data, against what real ranks do."""

import json
import os
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import trainkit
from tests.ranks import on_ranks
from tests.support import LANGUAGE_MODEL
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.pipeline import _MeteredStage
from trainkit.parallel.sequence.attention import Ring

slow = pytest.mark.slow
ONE_STEP = ["training={train_steps: 1, log_attention_entropy: false}", "data.valid=", "model.heads=4"]


def assert_is(value, kind):
    origin, parts = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        assert kind.__required_keys__ <= value.keys() <= kind.__annotations__.keys()
        for key, each in value.items():
            assert_is(each, get_type_hints(kind)[key])
    elif origin in (list, dict):
        assert isinstance(value, origin)
        for each in value.values() if origin is dict else value:
            assert_is(each, parts[-1])
    elif origin is Literal:
        assert value in parts
    else:
        assert kind is Any or type(value) in (parts if origin is UnionType else [kind]), (value, kind)


def planned(project, keys, ranks):
    plan = trainkit.check(project.recipe_file, [*keys, f"training.world_size={ranks}"])
    assert_is(plan, trainkit.Plan)
    return plan


def test_plans_and_previews_are_json_with_the_keys_of_their_types(project):
    splits = "training={pipeline_parallel_size: 2, sequence_parallel_size: 2, zero_stage: 3}"
    alone = planned(project, [], 1)
    assert alone["pipeline_actions"] == alone["ring_schedule"] == []
    trainkit.build_vocab(project.recipe_file)
    for plan in (alone, planned(project, [splits], 8)):
        assert json.loads(json.dumps(plan)) == plan
    assert_is(trainkit.preview(project.recipe_file), trainkit.Preview)


def test_an_adapters_plan_and_preview_have_those_keys_too(tuning):
    assert all("lora" in name for name in planned(tuning, ["training.zero_stage=3"], 2)["shards"])
    assert_is(trainkit.preview(tuning.recipe_file), trainkit.Preview)


def passes_run(recipe, overrides):
    seen = []

    def noting(direction, method):
        def noted(stage, number, *arguments, **options):
            seen.append({"direction": direction, "stage": stage.stage_index, "micro_batch": number})
            return method(stage, number, *arguments, **options)

        return noted

    _MeteredStage.forward_one_chunk = noting("forward", _MeteredStage.forward_one_chunk)
    _MeteredStage.backward_one_chunk = noting("backward", _MeteredStage.backward_one_chunk)
    trainkit.train(recipe, overrides)
    return seen


@pytest.mark.parametrize(
    ("schedule", "ranks", "micro_batches"),
    [
        ("interleaved", 2, 5),
        pytest.param("interleaved", 3, 9, marks=slow),
        pytest.param("interleaved", 3, 2, marks=slow),
        pytest.param("1f1b", 3, 5, marks=slow),
        pytest.param("1f1b", 3, 1, marks=slow),
        pytest.param("gpipe", 2, 3, marks=slow),
    ],
)
def test_pipeline_actions_are_the_passes_that_ranks_run(project, schedule, ranks, micro_batches):
    layout = f"pipeline_parallel_size: {ranks}, pipeline_schedule: {schedule}"
    keys = [*ONE_STEP, "model.layers=3", f"training={{{layout}, micro_batches_per_step: {micro_batches}}}"]
    actions = planned(project, keys, ranks)["pipeline_actions"]
    assert actions == on_ranks(ranks, passes_run, project.recipe_file, keys)


def first_tour(recipe, overrides):
    """The keys with which this rank starts its first tour of a ring, and what it sends to whom on it."""
    tours, tour, send_recv = [], Ring._rotate, ActivationComm.send_recv

    def noted_tour(ring, pairs):
        if len(ring.members) > 1:
            tours.append((pairs.tolist(), sent := []))
            ActivationComm.send_recv = lambda line, out, *more, **keys: (
                sent.append(out) or send_recv(line, out, *more, **keys)
            )
        yield from tour(ring, pairs)
        ActivationComm.send_recv = send_recv

    Ring._rotate = noted_tour
    trainkit.train(recipe, overrides)
    own, sent = tours[0] if tours else (None, [])
    return own, [(receiver, rows.tolist()) for each in sent for receiver, rows in each.items()]


@pytest.mark.parametrize(
    ("pattern", "ranks", "run", "more"),
    [
        ("ring", 3, 1, []),
        pytest.param("hierarchical, group_size: 2", 6, 2, [], marks=slow),
        pytest.param("all_to_all", 2, 2, [], marks=slow),
        pytest.param("tree_reduce", 2, 1, [], marks=slow),
        pytest.param("point_to_point", 2, 1, ["model.sliding_window=4"], marks=slow),
        pytest.param("point_to_point", 2, 1, ["model.sliding_window=4", *LANGUAGE_MODEL[:2]], marks=slow),
    ],
)
def test_the_ring_schedule_is_what_ranks_send(project, pattern, ranks, run, more):
    split = f"sequence_parallel_size: {ranks}, sequence_parallel: {{communication_pattern: {pattern}}}"
    keys = [*ONE_STEP, *more, f"training={{{split}}}"]
    schedule = planned(project, keys, ranks)["ring_schedule"]
    owns, sends = zip(*on_ranks(ranks, first_tour, project.recipe_file, keys), strict=True)

    def chunks_in(rows):
        return [rank for rank in range(ranks) if rank // run == owns.index(rows) // run]

    assert schedule == [
        [{"sender": at, "receiver": to, "chunks": chunks_in(rows)} for at, (to, rows) in enumerate(hop)]
        for hop in zip(*sends, strict=True)
    ]


def weights_held(recipe, overrides):
    with trainkit.Trainer(recipe, overrides) as trainer:
        layout = trainer._loop.saver.state.layout
        return int(os.environ["RANK"]), {name: each.detach().clone() for name, each in layout.local.items()}


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("zero_stage: 3", 3),
        pytest.param("zero_stage: 1, tensor_parallel_size: 2", 4, marks=slow),
        pytest.param("zero_stage: 2, pipeline_parallel_size: 2", 4, marks=slow),
        pytest.param("zero_stage: 3, sequence_parallel_size: 2, shard_size: 4", 8, marks=slow),
    ],
)
def test_shards_are_the_rows_that_ranks_hold(project, layout, ranks):
    model = [*ONE_STEP, "model.share_decoder_embeddings=true"]
    keys = [*model, f"training={{{layout}}}"]
    held = dict(on_ranks(ranks, weights_held, project.recipe_file, keys))
    [(_, whole)] = on_ranks(1, weights_held, project.recipe_file, [*model, "training.model_path=alone"])
    plan = planned(project, keys, ranks)
    assert {name: each["shape"] for name, each in plan["shards"].items()} == {
        name: list(each.shape) for name, each in whole.items()
    }
    for rank in plan["ranks"]:
        place, own = rank["place"], held[rank["rank"]]
        assert set(own) == {
            name for name, at in plan["shards"].items() if place["pipeline"] in at["pipeline"]
        }
        for name, values in own.items():
            parts, cut = plan["shards"][name], whole[name]
            for axis, length in enumerate(parts["shape"]):
                if (sizes := [each[axis] for each in parts["cuts"]])[0] < length:
                    cut = cut.split(sizes, axis)[place["tensor"]]
            rows = parts["shard_rows"][place["tensor"]]
            assert values.equal(cut[rank["shard"] * rows :][:rows]), name
