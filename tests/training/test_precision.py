"""`compute_dtype: auto` and `deterministic`, in whole runs on the CPU and on a fake GPU."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import yaml

import trainkit
from tests.fake_cuda import fake_cuda
from trainkit.parallel.step_runner import StepRunner
from trainkit.training import validation

ON_GPU = "training={device: auto, compute_dtype: auto, train_steps: 1, attention_dropout: 0, optim: sgd}"


@contextmanager
def a_gpu(capability=(9, 0), free=2**30):
    with (
        fake_cuda(capability) as gpu,
        patch("torch.accelerator.get_memory_info", lambda _: (free, 2**33)),
        patch("torch.accelerator.memory_reserved", lambda _: 300),
        patch("torch.accelerator.memory_allocated", lambda _: 100),
    ):
        yield gpu


def recorded_type(project):
    return yaml.safe_load((project.run / "recipe.yaml").read_text())["training"]["compute_dtype"]


@pytest.mark.parametrize("fragment", ["lora", "qlora", "full-finetune", "lm-tiny", "lm-small"])
def test_the_shipped_fragments_choose_by_the_device(tuning, fragment):
    recipe = yaml.safe_load(tuning.recipe_file.read_text()) | {"extends": fragment}
    tuning.recipe_file.write_text(yaml.safe_dump(recipe))
    assert tuning.recipe("training.optim=adamw").training.compute_dtype == "auto"


def test_auto_is_fp32_on_the_cpu(project):
    project.train("training.train_steps=2", run="fp32")
    project.train("training={train_steps: 2, compute_dtype: auto}")
    project.assert_same_run("run", "fp32")
    assert recorded_type(project) == "fp32"


@pytest.mark.parametrize(("capability", "chosen"), [((9, 0), "bf16"), ((7, 5), "fp32")])
def test_auto_is_bf16_on_a_gpu_that_has_it(project, capability, chosen):
    with a_gpu(capability):
        plan = trainkit.check(project.recipe_file, [ON_GPU])
    assert (plan["device"], plan["compute_dtype"], plan["fit"]["limit_bytes"]) == (
        "cuda:0",
        chosen,
        2**30 + 200,
    )


def test_a_resume_keeps_the_type_that_the_run_began_in(project):
    project.train("training={train_steps: 1, compute_dtype: bf16}", "data.valid=")
    keys = "training={train_steps: 2, compute_dtype: auto}", "data.valid="
    assert trainkit.check(project.recipe_file, keys)["compute_dtype"] == "bf16"
    project.train(*keys)
    assert recorded_type(project) == "bf16"


@pytest.mark.parametrize("use_amp", [True, False])
def test_on_a_gpu_validation_computes_as_training_does_and_widens_nothing(project, monkeypatch, use_amp):
    types, score = set(), validation.score

    def noting(model, *others, **options):
        types.update(each.dtype for each in model.parameters())
        return score(model, *others, **options)

    monkeypatch.setattr(validation, "score", noting)
    with (
        a_gpu() as gpu,
        trainkit.Trainer(project.recipe_file, [ON_GPU, f"training.use_amp={use_amp}"]) as trainer,
    ):
        (on_gpu,) = trainer.validate()
    assert types == {torch.float32 if use_amp else torch.bfloat16} and "varlen" in gpu.attention
    with trainkit.Trainer(project.recipe_file, ["training.model_path=cpu"]) as trainer:
        assert on_gpu["nll"] == pytest.approx(trainer.validate()[0]["nll"], abs=0.02)


@pytest.mark.parametrize("is_on", [True, False])
def test_deterministic_decides_a_gpu_s_kernels(project, monkeypatch, is_on):
    def stop(*_):
        raise StopIteration(torch.are_deterministic_algorithms_enabled())

    monkeypatch.setattr(StepRunner, "run", stop)
    with a_gpu(), pytest.raises(StopIteration) as stopped:
        project.train(ON_GPU, f"training.deterministic={is_on}")
    assert stopped.value.value == is_on and not torch.are_deterministic_algorithms_enabled()
