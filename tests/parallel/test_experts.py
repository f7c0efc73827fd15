"""Expert parallelism gives the model of one process, with dropout and the balancing loss on."""

from unittest.mock import patch

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.ranks import on_ranks
from tests.support import LANGUAGE_MODEL, Project, sentence_pairs
from tests.tight_memory import limit_for, train_within
from trainkit.models.moe import Router
from trainkit.training import views
from trainkit.training.memory.planner import MemoryPlanner

# Five micro-batches divide among no number of ranks here, so some run fillers. SGD shows a wrongly scaled
# gradient, which Adam would hide.
SGD = (
    "model={layers: 2, num_experts: 8, moe_transformer_ff: 12, mlp_activation_fn: gated-silu}",
    "training={optim: sgd, learning_rate: 0.3, train_steps: 3, micro_batches_per_step: 5, bucket_size: 70}",
    "training={max_grad_norm: 1, average_decay: 0.1, weight_decay: 0.01}",
    "report_every=1",
    "valid_metrics=[CHRF]",
    "inference={max_length: 4, beam_size: 2}",
)
QUICK = (*SGD, *LANGUAGE_MODEL, "valid_metrics=[]", "training.train_steps=2")
# A large epsilon keeps Adam from blowing rounding errors up.
ADAM = "training={optim: adamw, adam_eps: 0.01, learning_rate: 0.003}"
MUON = "training={optim: muon, adam_eps: 0.01, learning_rate: 0.003}"
BIASES = "model.add_ffnbias=true"  # Experts then run as modules, and not as one operation.
NO_DROPOUT = "training={dropout: 0, attention_dropout: 0}"
QLORA = "training={quant_layers: all-linear, quant_type: bnb_NF4, double_quantize: true}"
TWO, FOUR = "expert_parallel_size: 2", "expert_parallel_size: 4"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("experts"))


def train_as_if_large(recipe, overrides):
    """Validation then gathers a block at a time, while ranks decode for different numbers of steps."""
    views.SMALL_MODEL_BYTES = 0
    trainkit.train(recipe, overrides)


def train_divided(project, keys, size, layout, run=None, train=train_as_if_large):
    """Returns the run's name, and the overrides that it ran with."""
    run = run or f"run{abs(hash((*keys, size, layout)))}"
    keys = [
        *keys,
        f"training={{world_size: {size}, {layout}}}",
        f"training.model_path={project.folder / run}",
    ]
    on_ranks(size, train, project.recipe_file, keys)
    return run, keys


def train_alone(project, keys):
    run = f"alone{abs(hash(keys))}"
    project.train(*keys, run=run)
    return run


def assert_as_planned(project, run, keys, traffic=0.1):
    """What a rank sends depends on the routing, and the plan takes that to be even."""
    plan = trainkit.check(project.recipe_file, keys)
    rows = project.rows("ranks", run)[-len(plan["ranks"]) :]
    for row, foretold in zip(rows, plan["ranks"], strict=True):
        memory = foretold["memory_bytes"]
        weights = memory["weights"] + memory.get("base", 0)
        assert row["parameter_bytes"] == pytest.approx(weights, rel=0.05)
        assert row["optimizer_bytes"] == pytest.approx(memory["optimizer"], rel=0.05)
        sent = sum(foretold["bytes_sent_per_step"].values())
        assert row["bytes_sent_per_step"] == pytest.approx(sent, rel=traffic)
    return plan


