"""Kinds of fault that other trainers have shipped, where no one package's tests cover the whole kind."""

import math
import os
import tracemalloc
from itertools import islice

import pytest
import torch

import trainkit
from tests.padded import make_batch, random_model
from tests.ranks import answers_of, start_ranks, train_on
from tests.support import sentence_pairs, write_lines
from trainkit.errors import RunError, UserError
from trainkit.formats.opening import open_model
from trainkit.models.transformer import NativeModel
from trainkit.records import Cursor

SGD = "training={optim: sgd, learning_rate: 1, train_steps: 1, attention_dropout: 0, dropout: 0}"
TIED = ("share_vocab=true", "model={layers: 2, share_embeddings: true, share_decoder_embeddings: true}")


@pytest.mark.parametrize(
    "layout",
    [
        "world_size: 1",
        *(
            pytest.param(f"world_size: 2, {each}", marks=pytest.mark.slow)
            for each in (
                "zero_stage: 0",
                "zero_stage: 3",
                "tensor_parallel_size: 2",
                "pipeline_parallel_size: 2",
                "sequence_parallel_size: 2",
            )
        ),
    ],
)
def test_a_clipped_update_is_as_long_as_the_threshold_with_tied_tables_counted_once(project, layout):
    keys = (
        "training={train_steps: 2, save_checkpoint_steps: 1, micro_batches_per_step: 2, max_grad_norm: 0.1}"
    )
    keys = (SGD, *TIED, keys, f"training={{{layout}}}", "data.valid=")
    project.train(*keys) if layout == "world_size: 1" else train_on(2, project, *keys)
    before, after = project.tensors(1, part="model"), project.tensors(2, part="model")
    assert "generator.weight" not in after
    assert math.hypot(*((after[name] - before[name]).norm() for name in after)) == pytest.approx(
        0.1, rel=1e-4
    )


@pytest.mark.parametrize("pattern", ["ring_all_reduce", pytest.param("all_to_all", marks=pytest.mark.slow)])
def test_a_sequence_rank_that_holds_only_prompt_changes_no_count_loss_or_gradient(project, pattern):
    for name in ("train", "valid"):
        project.write_pairs(name, [("red dog runs beside", "Hund rennt")])
    keys = (
        SGD,
        "model.architecture=transformer_lm",
        "training={zero_out_prompt_loss: true, micro_batches_per_step: 1}",
    )
    project.train(*keys, run="alone")
    split = f"{{communication_pattern: {pattern}, splitting_strategy: equal_chunks}}"
    train_on(2, project, *keys, f"training={{sequence_parallel_size: 2, sequence_parallel: {split}}}")
    assert project.rows("train")[0]["tokens"] == 3
    project.assert_same_curve("run", "alone")


def train_with_lasting_nans(recipe, overrides):
    forward, calls = NativeModel.forward, []

    def poisoned(*arguments):
        calls.append(None)
        return forward(*arguments) * (math.nan if len(calls) > 3 else 1)

    if os.environ["RANK"] == "1":
        NativeModel.forward = poisoned
    trainkit.train(recipe, overrides)


@pytest.mark.parametrize("stage", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_lasting_nans_on_one_rank_fail_the_run_and_cost_no_good_checkpoint(project, stage):
    keys = f"training={{zero_stage: {stage}, train_steps: 20, save_checkpoint_steps: 1, keep_checkpoint: 1}}"
    answers = answers_of(start_ranks(2, train_with_lasting_nans, project.recipe_file, [keys, "data.valid="]))
    assert all(isinstance(each, RunError | SystemExit) for each in answers)
    assert any("not finite in the 5 steps up to 8" in str(each) for each in answers)
    assert project.steps()[:2] == [2, 3]
    assert all(each.isfinite().all() for each in project.tensors().values())


def test_starting_from_a_step_past_the_last_says_why_there_is_nothing_to_do(project, trained):
    with pytest.raises(UserError, match="train_from is at step 200, and train_steps is 10; lengthen"):
        project.train(f"training={{train_from: {trained.run}, train_steps: 10}}")


SEPARATORS = "\u2028\u2029\x85\x0b\x0c\x1c\x1d\x1e"
ODD_TOKENS = ["a\xa0b", "\u3000", "#", "#x", "null", "117", "1e3", *(f"a{each}b" for each in SEPARATORS)]


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_odd_tokens_and_separators_pass_from_corpus_to_model_and_shift_no_line(project, start, end):
    lines = [f"dog {token}" for token in ODD_TOKENS]
    for name in ("train.src", "train.tgt", "valid.src", "valid.tgt"):
        (project.folder / name).write_bytes((start + end.join(lines)).encode())
    project.train("training={train_steps: null, epochs: 1}", "report_every=100")
    assert project.rows("train")[0]["tokens"] == project.rows("valid")[0]["tokens"] == 3 * len(lines)
    codec = open_model(project.run).description.codec
    assert [
        codec.decode_output(codec.encode_input(each, codec.pipeline()), codec.pipeline()) for each in lines
    ] == lines
    assert len(list(trainkit.predict(project.run, project.folder / "valid.src", max_length=2))) == len(lines)


@pytest.mark.parametrize(
    "model",
    [
        {"position_encoding_type": "Rotary", "heads_kv": 2},
        {"position_encoding_type": "Learned", "n_positions": 128},
        {"sliding_window": 2},
    ],
)
@pytest.mark.parametrize("allow_fused", [False, True])
def test_a_packed_document_depends_on_neither_the_text_nor_the_length_of_the_one_before(model, allow_fused):
    model = random_model(architecture="transformer_lm", **model)
    model.allow_fused_attention = allow_fused
    alone = model(make_batch(None, [[9, 8, 7]]))
    for first in ([4], [5, 6, 7], [11] * 100):
        torch.testing.assert_close(model(make_batch(None, [first, [9, 8, 7]]))[-3:], alone)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ten_times_the_lines_take_no_more_memory_to_index_and_stream(project):
    write_lines(project.folder / "tokens", ["dog", "Hund"])

    def first_steps():
        with project.stream("training.bucket_size=1000", "src_vocab=tokens", "tgt_vocab=tokens") as (
            stream,
            _,
        ):
            assert len(list(islice(stream.steps(Cursor(), 1, lambda _: 1), 20))) == 20

    first_steps()  # It imports what it needs.
    peaks = []
    for copies in (4, 40):
        project.write_pairs("train", sentence_pairs(10_000, seed=1) * copies)
        peaks.append(peak_bytes(first_steps))
    assert peaks[1] < 1.25 * peaks[0]


def test_one_line_of_50_mb_is_refused_before_all_of_it_is_read(project):
    (project.folder / "train.src").write_bytes(b"dog\n" + b"cat " * 12_500_000)

    def refusal():
        with pytest.raises(UserError, match=r"train\.src:2: this line is over"):
            project.train()

    assert peak_bytes(refusal) < 40_000_000
