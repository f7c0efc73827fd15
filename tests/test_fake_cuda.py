"""The GPU path, on a fake CUDA device: it mixes no devices, seldom waits, and holds no score matrix."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from tests.fake_cuda import CUDA, MixedDevices, fake_cuda
from tests.generation.support import request_for
from tests.padded import VARIANTS, VOCABULARY, padded_loss, random_batch, random_model
from trainkit.adapters.apply import apply_adapters
from trainkit.adapters.frozen import attach_frozen, frozen_names, frozen_weight
from trainkit.config.sections.adapters import AdapterSpec
from trainkit.config.sections.training import TrainingConfig
from trainkit.generation.generator import Generator
from trainkit.kernels.device import autocast_to, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.models.transformer import NativeModel
from trainkit.objectives.sft import SFT
from trainkit.specs.modules import ALL_LINEAR, match_modules

LONG = 96
"""Longer than any of the models is wide."""
LENGTHS = ((LONG, LONG + 9), (3, 5), (LONG + 20, LONG))
SHAPES = {
    "translation": {"hidden_size": 32, "add_estimator": True},
    "llama": {"hidden_size": 32, "architecture": "transformer_lm", **VARIANTS["llama"]},
}
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SEARCHES = {
    "greedy": {"beam_size": 1},
    "sampling": {"top_k": 9, "top_p": 0.9, "temperature": 0.8},
    "beam": {"beam_size": 3, "n_best": 2},
    "beam with rules": {"beam_size": 3, "min_length": 3, "block_ngram_repeat": 2},
}
BASES = {"full": None, "lora": "", "qlora": "bnb_NF4", "8-bit": "bnb_8bit", "groups": "awq_gemm"}


def model_of(shape, **keys):
    return random_model(torch.float32, spread=0.1, **SHAPES[shape], **keys)


def on_device(model, dtype=torch.float32):
    copy = NativeModel(model.architecture, VOCABULARY, VOCABULARY).materialize(CUDA, dtype)
    for own, given in zip(copy.parameters(), model.parameters(), strict=True):
        own.detach().copy_(given.detach())
    return copy


def with_adapter(model, quant_type):
    """LoRA and two trained rows of each table, over a frozen bf16 base on the device."""
    adapted = NativeModel(model.architecture, VOCABULARY, VOCABULARY)
    layers = match_modules([ALL_LINEAR], model.architecture)
    adaptation = AdapterSpec(
        low_ranks={each: {"rank": 2, "alpha": 4} for each in layers},
        rows={"decoder.embeddings": [4, 7], "generator": [4, 7]},
        dropout=0.1,
        quantized=layers if quant_type else [],
        quant_type=quant_type,
        double_quantize=quant_type == "bnb_NF4",
    )
    apply_adapters(adapted, adaptation).path = (1,)
    stored = {name: model.get_parameter(name).detach().bfloat16() for name in frozen_names(adapted)}
    attach_frozen(
        adapted, {name: frozen_weight(name, each, adaptation, CUDA) for name, each in stored.items()}
    )
    for each in adapted.materialize(CUDA).parameters():
        each.detach().fill_(0.01)
    return adapted


def training_step(model, batch, dtype, dropout):
    feed = model.inputs(replace(batch, scores=np.zeros(batch.rows, np.float32)))
    with autocast_to(dtype, model):
        objective = SFT(None, TrainingConfig(label_smoothing=0.1), model)
        sums, _ = objective.loss(model(feed, dropout), feed, model.lm_head)
    (sums["loss"] + 0 * sums.get("estimator", 0)).backward()
    return sums["loss"]


def search(model, keys):
    """Returns the outputs, and the number of steps. Requests end at different steps, and three join late."""
    inputs = [np.random.default_rng(size).integers(4, VOCABULARY, size).tolist() for size in (LONG, 1, 9, 6)]
    joining = [
        [request_for(model, ids, limit, **keys) for ids, limit in zip(inputs, (2, 5, 9, 6), strict=True)],
        [],
        [request_for(model, inputs[2], 4, **each) for each in (keys, {"beam_size": 2}, {"top_k": 3})],
    ]
    generator, steps = Generator(model), []
    while joining or generator.has_requests:
        for request in joining.pop(0) if joining else ():
            generator.add(request)
        steps.append(generator.step())
    found = [each.completion for deltas in steps for each in deltas if each.completion]
    return [each for best in found for each in (best, *best.runners_up)], len(steps)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.__setitem__(x.long(), 1),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.ones(3).to(x),
        lambda x: torch.ones(3).to(x.device, non_blocking=True),
    ],
)
def test_the_fake_notes_a_wait(call):
    with fake_cuda() as gpu:
        values = to_device(np.ones(3, np.float32), CUDA) * torch.tensor(2.0)
        assert values.is_cuda and gpu.waits == []
        call(values)
    assert gpu.waits and "test_fake_cuda.py" in gpu.waits[0]


@pytest.mark.parametrize(
    "call", [lambda x: x + torch.ones(3), lambda x: x.numpy(), lambda x: torch.ones(3)[x.long()]]
)
def test_the_fake_refuses_mixed_devices(call):
    with fake_cuda(), pytest.raises(MixedDevices):
        call(torch.ones(3, device=CUDA))


@pytest.mark.parametrize("has_values", [True, False])
def test_the_fake_sees_the_scores_of_grouped_heads_in_fp32(has_values):
    with nullcontext() if has_values else FakeTensorMode(), fake_cuda() as gpu:
        query, key = (torch.ones(1, heads, LONG, 8, device=CUDA, requires_grad=True) for heads in (4, 2))
        functional.scaled_dot_product_attention(query, query, query).sum().backward()
        assert query.grad.is_cuda and not gpu.squares(LONG)
        functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
    assert gpu.attention == ["efficient", "math"] and gpu.squares(LONG)


@pytest.mark.parametrize(
    ("dtype", "base"), [("fp32", "full"), ("fp32", "lora"), *(("bf16", each) for each in BASES)]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_training_step_never_waits_and_holds_no_scores(shape, dtype, base):
    if str(BASES[base]).startswith("bnb"):
        pytest.importorskip("bitsandbytes")
    model = model_of(shape)
    with fake_cuda() as gpu:
        model = on_device(model) if base == "full" else with_adapter(model, BASES[base])
        gpu.reset()
        training_step(model, random_batch(model, LENGTHS), TYPES[dtype], Dropout(0.1, 0.0, (1,)))
        assert all(each.grad.is_cuda for each in model.parameters())
    assert gpu.waits == []
    assert set(gpu.attention) == {"efficient" if dtype == "fp32" else "varlen"}
    # The estimator's matrices are large on both sides.
    assert [each for each in gpu.squares(LONG) if max(each) < 1024] == []


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_dropout_never_waits(shape, dtype):
    model = model_of(shape)
    with fake_cuda() as gpu:
        model = on_device(model)
        gpu.reset()
        training_step(model, random_batch(model), TYPES[dtype], Dropout(0.1, 0.1, (1,)))
    assert gpu.waits == []


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_training_step_gives_the_padded_models_gradients(shape, dtype, tolerance):
    model = model_of(shape)
    batch = random_batch(model)
    padded_loss(model, batch, smoothing=0.1)[0].backward()
    with fake_cuda():
        copy = on_device(model)
        training_step(copy, batch, TYPES[dtype], Dropout())
    pairs = zip(copy.parameters(), model.parameters(), strict=True)
    ours, theirs = zip(
        *((a.grad.flatten(), b.grad.flatten()) for a, b in pairs if b.grad is not None), strict=True
    )
    assert (torch.cat(ours) - torch.cat(theirs)).norm() < tolerance * torch.cat(theirs).norm()


@pytest.mark.parametrize(
    ("weights", "keys"),
    [("fp32", "beam with rules"), ("bf16", "beam"), ("autocast", "sampling"), ("lora", "greedy")],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_search_waits_once_a_token_and_takes_fused_kernels_but_not_cudnn(shape, weights, keys):
    model = model_of(shape)
    with fake_cuda() as gpu:
        model = (
            with_adapter(model, "")
            if weights == "lora"
            else on_device(model, TYPES.get(weights, torch.float32))
        )
        gpu.reset()
        with torch.autocast("cuda", torch.bfloat16, enabled=weights not in TYPES):
            _, steps = search(model, SEARCHES[keys])
    assert len(gpu.waits) == steps > 2
    assert all("generator.py" in each for each in gpu.waits)
    assert set(gpu.attention) == {"efficient"} | (set() if weights == "fp32" else {"varlen"})
    assert gpu.squares(LONG) == []
    # Only the cache has these four dimensions: requests, key heads, slots and the width of a head.
    caches = {
        dtype
        for size, dtype in gpu.made
        if len(size) == 4 and size[0] > 1 and size[2] >= LONG and size[3] == 8
    }
    assert caches == {torch.float32 if weights == "fp32" else torch.bfloat16}


@pytest.mark.parametrize(
    ("shape", "window", "keys"),
    [
        ("translation", 0, "beam with rules"),
        ("llama", 0, "sampling"),
        ("llama", 0, "greedy"),
        ("llama", 3, "beam"),
    ],
)
def test_a_search_finds_what_it_does_on_the_cpu(shape, window, keys):
    model = model_of(shape, sliding_window=window)
    with fake_cuda():
        found, _ = search(on_device(model), SEARCHES[keys])
    expected, _ = search(model, SEARCHES[keys])
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert [each.score for each in found] == pytest.approx([each.score for each in expected], abs=1e-5)
