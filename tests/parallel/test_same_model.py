"""Any layout gives the model of one process. These use SGD, because Adam hides a wrongly scaled gradient."""

import math

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.ranks import on_ranks, train_on
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, SAMPLED_SUBWORDS, Project, sentence_pairs
from trainkit.data.codec.base import TransformPipeline
from trainkit.parallel.step_runner import StepRunner

# Five micro-batches divide among no number of ranks here, and their sizes differ.
SGD = (
    "training={optim: sgd, learning_rate: 0.1, train_steps: 20, micro_batches_per_step: 5, bucket_size: 70}",
    "training={max_grad_norm: 1, label_smoothing: 0.1, average_decay: 0.1}",
    "model={share_embeddings: true, share_decoder_embeddings: true, layers: 2, transformer_ff: 50}",
    # A ReLU unit within rounding of zero may switch, and move its row of weights by more than rounding.
    "model.mlp_activation_fn=gelu",
    "share_vocab=true",
    "report_every=1",
    "valid_metrics=[CHRF]",
    "inference={max_length: 6, beam_size: 2}",
)
SHORT = (*SGD, "training.train_steps=4")
QUICK_CASES = {(2, 0), (2, 2), (2, 3)}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("layouts"))
    project.train(*SGD, run="alone")
    return project


@pytest.mark.parametrize(
    ("size", "stage"),
    [
        pytest.param(size, stage, marks=() if (size, stage) in QUICK_CASES else pytest.mark.slow)
        for size in (1, 2, 3, 4)
        for stage in range(4)
    ],
)
def test_twenty_steps_equal_one_process(shared, size, stage):
    train_on(size, shared, *SGD, f"training.zero_stage={stage}", run=f"{size}-{stage}")
    shared.assert_same_curve(f"{size}-{stage}", "alone")
    assert any(row["grad_norm"] > 1 for row in shared.rows("train", "alone")), "clipping never fired"


@pytest.mark.parametrize(
    ("size", "layout", "overrides"),
    [
        slow(4, "zero_stage: 3, shard_size: 2, gradient_bucket_size_mb: 0.01", ()),
        slow(4, "zero_stage: 1, shard_size: 2, num_workers: 1", SAMPLED_SUBWORDS),
        slow(
            3,
            "overlap_comm_compute: false, gradient_bucket_size_mb: 0.01",
            (*LANGUAGE_MODEL, "valid_metrics=[]"),
        ),
        (2, "zero_stage: 3", (*RUNNING_TEXT, "valid_metrics=[]", "training.normalization=sents")),
        (
            3,
            "zero_stage: 2",
            (
                "training={train_steps: null, epochs: 1, batch_size: 150}",
                "training={decay_method: linear, warmup_steps: 1}",
            ),
        ),
    ],
    ids=["replicated shards", "workers and sampling", "no overlap", "running text", "a short last step"],
)
def test_other_layouts_and_data_equal_one_process(project, size, layout, overrides):
    project.train(*SHORT, *overrides, run="alone")
    train_on(size, project, *SHORT, *overrides, f"training={{{layout}}}")
    project.assert_same_curve("run", "alone")


@pytest.mark.parametrize("stage", [slow(0), 3])
def test_ranks_without_a_batch_or_a_validation_line_neither_hang_nor_count(project, stage):
    project.write_pairs("train", [("a", "b"), ("a", "c " * 98)])
    project.write_pairs("valid", [("a", "b c")])
    keys = (*SHORT, "training={batch_type: sents, batch_size: 1, micro_batches_per_step: 2}")
    project.train(*keys, run="alone")
    train_on(3, project, *keys, f"training.zero_stage={stage}")
    project.assert_same_curve("run", "alone")
    assert project.rows("valid")[0]["tokens"] == 3


