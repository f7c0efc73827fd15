"""Whole runs on WebGPU, against the same runs on the CPU. Dropout is on in all of them."""

import os

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.support import LANGUAGE_MODEL
from tests.tuning import QLORA, Tuning
from tests.webgpu.support import gpu

ON_WEBGPU = "training.device=webgpu"
# A large epsilon keeps Adam from blowing up the rounding of a gradient that should be 0.
STEPS = (
    "report_every=1",
    "training={train_steps: 20, optim: adamw, adam_eps: 0.0001, dropout: 0.1, attention_dropout: 0.1}",
)
LLAMA = (
    *LANGUAGE_MODEL,
    "model={layer_norm: rms, position_encoding_type: Rotary, mlp_activation_fn: gated-silu, heads_kv: 1}",
    "training={weight_decay: 0.1, max_grad_norm: 0.5, accum_count: 2}",
)
EXPERTS = (*LLAMA, "model={num_experts: 3, moe_transformer_ff: 16}")
ADAPTER = "training={epochs: 9, lora_dropout: 0.1}"


def assert_as_on_cpu(project, *keys):
    project.train(*STEPS, *keys, run="cpu")
    project.train(*STEPS, *keys, ON_WEBGPU)
    assert len(project.rows("train")) >= 4
    project.assert_same_curve("run", "cpu", 1e-4)


@pytest.mark.parametrize("keys", [(), slow(LLAMA), slow(EXPERTS)], ids=["translation", "llama", "experts"])
def test_a_run_follows_the_cpus(project, keys):
    assert_as_on_cpu(project, *keys)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(QLORA, ADAPTER), (QLORA, ADAPTER, "training.lora_dropout=0")])
def test_qlora_follows_the_cpus(tuning, keys):
    assert_as_on_cpu(tuning, *keys)


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["sgd", "adagrad", "adadelta", "adafactor", "muon"])
def test_other_optimizers_follow_the_cpus(project, optim):
    keys = f"training={{optim: {optim}, train_steps: 4, average_decay: 0.1, adagrad_accumulator_init: 0.1}}"
    assert_as_on_cpu(project, *LLAMA, keys)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(project):
    keys = *STEPS, ON_WEBGPU, "training={train_steps: 40, save_checkpoint_steps: 3}"
    project.train(*keys, run="alone")
    with project.start(*keys) as process:
        assert any("Saved" in line for line in process.stderr)
        process.kill()
    assert project.steps()[-1] < 40
    project.train(*keys)
    project.assert_same_run("run", "alone")


def test_a_run_moves_between_the_cpu_and_webgpu(project):
    project.train(*STEPS, "training.train_steps=6", run="cpu")
    for steps, device in ((2, "cpu"), (4, "webgpu"), (6, "cpu")):
        project.train(*STEPS, f"training={{train_steps: {steps}, device: {device}}}")
    ours, theirs = project.tensors(), project.tensors(run="cpu")
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert not all(ours[name].equal(theirs[name]) for name in ours)


def assert_step_stays_on_the_device(project, *keys):
    with trainkit.Trainer(project.recipe_file, [*STEPS, *keys, ON_WEBGPU, "report_every=100"]) as trainer:
        batches, queue = trainer.batches(), gpu().queue
        trainer.step(next(batches))
        step, queue.counters = next(batches), type(queue.counters)()
        reserved = gpu().pool.reserved
        trainer.step(step)
        counted, queue.counters = queue.counters, type(queue.counters)()
    tokens = sum(len(each.inputs) + (0 if each.source is None else len(each.source)) for each in step)
    parameters = len(project.tensors(part="model"))
    # Each token has an id, a label, a position, and its rows of attention's tables.
    assert 0 < counted.uploaded_bytes <= 100 * tokens
    # The loss, the log loss and the correct count; and in one download each parameter's gradient norm.
    assert counted.downloads == 3 * len(step) + 1
    assert counted.downloaded_bytes == 4 * (3 * len(step) + parameters)
    assert counted.submissions <= 10 * len(step) < counted.dispatches / 10
    assert gpu().pool.reserved < 1.5 * reserved


@pytest.mark.parametrize("keys", [(), slow(LLAMA)], ids=["translation", "llama"])
def test_a_step_sends_only_its_batch_and_reads_only_scalars(project, keys):
    assert_step_stays_on_the_device(project, *keys)


@pytest.mark.slow
def test_so_does_a_step_of_qlora(tuning):
    assert_step_stays_on_the_device(tuning, QLORA, ADAPTER)


@pytest.mark.slow
def test_the_transformers_back_end_drops_out_repeatably(tmp_path):
    os.chdir(tmp_path)
    tuning, keys = (
        Tuning(tmp_path, "llama"),
        (*STEPS, ON_WEBGPU, "training={backend: transformers, train_steps: 2, dropout: 0}"),
    )
    tuning.train(*keys, "training.train_steps=1")
    tuning.train(*keys)
    tuning.train(*keys, run="alone")
    tuning.train(*keys, "training={dropout: 0, attention_dropout: 0}", run="plain")
    tuning.train(*keys, "training.use_ckpting=[block]", run="checkpointed")
    tuning.assert_same_run("checkpointed", "alone")
    assert tuning.rows("train") == tuning.rows("train", "alone") != tuning.rows("train", "plain")


@pytest.mark.parametrize(
    "options", [{"beam_size": 3}, slow({"top_p": 0.9, "seed": 1, "beam_size": 1, "n_best": 2})]
)
def test_predict_and_evaluate_give_the_cpus_results(trained, options):
    lines, files = (
        trained.lines("valid.src")[:5],
        [trained.folder / f"valid.{each}" for each in ("src", "tgt")],
    )

    def results(device):
        texts = list(trainkit.predict(trained.run, lines, device=device, **options))
        return texts, trainkit.evaluate(trained.run, *files, device=device)["nll"]

    (texts, loss), (cpu_texts, cpu_loss) = results("webgpu"), results("cpu")
    assert texts == cpu_texts and loss == pytest.approx(cpu_loss, abs=1e-5)