@pytest.mark.parametrize(
    ("keys", "size", "layout"),
    [
        slow((*QUICK, MUON), 4, TWO),
        (QUICK, 4, f"{TWO}, zero_stage: 3, use_ckpting: block"),
        slow(QUICK, 4, "zero_stage: 2"),
        slow(SGD, 2, f"{TWO}, zero_stage: 1, use_ckpting: ffn"),
        slow((*QUICK, BIASES), 4, f"{FOUR}, zero_stage: 3"),
        slow((*QUICK, ADAM), 4, f"{TWO}, zero_stage: 2, shard_size: 2"),
        slow((*QUICK, BIASES), 4, TWO),
        slow((*QUICK, MUON), 4, f"{TWO}, zero_stage: 1"),
        slow((*QUICK, "model.dense_layers=[0]"), 4, f"{TWO}, pipeline_parallel_size: 2, zero_stage: 3"),
        slow((*QUICK, NO_DROPOUT), 4, f"{TWO}, sequence_parallel_size: 2"),
        slow((*QUICK, NO_DROPOUT, BIASES, MUON), 8, f"{TWO}, tensor_parallel_size: 2, zero_stage: 3"),
    ],
)
def test_each_layout_equals_one_process_and_its_plan(shared, keys, size, layout):
    run, given = train_divided(shared, keys, size, layout)
    alone = train_alone(shared, keys)
    shared.assert_same_curve(run, alone)
    assert any(row["grad_norm"] > 1 for row in shared.rows("train", alone)), "clipping never fired"
    assert_as_planned(shared, run, given)


@pytest.mark.slow
def test_each_of_four_ranks_holds_a_quarter_of_the_experts_and_sends_what_is_planned(shared):
    # Every token goes to every expert, so the routing is even.
    keys = (*QUICK, ADAM, "model.num_experts_per_tok=8", "training.micro_batches_per_step=4")
    run, given = train_divided(shared, keys, 4, FOUR)
    plan, weights = assert_as_planned(shared, run, given, 0.005), shared.tensors(run=run, part="model")
    of_experts = sum(each.nbytes for name, each in weights.items() if ".experts." in name)
    others = sum(each.nbytes for each in weights.values()) - of_experts
    held = [row["parameter_bytes"] for row in shared.rows("ranks", run)]
    assert (
        held == [others + of_experts / 4] * 4 == [each["memory_bytes"]["weights"] for each in plan["ranks"]]
    )
    assert plan["shards"].keys() == weights.keys()
    assert plan["shards"]["decoder.layers.1.mlp.experts.5.up_proj.weight"]["expert"] == 2


def drop_loads_of_stops(run):
    """Each start's last step has an `experts` row, which an unbroken run has only at its end."""
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    early = [each for each in lines if '"event": "experts"' in each][:-1]
    (run / "metrics.jsonl").write_text("".join(each for each in lines if each not in early))


@pytest.mark.slow
def test_a_run_goes_on_along_its_curve_in_any_layout_and_bit_for_bit_in_its_own(shared):
    keys = (*QUICK, ADAM, "data.valid=")
    layouts = [(4, f"{TWO}, zero_stage: 3"), (1, ""), (4, FOUR), (2, "zero_stage: 1"), (2, TWO)]
    for step, (size, layout) in enumerate(layouts, start=1):
        train_divided(shared, (*keys, f"training.train_steps={step}"), size, layout, "moved")
    drop_loads_of_stops(shared.folder / "moved")
    shared.assert_same_curve("moved", train_alone(shared, (*keys, "training.train_steps=5")))
    for steps, run in ((1, "resumed"), (2, "resumed"), (2, "straight")):
        train_divided(shared, (*keys, f"training.train_steps={steps}"), *layouts[0], run)
    drop_loads_of_stops(shared.folder / "resumed")
    shared.assert_same_run("resumed", "straight")


def train_on_the_first_experts(recipe, overrides):
    route = Router.forward
    with patch.object(Router, "forward", lambda *given: route(*given) - 100 * (torch.arange(8) >= 3)):
        trainkit.train(recipe, overrides)


@pytest.mark.parametrize(("size", "layout"), [(2, TWO), slow(4, f"{TWO}, zero_stage: 3")])
def test_a_rank_whose_experts_get_no_token_still_decays_them(project, size, layout):
    keys = (*QUICK, "training.micro_batches_per_step=1")
    train_on_the_first_experts(
        project.recipe_file, [*keys, f"training.model_path={project.folder / 'alone'}"]
    )
    train_divided(project, keys, size, layout, "run", train_on_the_first_experts)
    project.assert_same_curve("run", "alone")


def train_with_less_room_on_one_rank(free, recipe, overrides):
    """Returns each step's passes. The ranks' own plans checkpoint different blocks."""
    plan = MemoryPlanner.plan

    def uneven(planner, batches):
        planned = plan(planner, batches)
        return type(planned)(**vars(planned) | {"checkpointed": 2 * torch.distributed.get_rank()})

    with patch.object(MemoryPlanner, "plan", uneven):
        return train_within(free, recipe, overrides)


