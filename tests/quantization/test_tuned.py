"""`--method tuned`: its two steps, and its saved progress."""

import logging
from pathlib import Path

import pytest
import torch

import trainkit
from tests.hf_models import mostly_slow
from tests.merging.support import edit_tensors, tensors_of
from tests.quantization.test_outputs import quantize
from tests.tuning import write_published
from trainkit.formats.opening import open_model
from trainkit.kernels.quantized import QuantGrid, split_into_groups
from trainkit.quantization import refit, tuner
from trainkit.quantization.calibration import calibrate_blocks
from trainkit.quantization.gptq import error_feedback, gptq_codes
from trainkit.records import Batch
from trainkit.specs.quantization import Scheme

PROGRESS = Path(".out.tuning")


def test_gptq_also_gives_the_numbers_that_it_rounded():
    torch.manual_seed(0)
    weight, inputs = torch.randn(8, 160), torch.randn(300, 160) + torch.randn(300, 1)
    scheme = Scheme(kind="groups", group_size=32)
    grid = QuantGrid.around(split_into_groups(weight, scheme), scheme, torch.float32)
    unrounded = torch.empty_like(weight)
    codes = gptq_codes(weight, grid, error_feedback(inputs.T @ inputs), unrounded)
    assert unrounded.round().clamp(0, 15).equal(codes.float())
    assert 0.2 < (unrounded - codes).abs().mean() < 0.3


@torch.no_grad()
@pytest.mark.parametrize("family", mostly_slow(["granite", "gpt_neox", "bart"], "granite"))
def test_the_refit_cancels_an_error_that_the_last_layer_can_express(here, monkeypatch, family):
    """The original has another last layer and a shifted input, so 8 bits of a plain copy would be far off."""
    monkeypatch.setattr(refit, "_RIDGE", 1e-6)
    write_published(Path("model"), family)
    stored, generator = open_model("model"), torch.Generator().manual_seed(0)
    ids = torch.randint(200, (1, 24), generator=generator).tolist()
    batches = [Batch.of(ids, ids, ids if family == "bart" else None)]
    walks = [
        calibrate_blocks(stored.description, stored.weights(), batches, torch.device("cpu")) for _ in "ab"
    ]
    block, original = map(next, walks)
    hidden = block.activations[0].hidden
    hidden += 0.3 * hidden.std() * torch.randn(hidden.shape, generator=generator)
    target = original.output(original.activations[0])
    before = (block.output(block.activations[0]) - target).norm()
    schemes = {module: Scheme(kind="groups", bits=8) for site in block.sites for module in site.modules}
    refit.Refit(block, original, [target], schemes, torch.float32).roundings()
    # With fewer tokens than a layer has inputs, the regression can fit any error.
    assert (block.output(block.activations[0]) - target).norm() < 0.02 * before


@pytest.mark.parametrize("family", mostly_slow(["llama", "gemma2", "mixtral", "bart", "gpt2"], "llama"))
def test_each_step_brings_the_model_nearer_to_the_original(here, family):
    write_published(Path("model"), family)
    size = {"eval": "text", "bits": 3, "group_size": 32} | (
        {"eval_tgt": "other", "windows": 999} if family == "bart" else {}
    )
    cases = {"method": "gptq"}, {"method": "tuned", "effort": 0}, {"method": "tuned", "effort": 30}
    gptq, refitted, tuned = (quantize(force=True, **size, **each)["eval"]["divergence"] for each in cases)
    assert tuned < 0.9 * refitted and tuned < 0.8 * gptq


def stopped_after_one_block(monkeypatch, **options):
    def descend(block, *rest):
        if block.layer:
            raise KeyboardInterrupt
        return real(block, *rest)

    real = tuner.descend
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuner, "descend", descend)
        quantize(method="tuned", **options)
    assert not Path("out").exists() and list(PROGRESS.iterdir())


def test_a_stopped_job_resumes_to_the_same_bytes(here, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trainkit")
    write_published(Path("model"))
    quantize(output="whole", method="tuned")
    stopped_after_one_block(monkeypatch)
    tuned, real = [], tuner.descend
    monkeypatch.setattr(
        tuner, "descend", lambda block, *rest: tuned.append(block.layer) or real(block, *rest)
    )
    quantize(method="tuned")
    assert tuned == [1] and "Resuming: 1 of 2 blocks" in caplog.text and not PROGRESS.exists()
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [lambda data: data[:4000], lambda data: data[:5000] + bytes(999) + data[5999:]]
)
def test_a_damaged_block_is_tuned_again_and_other_files_stay(here, monkeypatch, caplog, damage):
    write_published(Path("model"))
    quantize(output="whole", method="tuned")
    stopped_after_one_block(monkeypatch)
    (saved,) = PROGRESS.iterdir()
    saved.write_bytes(damage(saved.read_bytes()))
    (notes := PROGRESS / "notes.txt").touch()
    quantize(method="tuned")
    assert "is damaged" in caplog.text and list(PROGRESS.iterdir()) == [notes]
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_the_working_directory_and_a_gguf_file_are_no_outputs(here, monkeypatch):
    write_published(Path("model"))
    with pytest.raises(trainkit.UserError, match="export --format gguf"):
        quantize(output="model.gguf")
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    with pytest.raises(trainkit.UserError, match="you are in it"):
        quantize("../model", ".")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"effort": 2}, {"bits": 3}, {"calibration": "other"}, {"rotate": True}, {"model": "edited"}],
    ids=str,
)
def test_another_job_uses_none_of_the_saved_blocks(here, monkeypatch, caplog, change):
    caplog.set_level(logging.INFO, "trainkit")
    for name in ("model", "edited"):
        write_published(Path(name))
    edit_tensors("edited", **{"model.norm.weight": 2 * tensors_of("model")["model.norm.weight"]})
    stopped_after_one_block(monkeypatch)
    quantize(method="tuned", **change)
    assert "Starting over" in caplog.text and "Resuming" not in caplog.text


@pytest.mark.slow
def test_layers_whose_inputs_are_zero_or_few_are_still_rounded(here):
    write_published(Path("model"))
    edit_tensors("model", **{"model.layers.0.input_layernorm.weight": torch.zeros(64)})
    assert quantize(method="tuned", bits=8, window=2, windows=1, eval="text")["eval"]["divergence"] < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "gptq", "effort": 2}, "or choose tuned"), ({"method": "tuned", "effort": -1}, "0 or more")],
)
def test_a_wrong_effort_is_refused(options, message):
    with pytest.raises(trainkit.UserError, match=message):
        trainkit.quantize("model", "out", **options)
