"""Tensor, pipeline and sequence splits give the model of one process, whole runs through `trainkit.train`.

One step of SGD at a rate of 1 moves each weight by its gradient, so equal weights are equal gradients.
"""

from itertools import product

import pytest
import torch

import trainkit
from tests.marks import quick_or_slow, slow
from tests.ranks import on_ranks
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, Project, sentence_pairs
from trainkit.parallel.sequence import tiles
from trainkit.parallel.tensor import _ShardedDropout
from trainkit.training import views

COMMON = (
    "training={optim: sgd, learning_rate: 1, train_steps: 1, micro_batches_per_step: 5, max_grad_norm: 0}",
    "training={dropout: 0, attention_dropout: 0, label_smoothing: 0.1, batch_size: 53}",
    "model={layers: 4, hidden_size: 24, heads: 12, heads_kv: 4, head_dim: 4, transformer_ff: 50}",
    "model={mlp_activation_fn: gelu, add_qkvbias: true, add_final_linear_bias: true, add_ffnbias: true}",
    "training={param_init_method: normal, param_init: 0.2}",
    "vocab_size_multiple=1",
    "report_every=1",
    "inference={max_length: 4, beam_size: 2}",
)
TIED = ("model={share_embeddings: true, share_decoder_embeddings: true}", "share_vocab=true")
MODELS = {
    "translation": (*COMMON, *TIED, "valid_metrics=[BLEU, CHRF]"),
    "language": (
        *COMMON,
        *LANGUAGE_MODEL,
        "model={layers: 8, position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu}",
        "model={query_norm: true, key_norm: true}",
    ),
    # Windows of 53 tokens hold the ends of documents, and no number of ranks here divides them.
    "documents": (
        *COMMON,
        *RUNNING_TEXT,
        "data.main.path_txt=documents",
        "training.context_length=53",
        "model={layers: 2, heads: 4, position_encoding_type: Learned, n_positions: 53, sliding_window: 9}",
    ),
    "grouped": (
        *COMMON,
        "model={layers: 2, heads: 6, heads_kv: 3, sliding_window: 3}",
        "valid_metrics=[BLEU]",
    ),
}
# Several steps, with all that a run does around its gradients. A large epsilon keeps Adam from blowing
# rounding errors up.
WHOLE_RUN = (
    "training={optim: adam, adam_eps: 0.01, learning_rate: 0.003, train_steps: 4, valid_steps: 2}",
    "training={max_grad_norm: 0.3, average_decay: 0.1, bucket_size: 70}",
)
DROPOUT = ("training={dropout: 0.1, attention_dropout: 0.1}",)
PATTERNS = ("ring_all_reduce", "all_to_all", "hierarchical", "tree_reduce", "point_to_point")
STRATEGIES = ("equal_chunks", "attention_based", "complexity_based", "semantic_boundaries", "dynamic")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("splits"))
    for number in range(12):
        project.write_pairs(f"documents/{number}", sentence_pairs(1 + 3 * (number % 4), seed=number))
    return project


def train_in_small_pieces(recipe, overrides, is_large=False):
    """Tiles are as small, against these models, as the real ones are against real models."""
    tiles.CPU_TILE = (7, 5)
    if is_large:
        views.SMALL_MODEL_BYTES = 0
    trainkit.train(recipe, overrides)


def train_split(project, keys, size, layout, run=None, is_large=False):
    """Returns the run's name. Its ranks must have held and sent what `check` foretells."""
    run = run or f"run{abs(hash((*keys, size, layout)))}"
    keys = [
        *keys,
        f"training={{world_size: {size}, {layout}}}",
        f"training.model_path={project.folder / run}",
    ]
    is_new = not (project.folder / run).exists()
    on_ranks(size, train_in_small_pieces, project.recipe_file, keys, is_large)
    plan = trainkit.check(project.recipe_file, keys)
    for row, foretold in zip(project.rows("ranks", run)[-size:], plan["ranks"], strict=True):
        assert row["place"] == foretold["place"]
        weights = foretold["memory_bytes"]["weights"]  # With ZeRO, those of the largest shard.
        assert weights * (0.85 if "zero_stage" in layout else 1) <= row["parameter_bytes"] <= weights
        sent = sum(foretold["bytes_sent_per_step"].values())
        assert not is_new or row["bytes_sent_per_step"] == pytest.approx(sent, rel=0.02)
    return run


def train_alone(project, keys):
    run = f"alone{abs(hash(keys))}"
    project.train(*keys, run=run)
    return run


def assert_equals_one_process(project, keys, size, layout, **options):
    run = train_split(project, keys, size, layout, **options)
    project.assert_same_curve(run, train_alone(project, keys))
    return project.rows("ranks", run)


