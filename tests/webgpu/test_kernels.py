"""trainkit's own operations on WebGPU, against their references on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.marks import slow
from tests.webgpu.support import Draw, assert_as_on_cpu, gpu, webgpu
from trainkit.kernels.attention import PackedAttention
from trainkit.kernels.dropout import Dropout, MaskStream
from trainkit.kernels.lora import lora_product
from trainkit.kernels.norm import rms_norm
from trainkit.kernels.positions import apply_rope
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized
from trainkit.kernels.row_dropout import RowDropout
from trainkit.records import Batch, BatchSlice
from trainkit.specs.quantization import Scheme

SEEDS = [0, *map(slow, range(1, 8))]


@pytest.mark.parametrize("seed", SEEDS)
def test_rms_norm_and_rope(seed):
    draw = Draw(seed)
    tokens, heads, half = draw.size(least=int(seed == 0)), draw.size(least=1), draw.size(least=1)
    values = draw.floats(tokens, heads, 2 * half + draw.choice([0, 3]))
    assert_as_on_cpu(rms_norm, values, draw.floats(values.shape[-1]), 1e-5, tolerance=2e-4)

    def rotate(heads, angles, interleaved):
        return apply_rope(heads, angles.detach().cos(), angles.detach().sin(), interleaved)

    for interleaved in (False, True):
        assert_as_on_cpu(rotate, values, draw.floats(tokens, 1, half), interleaved)


@pytest.mark.parametrize("start", [0, 3, 2**16 - 5, 2**32 - 7, 5 * 2**40 + 1])
def test_dropout_masks_are_the_cpus(start):
    for count in (0, 1, 1001):
        cpu, ours = (MaskStream((7, "x"), 0.3, 2**50, each) for each in (torch.device("cpu"), webgpu()))
        assert ours.read(start, start + count).cpu().equal(cpu.read(start, start + count))


def test_an_experts_masks_are_the_cpus():
    def function(values, tokens):
        return RowDropout.of(Dropout(0.4, path=(3,)), tokens, tokens % 3, 3)(values, "hidden")

    assert_as_on_cpu(function, Draw(0).floats(9, 13), torch.arange(9), tolerance=0)


ATTENTIONS = [
    {"causal": True, "rate": 0.3},
    {"cross": True, "rate": 0.2, "softcap": 1.5},
    {"window": 3},
    slow({"causal": True, "window": 4, "softcap": 2.0}),
    slow({"cross": True}),
    slow({"causal": True, "allow_fused": False, "rate": 0.3}),
]


@pytest.mark.parametrize("seed", SEEDS[:4])
@pytest.mark.parametrize("options", ATTENTIONS, ids=str)
def test_attention(options, seed):
    draw, options = Draw(f"{options} {seed}"), dict(options)
    # The long sequence gets a padded group of its own on the CPU, and so another part of the mask.
    queries = np.array(draw.sample([*draw.shape(5, least=1), 190], 6))
    keys = np.array(draw.sample([*draw.shape(5, least=1), 150], 6)) if options.pop("cross", 0) else queries
    dropout, width = Dropout(attention_rate=options.pop("rate", 0), path=(seed,)), draw.choice([1, 3, 8])
    key_heads, sharing = draw.randint(1, 2), draw.randint(1, 3)
    shapes = (queries.sum(), key_heads * sharing), (keys.sum(), key_heads), (keys.sum(), key_heads)

    def attend(query, key, value):
        return PackedAttention(queries, keys, query.device, **options)(0, query, key, value, dropout)

    assert_as_on_cpu(attend, *(draw.floats(*each, width) for each in shapes), tolerance=1e-4)


def test_a_pass_over_part_of_a_batch_takes_its_part_of_the_masks():
    lengths, draw = np.array([3, 190, 7, 2, 5]), Draw(0)
    batch = Batch.of(*[[[1] * each for each in lengths]] * 2)
    dropout, heads = Dropout(attention_rate=0.4, path=(1,)), draw.floats(lengths.sum(), 2, 3)
    whole = PackedAttention(lengths, lengths, heads.device)(0, heads, heads, heads, dropout)
    for start, stop in ((0, 2), (2, 5)):
        own, tokens = lengths[start:stop], slice(lengths[:start].sum(), lengths[:stop].sum())
        rows, part = heads[tokens].to(webgpu()), replace(dropout, part=BatchSlice(batch, start, stop))
        found = PackedAttention(own, own, rows.device)(0, rows, rows, rows, part)
        torch.testing.assert_close(found.cpu(), whole[tokens])


def test_attention_holds_no_square_matrix():
    device, lengths = webgpu(), np.array([1024])

    heads, pool = torch.ones(1024, 1, 3, device=device, requires_grad=True), gpu().pool
    pool.peak = before = pool.allocated
    attend = PackedAttention(lengths, lengths, device, causal=True)
    attend(0, heads, heads, heads, Dropout(attention_rate=0.1, path=(1,))).sum().backward()
    assert pool.peak - before < 1024**2 / 4


def _quantized(kind, weight):
    if kind == "bf16":
        return weight.bfloat16()
    if kind.startswith("int"):
        return GroupQuantized.nearest(
            weight, Scheme(kind="groups", bits=int(kind[3:]), group_size=7), torch.float16
        )
    return BnbQuantized.of(weight, kind.removesuffix("+"), double=kind.endswith("+"))


@pytest.mark.parametrize(
    "kind", ["bnb_NF4+", *map(slow, ["bnb_NF4", "bnb_FP4", "bnb_8bit", "int8", "bf16"]), "int4"]
)
def test_a_packed_weight_is_unpacked_inside_both_products(kind):
    draw = Draw(kind)
    weight = torch.randn(301, 91, generator=draw.generator)
    packed = _quantized(kind, weight)
    if isinstance(packed, GroupQuantized):
        parts = {name: getattr(packed, name).to(webgpu()) for name in ("values", "scales", "zeros")}
        weights = {"cpu": packed, "webgpu": replace(packed, **parts)}
    else:
        weights = {"cpu": packed, "webgpu": _quantized(kind, weight.to(webgpu()))}

    pool = gpu().pool
    pool.peak = before = pool.allocated
    inputs = torch.randn(3, 91, generator=draw.generator), draw.floats(2, 91), draw.floats(301, 2)
    assert_as_on_cpu(
        lambda x, *lora: lora_product(x, weights[x.device.type], *lora, 0.5), *inputs, tolerance=2e-4
    )
    assert pool.peak - before < weight.nbytes / 2
    torch.testing.assert_close(weights["webgpu"].to(torch.float32).cpu(), packed.to(torch.float32))
