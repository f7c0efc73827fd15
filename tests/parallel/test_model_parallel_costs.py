"""The splits really split: what ranks hold, compute and send, and what `check` says of it."""

import gc
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.pipelining import PipelineStage
from torch.profiler import ProfilerActivity, profile

import trainkit
from tests.ranks import on_ranks, train_on
from tests.support import RUNNING_TEXT, sentence_pairs
from trainkit.cli.rendering import plan_lines
from trainkit.parallel.sequence.tiles import Tiles
from trainkit.parallel.step_runner import StepRunner

ONE_STEP = ("training={train_steps: 1, dropout: 0, attention_dropout: 0}", "data.valid=")


def long_windows(project, length):
    project.write_pairs("train", sentence_pairs(length, seed=1))
    return [
        *RUNNING_TEXT,
        *ONE_STEP,
        "model={layers: 2, hidden_size: 64, heads: 4, transformer_ff: 256}",
        f"training={{context_length: {length}, batch_size: {length}, micro_batches_per_step: 1}}",
    ]


def sequence_split(size, options):
    return f"training={{sequence_parallel_size: {size}, sequence_parallel: {{{options}}}}}"


def most_bytes_in_the_passes(recipe, overrides):
    """The peak of what torch allocated during the forward and backward passes."""
    peaks, run = [], StepRunner.run

    def profiled(*arguments):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
            totals = run(*arguments)
        events = [each for each in record.profiler.kineto_results.events() if each.name() == "[memory]"]
        changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        peaks.append(int(torch.tensor(changes).cumsum(0).max()))
        return totals

    StepRunner.run = profiled
    trainkit.train(recipe, overrides)
    return max(peaks)


def peak_on(size, project, keys, *more):
    run = f"training.model_path=run{abs(hash((size, more)))}"
    return max(on_ranks(size, most_bytes_in_the_passes, project.recipe_file, [*keys, *more, run]))


@pytest.mark.slow
def test_four_ranks_each_hold_under_35_percent_of_16384_tokens_activations(project):
    keys = long_windows(project, 16384)
    alone = peak_on(1, project, keys)
    for strategy in ("equal_chunks", "attention_based"):
        options = (
            f"splitting_strategy: {strategy}, memory_optimization: none, max_sequence_length_per_device: 4096"
        )
        assert peak_on(4, project, keys, sequence_split(4, options)) <= 0.35 * alone


@pytest.mark.slow
def test_each_memory_level_saves_memory(project):
    keys = [*long_windows(project, 2048), "model.layers=6", "vocab_size_multiple=2048"]
    none, low, medium, high, forbidden = (
        peak_on(2, project, keys, sequence_split(2, f"memory_optimization: {level}"))
        for level in ("none", "low", "medium", "high", "high, use_checkpointing: false")
    )
    assert 0.9 * none > low and 0.9 * low > medium and 0.9 * medium > high
    assert forbidden == pytest.approx(low, rel=0.05)


def tensors_put_in_host_memory(recipe, overrides):
    moved, save_on_cpu = [], torch.autograd.graph.save_on_cpu

    def counting(**options):
        hooks = save_on_cpu(**options)
        pack = hooks.pack_hook
        hooks.pack_hook = lambda tensor: moved.append(tensor.shape) or pack(tensor)
        return hooks

    torch.autograd.graph.save_on_cpu = counting
    trainkit.train(recipe, overrides)
    return moved


def test_extreme_keeps_each_block_s_input_in_host_memory(project):
    keys = [*long_windows(project, 64), sequence_split(2, "memory_optimization: extreme")]
    assert on_ranks(2, tensors_put_in_host_memory, project.recipe_file, keys)[0].count((32, 64)) >= 2


def pairs_computed(recipe, overrides):
    counts, tiles = [], Tiles._tiles

    def counting(self, query):
        for tile in tiles(self, query):
            counts.append(len(self.queries[tile.rows]) * len(self.keys[tile.columns]))
            yield tile

    Tiles._tiles = counting
    trainkit.train(recipe, overrides)
    return sum(counts)