@pytest.mark.parametrize(
    ("model", "size"),
    quick_or_slow(product(("translation", "language"), (2, 4)), ("translation", 2), ("language", 4)),
)
def test_a_tensor_split_gives_every_gradient(shared, model, size):
    layout = "parallel_mode: tensor_parallel" if model == "language" else f"tensor_parallel_size: {size}"
    assert_equals_one_process(shared, MODELS[model], size, layout)


@pytest.mark.parametrize(
    ("model", "size", "schedule"),
    quick_or_slow(
        product(("translation", "language"), (2, 4), ("1f1b", "gpipe", "interleaved")),
        ("translation", 4, "interleaved"),
        ("language", 4, "1f1b"),
    ),
)
def test_a_pipeline_gives_every_gradient(shared, model, size, schedule):
    assert_equals_one_process(
        shared, MODELS[model], size, f"pipeline_parallel_size: {size}, pipeline_schedule: {schedule}"
    )


@pytest.mark.slow
def test_a_pipeline_short_of_micro_batches_is_padded_and_keeps_dropout_s_masks(shared, caplog):
    keys = (*MODELS["translation"], *WHOLE_RUN, *DROPOUT, "training.micro_batches_per_step=2")
    assert_equals_one_process(shared, keys, 3, "pipeline_parallel_size: 3", is_large=True)
    assert "needs 3 micro-batches" in caplog.text


def sequence_layout(size, pattern, strategy="equal_chunks", more=""):
    halo = "overlap_size: 10, " if pattern == "point_to_point" else ""
    section = f"communication_pattern: {pattern}, splitting_strategy: {strategy}, {halo}{more}"
    return f"sequence_parallel_size: {size}, sequence_parallel: {{{section}}}"


@pytest.mark.parametrize(
    ("pattern", "strategy"),
    quick_or_slow(product(PATTERNS, STRATEGIES), *zip(PATTERNS[:3], STRATEGIES, strict=False)),
)
def test_each_pattern_and_strategy_gives_every_gradient(shared, pattern, strategy):
    assert_equals_one_process(shared, MODELS["documents"], 4, sequence_layout(4, pattern, strategy))


@pytest.mark.parametrize(
    ("pattern", "strategy"),
    quick_or_slow(zip(PATTERNS, STRATEGIES[::-1], strict=True), (PATTERNS[0], STRATEGIES[-1])),
)
def test_each_pattern_translates_with_grouped_queries_on_three_ranks(shared, pattern, strategy):
    assert_equals_one_process(shared, MODELS["grouped"], 3, sequence_layout(3, pattern, strategy))


@pytest.mark.parametrize("pattern", quick_or_slow(zip(PATTERNS), ("hierarchical",)))
def test_ranks_without_a_token_neither_hang_nor_count(project, pattern):
    project.write_pairs("train", [("a", "b"), ("a b", "c " * 4)])
    project.write_pairs("valid", [("a", "b c")])
    keys = (
        *MODELS["grouped"],
        "model={heads: 4, heads_kv: 2}",
        "training={batch_type: sents, batch_size: 1}",
    )
    assert_equals_one_process(
        project,
        (*keys, "training={normalization: sents, learning_rate: 0.05}"),
        4,
        sequence_layout(4, pattern),
    )


@pytest.mark.parametrize("pattern", quick_or_slow(zip(PATTERNS), ("tree_reduce",)))
def test_recomputed_blocks_drop_what_they_dropped_before(shared, pattern):
    keys = (*MODELS["documents"], *DROPOUT)
    kept, checkpointed_parts = (
        train_split(shared, keys, 4, sequence_layout(4, pattern, more=f"memory_optimization: {level}"))
        for level in ("none", "high")
    )
    shared.assert_same_curve(kept, checkpointed_parts)
    assert shared.rows("train", kept) != shared.rows("train", train_alone(shared, MODELS["documents"]))


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, sequence_layout(2, "ring", more="sync_gradients: false, memory_optimization: low")),
        slow(
            2,
            sequence_layout(
                2, "ring", more="attention_communication_opt: false, memory_optimization: extreme"
            ),
        ),
        slow(2, sequence_layout(2, "ring", more="sync_gradients: false") + ", zero_stage: 1"),
        slow(2, sequence_layout(2, "ring", more="use_checkpointing: false") + ", zero_stage: 1"),
        slow(4, sequence_layout(4, "hierarchical", more="group_size: 4") + ", zero_stage: 2, shard_size: 2"),
    ],
)
def test_the_other_keys_change_no_gradient(shared, size, layout):
    assert_equals_one_process(shared, MODELS["documents"], size, layout)


