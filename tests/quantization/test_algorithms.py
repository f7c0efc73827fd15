"""Grids, packing, GPTQ and AWQ, against formulas written out in the plainest way."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.hf_models import mostly_slow
from tests.tuning import write_published
from trainkit.families.registry import FAMILIES
from trainkit.formats.hf.quantized_weights import from_parts, stored_parts
from trainkit.formats.opening import open_model
from trainkit.kernels.quantized import GroupQuantized, QuantGrid, split_into_groups
from trainkit.quantization.awq import best_scales, clipped_grid
from trainkit.quantization.calibration import InputStats, calibrate_blocks
from trainkit.quantization.channels import smooth
from trainkit.quantization.gptq import error_feedback, gptq_codes, is_singular
from trainkit.records import Batch
from trainkit.specs.quantization import Scheme, fitting_group

FOUR = Scheme(kind="groups", group_size=32)


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def uneven_inputs(width):
    """Correlated, with a few channels far larger than the rest."""
    inputs = drawn(2000, width, seed=1) + drawn(2000, 20, seed=2) @ drawn(20, width, seed=3) / 2
    return inputs * torch.where(torch.arange(width) % 29 == 3, 20, 1)


def output_error(inputs, weight, rounded):
    return float((inputs @ (rounded - weight).T).square().mean())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("width", "size"), [(64, 32), (45, 0)])
def test_rounding_follows_its_formula(bits, symmetric, width, size):
    weight = drawn(6, width)
    weight[0], weight[1] = 0, weight[1].abs() + 1
    scheme = Scheme(kind="groups", bits=bits, group_size=size, symmetric=symmetric)
    found, half = GroupQuantized.nearest(weight, scheme, torch.float32).to(torch.float32), 2 ** (bits - 1)
    for group, own in zip(weight.view(-1, size or width).numpy(), found.view(-1, size or width), strict=True):
        low, high = min(group.min(), 0), max(group.max(), 0)
        step = np.float32((2 * max(-low, high) if symmetric else high - low) / (2 * half - 1)) or 1
        zero = 0 if symmetric else np.round(-half - low / step)
        wanted = (np.clip(np.round(group / step) + zero, -half, half - 1) - zero) * step
        np.testing.assert_allclose(own, wanted, atol=1e-6)


def nibbles(words):
    return ((words[..., None].long() >> torch.arange(0, 32, 4)) & 15).numpy()


@pytest.mark.parametrize("layout", ["awq_gemm", "awq_gemv"])
def test_awq_s_layouts_unpack_as_they_are_documented(layout):
    packed = GroupQuantized.nearest(drawn(16, 96), FOUR, torch.float16)
    parts = stored_parts(packed, layout, FOUR, torch.float32)
    assert [each.dtype for each in parts.values()] == [torch.int32, torch.int32, torch.float16]
    if layout == "awq_gemm":
        assert [each.shape for each in parts.values()] == [(96, 2), (3, 2), (3, 16)]
        codes, zeros = (nibbles(parts[each])[..., [0, 4, 1, 5, 2, 6, 3, 7]] for each in ("qweight", "qzeros"))
        codes, zeros, scales = codes.reshape(96, 16).T, zeros.reshape(3, 16).T, parts["scales"].T
    else:
        assert [each.shape for each in parts.values()] == [(16, 12), (16, 4), (16, 32)]
        codes, zeros = (nibbles(parts[each]).reshape(16, -1) for each in ("qweight", "qzeros"))
        zeros, scales = zeros[:, :3], parts["scales"][:, :3]
    wanted = (codes - zeros.repeat(32, 1)) * scales.float().numpy().repeat(32, 1)
    np.testing.assert_array_equal(packed.to(torch.float32), wanted)
    np.testing.assert_array_equal(from_parts(parts, layout, FOUR, packed.shape).to(torch.float32), wanted)


def test_a_group_size_is_fitted_to_the_width():
    pairs = [(64, 128), (128, 576), (64, 96), (128, 48), (64, 100), (64, 67), (0, 5)]
    assert [fitting_group(*each) for each in pairs] == [64, 64, 32, 48, 50, 67, 0]


def textbook_gptq(weight, hessian, grid):
    order = hessian.diagonal().argsort(descending=True)
    damped = hessian.double()[order][:, order] + 0.01 * hessian.diagonal().mean() * torch.eye(len(order))
    upper, rest = torch.linalg.cholesky(damped.inverse(), upper=True), weight.double()[:, order]
    codes = torch.zeros_like(weight)
    for at, column in enumerate(order.tolist()):
        scale, zero = grid.scales[:, column // 32, 0], grid.zeros[:, column // 32, 0]
        codes[:, column] = ((rest[:, at] / scale).round() + zero).clamp(0, 15)
        error = (rest[:, at] - (codes[:, column] - zero) * scale) / upper[at, at]
        rest[:, at:] -= error[:, None] * upper[at, at:]
    return codes


def test_gptq_is_the_textbook_s_and_beats_rounding():
    weight, inputs = drawn(24, 288), uneven_inputs(288)
    hessian, grid = (
        inputs.T @ inputs / len(inputs),
        QuantGrid.around(split_into_groups(weight, FOUR), FOUR, torch.float32),
    )
    codes = gptq_codes(weight, grid, error_feedback(hessian))
    # A value on the edge between two codes may fall either way in fp32, and its row then differs.
    assert (codes == textbook_gptq(weight, hessian, grid)).all(1).sum() >= 22
    ours, nearest = (
        GroupQuantized.on(grid, codes, torch.float32),
        GroupQuantized.nearest(weight, FOUR, torch.float32),
    )
    errors = [output_error(inputs, weight, each.to(torch.float32)) for each in (ours, nearest)]
    assert errors[0] < 0.5 * errors[1]
    assert gptq_codes(weight, grid, error_feedback(torch.eye(288))).equal(nearest.codes)


def test_a_hessian_of_few_directions_is_known_and_a_void_one_has_no_feedback():
    inputs = uneven_inputs(64)
    assert not is_singular(inputs.T @ inputs) and is_singular(inputs[:9].T @ inputs[:9])
    assert error_feedback(inputs[:9].T @ inputs[:9], singular=True).damping == 0.1
    assert error_feedback(torch.zeros(8, 8)) is None


@pytest.mark.parametrize("symmetric", [False, True])
def test_clipping_lowers_each_group_s_error(symmetric):
    weight, inputs, scheme = (
        drawn(24, 64),
        uneven_inputs(64),
        FOUR.model_copy(update={"symmetric": symmetric}),
    )
    groups = split_into_groups(weight, scheme)
    grids = (
        clipped_grid(weight, inputs.T @ inputs, scheme, torch.float32),
        QuantGrid.around(groups, scheme, torch.float32),
    )
    ours, plain = (
        torch.einsum("tgi,ogi->tog", inputs.view(-1, 2, 32), each.rounded(groups) - groups).square().sum(0)
        for each in grids
    )
    assert (ours <= plain * 1.0001).all() and ours.sum() < 0.7 * plain.sum()


def test_awq_s_scales_protect_the_weights_of_large_inputs():
    weight, inputs = drawn(24, 64), uneven_inputs(64)
    scales = best_scales(weight, InputStats(inputs.T @ inputs, inputs.abs().mean(0)), torch.arange(64), FOUR)
    ours, plain = (
        output_error(
            inputs,
            weight,
            GroupQuantized.nearest(weight * each, FOUR, torch.float32).to(torch.float32) / each,
        )
        for each in (scales, 1)
    )
    assert ours < 0.5 * plain and scales[3] > 2 * scales.median()


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "llama", "gpt2", "m2m_100", "gemma2", "olmoe"))
@torch.no_grad()
def test_scaling_alone_changes_no_block_s_output_and_the_walk_is_the_model(here, family):
    from trainkit.formats.model_folder import read_model

    write_published(Path("model"), family)
    stored, ids, lengths = open_model("model"), np.arange(4, 84), np.array([50, 30])
    batch = Batch(
        *((ids, lengths[::-1].copy()) if FAMILIES[family].is_encoder_decoder else (None, None)),
        ids,
        ids,
        lengths,
        2,
    )
    moved = 0
    for stop in calibrate_blocks(stored.description, stored.weights(), [batch], torch.device("cpu")):
        before = stop.output(stop.activations[0])
        for site, inputs in (each for group in stop.observe() for each in group.items()):
            first = stop.weights(site)[0].clone()
            inputs.hessian.diagonal()[3] *= 400
            inputs.sizes[3] *= 20
            # Gemma's scales must fit its gains as they will be stored.
            smooth(stop, site, inputs, partial(best_scales, scheme=FOUR), torch.bfloat16)
            moved += not first.equal(stop.weights(site)[0])
        if stop.config.layer_norm == "gemma-rms":
            assert (gains := stop.block.self_attn_norm.weight).equal(gains.bfloat16().float())
        torch.testing.assert_close(after := stop.output(stop.activations[0]), before, atol=2e-4, rtol=0)
    assert moved >= (6 if stop.config.norm_position in ("pre", "sandwich") and family != "gpt_neox" else 2)
    model = read_model(stored, torch.device("cpu"))
    torch.testing.assert_close(model.decoder.final_norm(after), model(batch), atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_expert_s_hessian_is_of_its_own_tokens_or_else_of_the_nearest(here):
    write_published(Path("model"), "mixtral", num_local_experts=8)
    stored, ids = open_model("model"), np.random.default_rng(0).integers(4, 300, 500)
    batch = Batch(None, None, ids, ids, np.array([250, 250]), 2)
    stop = next(calibrate_blocks(stored.description, stored.weights(), [batch], torch.device("cpu")))
    seen, rare = [], set()
    stop.block.mlp_norm.register_forward_hook(lambda _, __, output: seen.append(output))
    _, *experts = stop.observe()
    scores = seen[0] @ stop.block.mlp.router.weight.T
    for number, group in enumerate(experts):
        inputs, rows = next(iter(group.values())), seen[0][(scores.topk(2).indices == number).any(1)]
        assert inputs.is_rare == (len(rows) < 128)
        if inputs.is_rare:
            rows = seen[0][(scores[:, number] - scores.sort().values[:, -2]).topk(128).indices]
        torch.testing.assert_close(inputs.hessian, rows.T @ rows / len(rows))
        rare.add(inputs.is_rare)
    assert rare == {False, True}