def test_zig_zag_evens_out_causal_work_and_masked_tiles_are_skipped(project):
    keys = [*long_windows(project, 4096), "model.layers=1"]
    even, zig_zag, unskipped = (
        on_ranks(
            4,
            pairs_computed,
            project.recipe_file,
            [*keys, sequence_split(4, options), f"training.model_path={run}"],
        )
        for run, options in (
            ("even", ""),
            ("run", "splitting_strategy: attention_based"),
            ("unskipped", "attention_communication_opt: false"),
        )
    )
    assert max(even) > 4 * min(even) and max(zig_zag) <= 1.05 * min(zig_zag)
    assert unskipped == [2 * 1024 * 4096] * 4 and sum(zig_zag) < 0.6 * sum(unskipped)
    rows = project.rows("ranks")
    assert [(row["tokens"], row["attention_pairs"]) for row in rows] == [(1024, 4096 * 4097 // 8)] * 4


def test_a_rank_holds_its_share_of_the_weights(project):
    keys = (*ONE_STEP, "model={layers: 3, hidden_size: 64, transformer_ff: 256}", "vocab_size_multiple=2000")
    project.train(*keys)
    whole = 4 * trainkit.check(project.recipe_file, keys)["parameters"]
    for axis, share in (("tensor", 0.55), ("pipeline", 0.6)):
        train_on(2, project, *keys, f"training.{axis}_parallel_size=2", run=axis)
        held = [row["parameter_bytes"] for row in project.rows("ranks", axis)]
        assert max(held) <= share * whole <= share * sum(held)


def stages_left_over(recipe, overrides):
    """With no collector to break cycles, as between two of its runs."""
    gc.disable()
    trainkit.train(recipe, overrides)
    return sum(issubclass(type(each), PipelineStage) for each in gc.get_objects())


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_a_step_s_receive_buffers_go_with_it(project, schedule):
    layout = f"training={{pipeline_parallel_size: 2, pipeline_schedule: {schedule}, train_steps: 4}}"
    assert max(on_ranks(2, stages_left_over, project.recipe_file, [*ONE_STEP, "model.layers=2", layout])) <= 2


def bytes_written_in_the_passes(recipe, overrides):
    """As the kernel counts them, on all of this process's sockets."""
    counts, run = [], StepRunner.run

    def written():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    def counted(*arguments):
        before, totals = written(), run(*arguments)
        torch.distributed.barrier()
        counts.append(written() - before)
        return totals

    StepRunner.run = counted
    trainkit.train(recipe, overrides)
    return sum(counts)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel does not count writes")
@pytest.mark.parametrize(
    "layout",
    [
        "tensor_parallel_size: 2, sequence_parallel_size: 2",
        pytest.param("pipeline_parallel_size: 2, zero_stage: 3", marks=pytest.mark.slow),
    ],
)
def test_check_foretells_the_bytes_that_reach_the_sockets(project, layout):
    keys = [*long_windows(project, 1024), f"training={{world_size: 4, micro_batches_per_step: 4, {layout}}}"]
    written = on_ranks(4, bytes_written_in_the_passes, project.recipe_file, keys)
    plan = trainkit.check(project.recipe_file, keys)
    assert written == pytest.approx(
        [sum(each["bytes_sent_per_step"].values()) for each in plan["ranks"]], rel=0.1
    )


def test_check_agrees_with_the_textbook_formulas(project):
    keys, tokens, hidden, layers = [*long_windows(project, 1024), "training.world_size=4"], 1024, 64, 2
    project.write_pairs("train", [("a " * 1023, "")] * 8)

    def sent(layout):
        return trainkit.check(project.recipe_file, [*keys, layout])["bytes_sent_per_step"]

    assert sent(sequence_split(4, ""))["attention"] == layers * 3 * 2 * tokens // 4 * hidden * 4 * 3
    assert (
        sent(sequence_split(4, "communication_pattern: all_to_all"))["attention"]
        == layers * 2 * tokens // 4 * 4 * hidden * 3
    )
    # The embeddings and the output layer add one all-reduce each.
    all_reduces = (4 * layers + 2) * tokens * hidden * 4 * 2 * 3 / 4
    assert sent("training.tensor_parallel_size=4")["tensor"] == pytest.approx(all_reduces, rel=0.02)


def test_check_plans_every_rank_of_a_large_job(project):
    keys = [
        *RUNNING_TEXT,
        "model={layers: 32, hidden_size: 4096, heads: 32, heads_kv: 8, transformer_ff: 14336}",
        "training={context_length: 8192, batch_size: 8192, world_size: 512, zero_stage: 1, accum_count: 13}",
        "training={tensor_parallel_size: 8, pipeline_parallel_size: 4, sequence_parallel_size: 4}",
    ]
    plan = trainkit.check(project.recipe_file, keys)
    assert plan["batches"]["micro_batches_per_step"] == [13 * 4]
    assert plan["layout"]["pipeline_bubble"] == 3 / 16 and len(plan["ranks"]) == 512
    assert sum(each["memory_bytes"]["weights"] for each in plan["ranks"]) == pytest.approx(
        4 * plan["parameters"], rel=0.01
    )
    first, last = (plan["ranks"][rank]["memory_bytes"]["activations"] for rank in (0, -1))
    assert first > 2 * last, "the first stage awaits the backward passes of four micro-batches"
    shown = "\n".join(plan_lines(plan))
    assert re.search(r"Stage 1 +decoder 8-15\n", shown) and re.search(r"Pipeline bubble +19%", shown)


def spread(size, options):
    return f"world_size: {size}, sequence_parallel_size: {size}, sequence_parallel: {{{options}}}"


PAIRS, ALL_RANKS = "tensor_parallel_size: 2", "parallel_mode: tensor_parallel"
SWAP = "communication_pattern: all_to_all"


@pytest.mark.parametrize(
    ("training", "model", "message"),
    [
        (
            f"world_size: 3, {PAIRS}",
            "",
            "multiple of 2 for tensor 2, but is 3.*would work: .*tensor_parallel_size=1$",
        ),
        (PAIRS, "", "but is 1. training.world_size=2 would work"),
        ("world_size: 4, tensor_parallel_size: 4", "", "cannot divide 2 heads.*tensor_parallel_size=2"),
        (f"world_size: 2, {ALL_RANKS}", "heads_kv: 1", "1 KV head.*parallel_mode=data_parallel with"),
        (f"world_size: 4, {ALL_RANKS}, {PAIRS}", "heads: 4", "takes all ranks"),
        ("world_size: 4, pipeline_parallel_size: 4", "", "more than the 2 layer.*pipeline_parallel_size=2"),
        ("world_size: 2, pipeline_parallel_size: 2, pipeline_schedule: interleaved", "", "each rank two"),
        (f"world_size: 4, {PAIRS}, elastic: {{max_nodes: 4, endpoint: a}}", "", "after losing a node"),
        (f"world_size: 6, {PAIRS}, zero_stage: 1, shard_size: 2", "", r"same weights \(3\)"),
        (spread(2, "") + ", batch_size: 9000", "", "4,500 .* sequence_parallel_size to 5"),
        (spread(3, SWAP), "", "3 ranks cannot divide 2 heads"),
        (spread(2, SWAP), "heads_kv: 1", "all keys of the one KV head"),
        (spread(2, "communication_pattern: point_to_point"), "sliding_window: 129", r"\(128\).*not 129"),
        (spread(3, "communication_pattern: hierarchical, group_size: 2"), "", "group_size: must divide"),
    ],
)
def test_check_refuses_a_layout_that_cannot_work(project, training, model, message):
    with pytest.raises(trainkit.UserError, match=message):
        trainkit.check(project.recipe_file, [f"training={{{training}}}", f"model={{{model}}}"])


def test_a_share_that_only_the_data_makes_too_long_is_refused_by_check_and_by_train(project):
    keys = [f"training={{batch_type: sents, {spread(2, 'max_sequence_length_per_device: 99')}}}"]
    with pytest.raises(trainkit.UserError, match="max_sequence_length_per_device is 99"):
        trainkit.check(project.recipe_file, keys)
    with pytest.raises(trainkit.UserError, match="max_sequence_length_per_device is 99"):
        train_on(2, project, *keys)


def test_idle_keys_of_the_splits_get_a_notice(project, caplog):
    project.recipe("training={pipeline_schedule: gpipe, sequence_parallel: {overlap_size: 3, group_size: 2}}")
    project.recipe("training={world_size: 2, tensor_parallel_size: 2, zero_stage: 1}")
    project.recipe("training={world_size: 2, zero_stage: 2}", sequence_split(2, "sync_gradients: false"))
    keys = (
        "pipeline_schedule",
        "sequence_parallel",
        "overlap_size",
        "group_size",
        "zero_stage",
        "sync_gradients",
    )
    assert [key for key in keys if f"{key}: has no effect" not in caplog.text] == []