TENSOR, PIPELINE, SEQUENCE = (f"{axis}_parallel_size: 2" for axis in ("tensor", "pipeline", "sequence"))
INTERLEAVED = f"{PIPELINE}, pipeline_schedule: interleaved"
WHOLE_BLOCKS = "sequence_parallel: {memory_optimization: high, communication_pattern: all_to_all}"


@pytest.mark.slow
@pytest.mark.parametrize("steps", [(), WHOLE_RUN], ids=["gradients", "whole run"])
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (8, f"{TENSOR}, {PIPELINE}"),
        (8, f"{TENSOR}, {SEQUENCE}, zero_stage: 3"),
        (16, f"{TENSOR}, {PIPELINE}, {SEQUENCE}, zero_stage: 3"),
    ],
)
def test_all_splits_combine(shared, size, layout, steps):
    assert_equals_one_process(shared, (*MODELS["translation"], *steps), size, layout)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        slow("translation", f"{INTERLEAVED}, zero_stage: 3"),
        ("language", f"{TENSOR}, {SEQUENCE}, {WHOLE_BLOCKS}, zero_stage: 3"),
        slow("translation", f"{PIPELINE}, zero_stage: 3"),
        slow("translation", f"{PIPELINE}, zero_stage: 2, pipeline_schedule: gpipe"),
        slow("translation", f"{INTERLEAVED}, zero_stage: 1"),
        slow("translation", f"{INTERLEAVED}, {SEQUENCE}"),
        slow("language", f"{TENSOR}, {PIPELINE}"),
    ],
)
def test_splits_combine_in_pairs(shared, model, layout):
    keys = (*MODELS[model], *WHOLE_RUN, "training={train_steps: 2, valid_steps: 0}", "inference.max_length=2")
    rows = assert_equals_one_process(shared, keys, 4, layout, is_large=True)
    assert all(row["seconds_waiting"] > 0 < row["seconds_computing"] for row in rows)


@pytest.mark.parametrize("precision", ["compute_dtype: bf16", "compute_dtype: fp16, use_amp: false"])
@pytest.mark.slow
def test_sixteen_bits_stay_close(shared, precision):
    keys = (*MODELS["grouped"], "model.heads_kv=2", f"training={{{precision}, learning_rate: 0.1}}")
    run, alone = train_split(shared, keys, 8, f"{TENSOR}, {PIPELINE}, {SEQUENCE}"), train_alone(shared, keys)
    ours, theirs = (shared.tensors(run=each, part="model") for each in (run, alone))
    torch.testing.assert_close(ours, theirs, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    "layouts",
    [
        [(2, TENSOR), (2, INTERLEAVED), (1, ""), (2, SEQUENCE)],
        slow(
            [
                (8, f"{TENSOR}, {SEQUENCE}, zero_stage: 3"),
                (1, ""),
                (8, f"{TENSOR}, {PIPELINE}, zero_stage: 1"),
                (4, "tensor_parallel_size: 4"),
            ]
        ),
    ],
)
def test_a_run_goes_on_along_its_curve_from_layout_to_layout(shared, layouts):
    keys, run = (*MODELS["translation"], *WHOLE_RUN, "training.valid_steps=1"), f"moved{layouts[0][0]}"
    for step, (size, layout) in enumerate(layouts, start=1):
        if size == 1:
            shared.train(*keys, f"training.train_steps={step}", run=run)
        else:
            train_split(shared, (*keys, f"training.train_steps={step}"), size, layout, run)
    alone = train_alone(shared, keys)
    shared.assert_same_curve(run, alone)
    ours, theirs = (list(trainkit.predict(shared.folder / each, ["red dog", "cat"])) for each in (run, alone))
    assert len(ours) == 2 and ours == theirs


@pytest.mark.slow
def test_a_resume_in_the_same_layout_is_bit_for_bit_with_dropout(shared):
    keys = (*MODELS["translation"], *WHOLE_RUN, *DROPOUT, "model.query_norm=true")
    keys += ("training.micro_batches_per_step=2", "model.layers=1")
    layout = f"{TENSOR}, {PIPELINE}, sequence_parallel_size: 3"
    for steps in (2, 4):
        train_split(shared, (*keys, f"training.train_steps={steps}"), 12, layout, "resumed")
    shared.assert_same_run("resumed", train_split(shared, keys, 12, layout))


def test_a_tensor_split_shares_the_masks_of_what_its_ranks_share():
    ones, (first, second) = (
        torch.ones(200),
        (_ShardedDropout(0.5, 0.5, (1,), rank=rank).at(3) for rank in range(2)),
    )
    assert all(first(ones, site).equal(second(ones, site)) for site in ("embeddings", "output"))
    assert not first(ones, "hidden").equal(second(ones, "hidden"))
    assert not first.on_attention(ones).equal(second.on_attention(ones))
