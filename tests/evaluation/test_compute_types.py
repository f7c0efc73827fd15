"""Which type a stored model computes in, what stays 16-bit, and that scores survive it."""

from functools import partial

import pytest
import torch

import trainkit
from tests.fake_cuda import CUDA, fake_cuda
from tests.hf_models import FAMILIES, load_oracle, mostly_slow
from tests.marks import slow
from tests.merging.support import edit_tensors, tensors_of
from tests.padded import make_batch
from tests.support import write_lines
from tests.tuning import our_logits, some_ids, their_logits
from trainkit.api.models import load_model
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.kernels.packed import packs
from trainkit.training.objective_setup import load_teacher

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def types_of(model):
    """That of its activations, and those in which its blocks' unpacked matrices are held."""
    weights = [getattr(each, "weight", None) for each in model.decoder.layers.modules()]
    held = {each.dtype for each in weights if isinstance(each, torch.Tensor) and each.ndim > 1}
    with torch.no_grad():
        return model(make_batch([[4, 5]] if model.encoder else None, [[4, 5]])).dtype, held


def on_cpu(stored):
    return set() if packs(stored, FP32, torch.device("cpu")) else {FP32}


def on_gpu(name, compute_dtype="auto", capability=(9, 0)):
    with fake_cuda(capability):
        model = load_model(open_model(name), "auto", compute_dtype)
        assert model.device == CUDA
        return types_of(model)


@pytest.mark.parametrize("stored", [FP32, BF16, FP16])
def test_a_published_model_computes_in_its_stored_type_on_a_gpu_and_is_never_widened(make_tuning, stored):
    make_tuning(dtype=stored)
    assert types_of(load_model(open_model("base"), "cpu")) == (FP32, on_cpu(stored))
    assert on_gpu("base") == (stored, {stored})
    assert on_gpu("base", "fp32") == (FP32, {stored})
    assert on_gpu("base", capability=(7, 5)) == (FP16 if stored == FP16 else FP32, {stored})
    assert on_gpu("base", "int8") == (stored, set())


@pytest.mark.parametrize(("name", "dtype"), [("fp32", FP32), ("bf16", BF16)])
def test_a_run_computes_in_the_type_that_it_was_trained_in(project, name, dtype):
    project.train(f"training.compute_dtype={name}", "training.train_steps=1", "data.valid=")
    assert on_gpu(project.run) == (dtype, {dtype})


def test_an_adapter_follows_its_run_or_else_its_base(make_tuning):
    tuning = make_tuning(dtype=BF16)
    tuning.train("training.compute_dtype=fp32", "training.train_steps=1", "data.valid=")
    tuning.export("adapter", format="peft")
    assert on_gpu("run") == (FP32, {BF16})
    assert on_gpu("adapter") == (BF16, {BF16})


def test_a_quantized_model_follows_what_stayed_unquantized(make_tuning):
    make_tuning(dtype=BF16)
    trainkit.quantize("base", "small", method="rtn", device="cpu")
    assert on_gpu("small") == (BF16, set())


def test_in_16_bits_an_adapter_is_not_rounded_into_its_base(make_tuning):
    make_tuning(dtype=BF16).peft_adapter()
    base, adapted = (read_model(open_model(each), torch.device("cpu"), BF16) for each in ("base", "theirs"))
    assert adapted.decoder.layers[0].mlp.down_proj.weight.equal(base.decoder.layers[0].mlp.down_proj.weight)
    assert types_of(adapted) == (BF16, {BF16})


@pytest.mark.parametrize(("compute_dtype", "tolerance"), [("fp32", 1e-5), ("auto", 0.03)])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_over_16_bit_matrices_gives_pefts_logits(make_tuning, family, compute_dtype, tolerance):
    oracle = make_tuning(family, dtype=BF16).peft_adapter(fan_in_fan_out=family == "gpt2")
    ids = some_ids(oracle.config.vocab_size)
    with fake_cuda(), torch.no_grad():
        model = load_model(open_model("theirs"), "cuda", compute_dtype)
        batch = make_batch(None, [ids])
        batch.inputs[:] = ids
        found = model.generator(model(batch)).cpu()
    expected = their_logits(oracle)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "qwen2", "qwen3", "bart", "mixtral"))
def test_a_16_bit_model_gives_its_fp32_logits_on_the_cpu(make_tuning, family):
    expected = their_logits(load_oracle(make_tuning(family, dtype=BF16).base))
    torch.testing.assert_close(our_logits("base"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [{}, {"target_modules": ["q_proj", "up_proj"]}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}],
)
def test_an_adapter_over_a_16_bit_base_gives_pefts_logits_on_the_cpu(make_tuning, keys):
    expected = their_logits(make_tuning("qwen2", dtype=BF16).peft_adapter(**keys))
    torch.testing.assert_close(our_logits("theirs"), expected, atol=1e-4, rtol=1e-4)


