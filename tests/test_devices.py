"""A run on a GPU is the run on the CPU. The CPU cases keep these tests working where there is no GPU."""

import pytest
import torch

from tests.ranks import train_on
from tests.support import RUNNING_TEXT
from tests.tuning import QLORA
from trainkit.parallel.passes import Passes

pytestmark = pytest.mark.slow

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NEEDS_TWO = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
# Dropout's masks differ between device types, and a large epsilon keeps Adam from blowing rounding up.
STEADY = "training={dropout: 0, attention_dropout: 0, adam_eps: 0.01, micro_batches_per_step: 2}"
LLAMA = "model={position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu, heads_kv: 1}"
MODELS = {
    "translation": (),
    "language": (*RUNNING_TEXT, LLAMA, "training={batch_type: sents, batch_size: 4}"),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def on_device(request):
    return f"training.device={request.param}"


def losses(project, run):
    return [row["nll"] for row in project.rows(run=run) if "nll" in row]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ("optim: adam", 1e-4),
        ("torch_compile: true", 1e-4),
        ("allow_tf32: true", 0.01),
        ("compute_dtype: bf16", 0.03),
        ("compute_dtype: bf16, self_attn_backend: pytorch", 0.03),
        ("compute_dtype: bf16, torch_compile: true", 0.03),
    ],
)
def test_each_fast_path_follows_the_plain_run(project, on_device, model, keys, tolerance):
    project.train(STEADY, *MODELS[model], run="plain")
    project.train(STEADY, *MODELS[model], on_device, f"training={{{keys}}}")
    assert losses(project, "run") == pytest.approx(losses(project, "plain"), abs=tolerance)


def test_muon_follows_the_plain_run(project, on_device):
    project.train(STEADY, "training.optim=muon", run="plain")
    project.train(STEADY, "training.optim=muon", on_device)
    assert losses(project, "run") == pytest.approx(losses(project, "plain"), abs=1e-3)


@pytest.mark.parametrize("keys", [(), (QLORA,)], ids=["lora", "qlora"])
def test_an_adapter_follows_the_plain_run(tuning, on_device, keys):
    tuning.train(STEADY, *keys, run="plain")
    tuning.train(STEADY, *keys, on_device)
    assert losses(tuning, "run") == pytest.approx(losses(tuning, "plain"), abs=1e-3)


@pytest.mark.parametrize("keys", ["dropout: 0.1", "compute_dtype: bf16, attention_dropout: 0"])
def test_a_resumed_run_is_the_same_bit_for_bit(project, on_device, keys):
    keys = on_device, "data.valid=", f"training={{{keys}}}"
    project.train(*keys, run="whole")
    project.train(*keys, "training.train_steps=2")
    project.train(*keys)
    project.assert_same_run("run", "whole")


@NEEDS_GPU
@pytest.mark.parametrize("keys", ["dropout: 0.1", "compute_dtype: bf16, attention_dropout: 0"])
def test_on_a_gpu_the_passes_never_wait_for_it(project, monkeypatch, keys):
    run = Passes._run

    def without_waiting(*given):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run(*given)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Passes, "_run", without_waiting)
    assert project.train("training.device=cuda", f"training={{{keys}}}").step == 6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_TWO)])
@pytest.mark.parametrize("layout", ["zero_stage: 0", "zero_stage: 3", "tensor_parallel_size: 2"])
def test_two_devices_follow_the_plain_run(project, device, layout):
    project.train(STEADY, run="plain")
    train_on(2, project, STEADY, f"training={{device: {device}, {layout}}}")
    assert losses(project, "run") == pytest.approx(losses(project, "plain"), abs=1e-4)