@pytest.mark.slow
def test_a_run_saved_on_two_ranks_goes_on_along_its_curve_in_any_layout(project):
    # A large epsilon keeps Adam from blowing rounding errors up, and still uses both moments.
    keys = (
        *SGD,
        "training={optim: adam, adam_eps: 0.01, learning_rate: 0.003, micro_batches_per_step: null}",
        "data.valid=",
        "valid_metrics=[]",
    )
    project.train(*keys, "training={accum_count: 4, train_steps: 8}", run="alone")
    for steps, size, stage in ((2, 2, 2), (4, 1, 0), (6, 3, 3), (7, 4, 0), (8, 4, 1)):
        train_on(
            size, project, *keys, f"training={{accum_count: 2, train_steps: {steps}, zero_stage: {stage}}}"
        )
    project.assert_same_curve("run", "alone")


def test_one_seed_is_drawn_for_all_ranks(project):
    train_on(2, project, *SHORT, "seed=", "training.zero_stage=1")
    project.train(*SHORT, f"seed={trainkit.load_recipe(project.run / 'recipe.yaml').seed}", run="alone")
    project.assert_same_curve("run", "alone")


@pytest.mark.parametrize(
    ("precision", "layout", "tolerance"),
    [
        ("compute_dtype: bf16", "zero_stage: 1", 5e-3),
        slow("compute_dtype: fp16, use_amp: false", "zero_stage: 3", 5e-3),
        slow("compute_dtype: bf16, use_amp: false", "zero_stage: 0", 2e-2),
        ("compute_dtype: fp32", "gradient_compression: bf16", 1e-3),
        slow("compute_dtype: fp32", "gradient_compression: fp16, zero_stage: 2", 1e-3),
        slow("compute_dtype: fp32", "gradient_compression: powersgd", 2e-2),
    ],
)
def test_lossy_options_stay_close_and_send_less(project, precision, layout, tolerance):
    keys = (*SHORT, f"training={{{precision}}}")
    project.train(*keys, run="alone")
    train_on(2, project, *keys, f"training={{{layout}}}")
    torch.testing.assert_close(
        project.tensors(part="model"), project.tensors(run="alone", part="model"), atol=tolerance, rtol=0
    )
    assert project.rows("train")[-1]["grad_norm"] == pytest.approx(
        project.rows("train", "alone")[-1]["grad_norm"], rel=0.25
    )
    assert (project.rows("ranks")[0]["compression_ratio"] > 1.5) == ("compression" in layout)


def train_with_one_bad_gradient(recipe, overrides):
    loss = StepRunner._forward

    def poisoned(passes, feed, dropout, *rest):
        value = loss(passes, feed, dropout, *rest)
        return value * math.inf if dropout.path[1:] == (2, 1) else value

    StepRunner._forward = poisoned
    trainkit.train(recipe, overrides)


@pytest.mark.parametrize("stage", [slow(0), 2])
def test_a_non_finite_gradient_on_one_rank_skips_that_update_on_all(project, stage):
    on_ranks(
        2,
        train_with_one_bad_gradient,
        project.recipe_file,
        [*SHORT, f"training={{zero_stage: {stage}, save_checkpoint_steps: 1}}"],
    )
    assert [row["skipped_updates"] for row in project.rows("train")] == [0, 1, 0, 0]
    torch.testing.assert_close(project.tensors(1), project.tensors(2), atol=0, rtol=0)


def characters_tokenized(recipe, overrides):
    counts, apply = [], TransformPipeline.apply
    TransformPipeline.apply = lambda self, texts, *rest: (
        counts.append(sum(map(len, texts.values()))) or apply(self, texts, *rest)
    )
    trainkit.train(recipe, overrides)
    return sum(counts)


@pytest.mark.parametrize("size", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_the_ranks_together_tokenize_no_more_than_one_process(project, size):
    project.write_pairs("train", sentence_pairs(6000, seed=1))
    keys = ["training={train_steps: 2, micro_batches_per_step: 8}"]
    trainkit.build_vocab(project.recipe_file, ["src_vocab=v.src", "tgt_vocab=v.tgt"])
    alone, together = (
        on_ranks(
            each,
            characters_tokenized,
            project.recipe_file,
            [*keys, "src_vocab=v.src", "tgt_vocab=v.tgt", f"training.model_path=run{each}"],
        )
        for each in (1, size)
    )
    assert sum(together) == alone[0]
    assert max(together) < 1.5 * alone[0] / size