def test_the_prior_follows_bf16_training_and_is_never_widened(make_tuning):
    make_tuning(dtype=BF16)
    base = open_model("base")
    for name, dtype in (("bf16", BF16), ("fp16", FP32), ("fp32", FP32)):
        training = TrainingConfig.model_construct(lm_prior_lambda=1, compute_dtype=name)
        load = partial(load_teacher, base, training, base.description)
        assert types_of(load(torch.device("cpu")).model) == (FP32, on_cpu(BF16))
        with fake_cuda():
            assert types_of(load(CUDA).model) == (dtype, {BF16})


def test_a_held_matrix_with_nan_is_refused(make_tuning):
    make_tuning(dtype=BF16)
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors("base", **{name: tensors_of("base")[name] * torch.nan})
    with pytest.raises(trainkit.UserError, match="holds NaN"):
        on_gpu("base", "fp32")


@pytest.mark.parametrize("keys", [{"beam_size": 1}, {"beam_size": 2}, {"top_k": 3}])
def test_a_prediction_that_overflows_fp16_is_an_error(tuning, keys):
    name = "model.layers.0.mlp.down_proj.weight"
    edit_tensors("base", **{name: tensors_of("base")[name] * 1e7})
    predict = partial(trainkit.predict, "base", ["red"], device="cpu", max_length=3, **keys)
    assert len(list(predict(compute_dtype="bf16"))) == 1
    with pytest.raises(trainkit.UserError, match="line 1 gets no finite score: the model overflows fp16"):
        list(predict(compute_dtype="fp16"))


def test_a_16_bit_estimator_follows_the_fp32_one(project):
    write_lines(project.folder / "scores", [0.9] * 300)
    project.train(
        "model.add_estimator=true", "data.main.path_sco=scores", "training.train_steps=1", "data.valid="
    )
    predict = partial(trainkit.predict, project.run, ["red dog"], device="cpu", with_score=True, max_length=1)
    narrow, wide = (float(next(predict(compute_dtype=each)).split("\t")[2]) for each in ("bf16", "fp32"))
    assert narrow == pytest.approx(wide, rel=0.01)


def assert_near(row, expected):
    assert row["nll"] != expected["nll"] and row["nll"] == pytest.approx(expected["nll"], rel=0.02)
    assert row["tokens"] == expected["tokens"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("autocast", [False, True], ids=["16-bit weights", "autocast"])
def test_a_translation_model_scores_in_bf16(trained, device, autocast):
    files = trained.run, trained.folder / "valid.src", trained.folder / "valid.tgt"
    expected = trainkit.evaluate(*files, metrics=["chrf"], device="cpu")
    with fake_cuda(), torch.autocast(device, BF16, enabled=autocast):
        row = trainkit.evaluate(
            *files, metrics=["chrf"], device=device, compute_dtype="fp32" if autocast else "bf16"
        )
    assert_near(row, expected)
    assert row["chrf"] == pytest.approx(expected["chrf"], abs=2)


@pytest.mark.parametrize("family", ["qwen3", slow("m2m_100")])
def test_an_fp32_adapter_over_a_16_bit_base_scores_under_autocast(make_tuning, family):
    tuning = make_tuning(family, dtype=BF16)
    tuning.train("training.compute_dtype=fp32", "training.train_steps=2", "data.valid=")
    expected = trainkit.evaluate("run", "valid.jsonl", device="cpu")
    with fake_cuda():
        same = trainkit.evaluate("run", "valid.jsonl")
        with torch.autocast("cuda", BF16):
            row = trainkit.evaluate("run", "valid.jsonl")
    assert same["nll"] == pytest.approx(expected["nll"], rel=1e-5)
    assert_near(row, expected)


@pytest.mark.parametrize("method", ["nf4", slow("gptq"), slow("awq")])
def test_quantize_on_a_gpu_gives_the_cpu_s_figures(make_tuning, method):
    tuning = make_tuning(dtype=BF16)
    text = write_lines(tuning.folder / "text", ["a red dog runs under the small house"] * 8)
    calibration = None if method == "nf4" else text
    quantize = partial(
        trainkit.quantize, "base", method=method, calibration=calibration, eval=text, window=16, windows=2
    )
    with fake_cuda():
        found = quantize("gpu")
    assert found["eval"] == pytest.approx(quantize("cpu", device="cpu")["eval"], rel=1e-3)