@pytest.mark.slow
def test_ranks_agree_on_their_passes_and_on_what_they_recompute(project):
    project.write_pairs("train", sentence_pairs(300, seed=3))
    keys = (*QUICK, "training={batch_size: 256, micro_batches_per_step: 3}")
    divided = [*keys, f"training={{world_size: 2, {TWO}}}"]
    free = limit_for(project.recipe_file, divided, 0.5)
    first, second = on_ranks(2, train_with_less_room_on_one_rank, free, project.recipe_file, divided)
    assert first == second and max(first) > 2
    project.assert_same_curve("run", train_alone(project, keys))


@pytest.mark.slow
def test_sixteen_bits_skip_the_same_updates_and_stay_close(shared):
    keys = (*QUICK, "training={compute_dtype: fp16, learning_rate: 0.03, train_steps: 3}")
    run, _ = train_divided(shared, keys, 4, f"{TWO}, zero_stage: 1, gradient_compression: bf16")
    runs = run, train_alone(shared, keys)
    torch.testing.assert_close(*(shared.tensors(run=each, part="model") for each in runs), atol=2e-3, rtol=0)
    ours, theirs = ([row["skipped_updates"] for row in shared.rows("train", each)] for each in runs)
    assert ours == theirs


def adapter_keys(project, more):
    base = project.folder / train_alone(project, QUICK)
    adapter = "lora_layers: all-linear, lora_rank: 2, lora_dropout: 0.2, reset_optim: all"
    return (*QUICK, f"training={{train_from: {base}, {adapter}}}", *more)


@pytest.mark.parametrize(
    ("more", "size", "layout"),
    [
        slow(["training.lora_layers=[experts]"], 2, TWO),
        slow(["training.lora_layers=[experts]"], 2, f"{TWO}, zero_stage: 3"),
        slow((MUON, NO_DROPOUT, "training.lora_dropout=0"), 4, f"{TWO}, tensor_parallel_size: 2"),
        slow(["training.use_ckpting=lora"], 4, f"{TWO}, zero_stage: 3"),
        slow([QLORA], 4, f"{TWO}, zero_stage: 2"),
    ],
)
def test_adapters_equal_one_process_and_a_rank_holds_only_its_frozen_experts(shared, more, size, layout):
    keys = adapter_keys(shared, more)
    run, given = train_divided(shared, keys, size, layout)
    shared.assert_same_curve(run, train_alone(shared, keys))
    if QLORA not in more:  # The plan leaves out codebooks, which outweigh matrices as small as these.
        assert_as_planned(shared, run, given, traffic=0.25)


def test_experts_that_are_adapted_differently_are_refused(shared):
    keys = adapter_keys(shared, [f"training={{lora_layers: [experts.3], world_size: 2, {TWO}}}"])
    with pytest.raises(trainkit.UserError, match=r"experts 0 and 3 of decoder\.layers\.0\.mlp differ"):
        trainkit.check(shared.recipe_file, keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([f"training={{{TWO}}}", "model.num_experts=0"], "needs a mixture of experts"),
        (["training={expert_parallel_size: 3}"], "3 ranks cannot divide 8 experts; expert_parallel_size=2"),
        ([f"training={{{TWO}}}"], "must divide the 1 rank.*world_size=2"),
        ([f"training={{{FOUR}, world_size: 4, tensor_parallel_size: 2}}"], "size=2 would.*world_size=8"),
        ([f"training={{{TWO}, world_size: 2, gradient_compression: powersgd}}"], "`powersgd` cannot"),
        (
            [f"training={{{FOUR}, world_size: 4, elastic: {{max_nodes: 2, endpoint: localhost}}}}"],
            "takes 4 ranks, and a node has 2",
        ),
    ],
)
def test_check_refuses_what_cannot_work(project, keys, message):
    with pytest.raises(trainkit.UserError, match=message):
        trainkit.check(project.recipe_file, [*SGD, *keys])
