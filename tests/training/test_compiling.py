import shutil

import pytest
import torch

from tests.compiling import counted_compilations
from tests.padded import VARIANTS, random_batch, random_model
from tests.ranks import train_on
from tests.tuning import QLORA
from trainkit.kernels import compile as compile_module
from trainkit.kernels.compile import compiling
from trainkit.kernels.dropout import Dropout

COMPILED = "training.torch_compile=true"
LLAMA = (
    "model={position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu, key_norm: true}"
)
# A large epsilon keeps Adam from blowing rounding errors up.
STEADY = "training.adam_eps=0.01"


def with_kernels(test):
    return pytest.mark.slow(pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")(test))


def finished(process):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return errors


@pytest.mark.parametrize("variant", ["defaults", "head norms"])
def test_other_batch_shapes_compile_nothing_more(monkeypatch, variant):
    monkeypatch.setattr(compile_module, "SLOW_AT_MASKS", ())
    model = random_model(torch.float32, **VARIANTS[variant])

    def step(lengths, number):
        with compiling(True):
            model(random_batch(model, lengths), Dropout(0.1, 0.1, (number,))).square().sum().backward()

    with counted_compilations(monkeypatch) as graphs:
        step([(16, 16)], 0)  # As many tokens as the model is wide, which must not be taken for a rule.
        first = len(graphs)
        for number, lengths in enumerate([[(1, 1)], [(2, 2)], [(5, 3), (9, 12)], [(90, 70)] * 40], start=1):
            step(lengths, number)
    assert 0 < first == len(graphs)


@with_kernels
def test_masks_compiled_as_for_an_accelerator_give_the_eager_gradients(monkeypatch):
    monkeypatch.setattr(compile_module, "SLOW_AT_MASKS", ())
    model = random_model(torch.float32)
    batch = random_batch(model, [(5, 3), (9, 12)])

    def gradients(is_compiled):
        with compiling(is_compiled):
            loss = model(batch, Dropout(0.1, 0.1, (0,))).square().sum()
            return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)

    torch.testing.assert_close(gradients(True), gradients(False), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_without_a_compiler_it_says_so_and_trains_all_the_same(project, monkeypatch):
    project.train(run="plain")
    monkeypatch.setenv("CXX", str(project.folder / "missing"))
    errors = finished(project.start(COMPILED))
    assert "without torch_compile" in errors and "C++ compiler" in errors and "Traceback" not in errors
    project.assert_same_run("run", "plain")


@with_kernels
@pytest.mark.parametrize("keys", [(), (LLAMA, "training.use_ckpting=[ffn, mha]")], ids=["defaults", "llama"])
def test_a_compiled_run_is_the_eager_run_even_with_dropout(project, keys):
    project.train(*keys, STEADY, run="eager")
    assert "without torch_compile" not in finished(project.start(*keys, STEADY, COMPILED))
    project.assert_same_curve("run", "eager")


@with_kernels
def test_a_compiled_run_resumes_bit_for_bit_with_kernels_made_anew(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    keys = (LLAMA, COMPILED, "data.valid=", "training.batch_size=900")
    for cache, run, steps in (("one", "whole", 4), ("one", "run", 2), ("other", "run", 4)):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(project.folder / cache))
        finished(project.start(*keys, f"training.train_steps={steps}", run=run))
    project.assert_same_run("run", "whole")


@with_kernels
@pytest.mark.parametrize(
    "layout",
    ["zero_stage: 3", "tensor_parallel_size: 2", "pipeline_parallel_size: 2", "sequence_parallel_size: 2"],
)
def test_compiled_ranks_train_the_model_of_one_eager_process(project, layout):
    keys = (LLAMA, STEADY, "training={micro_batches_per_step: 3, dropout: 0, attention_dropout: 0}")
    project.train(*keys, run="alone")
    train_on(2, project, *keys, COMPILED, f"training={{{layout}}}")
    project.assert_same_curve("run", "alone")


@with_kernels
@pytest.mark.parametrize("keys", [(), (QLORA,)], ids=["lora", "qlora"])
def test_a_compiled_adapter_is_the_eager_one(tuning, keys):
    tuning.train(*keys, STEADY, run="eager")
    finished(tuning.start(*keys, STEADY, COMPILED))
    tuning.assert_same_curve("run", "eager", tolerance=1e-4)
