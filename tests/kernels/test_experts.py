"""The experts' kernels, with their matrices' gradients, and the dropout of rows."""

from dataclasses import replace

import pytest
import torch

from tests.allocations import Allocations
from tests.fake_cuda import CUDA, fake_cuda
from trainkit.kernels import experts as kernels
from trainkit.kernels.device import allocate
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.experts import DOWN, GATE, UP, ExpertLinear, Routing, routed_experts
from trainkit.kernels.row_dropout import RowDropout
from trainkit.models.moe import Balance, MoE
from trainkit.specs.block import MLPSpec, MoESpec


def expert_call(draw, dtype, *, rank=0, is_gated=True, tokens=15, top_k=2):
    """Of five experts, the third is idle. With a `rank`, their own weights are frozen."""

    def layer(outputs, inputs):
        weight = (draw(outputs, inputs).detach() / inputs**0.5).requires_grad_(not rank)
        if not rank:
            return ExpertLinear(weight)
        return ExpertLinear(weight, draw(rank, inputs), draw(outputs, rank), 0.05, 0.25)

    shapes = {GATE: (24, 16), **({UP: (24, 16)} if is_gated else {}), DOWN: (16, 24)}
    experts = [{name: layer(*shape) for name, shape in shapes.items()} for _ in range(5)]
    chosen = draw(tokens, 4).topk(top_k).indices
    taken, order = (chosen + (chosen > 1)).flatten().sort(stable=True)
    dropout = RowDropout.of(Dropout(0.25, path=(1,)), order // top_k, taken, 5)
    routing = Routing(order, taken.bincount(minlength=5), dropout)
    return draw(tokens, 16, dtype=dtype), draw(tokens, top_k), routing, experts, "silu"


def drawing(wide=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=wide: torch.randn(shape, generator=generator).to(dtype).requires_grad_()


@pytest.mark.parametrize("options", [{}, {"rank": 8}, {"is_gated": False}, {"tokens": 0}], ids=str)
@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [(kernels._one_by_one, torch.float64, 1e-12), (kernels._grouped, torch.bfloat16, 0.03)],
    ids=["one by one", "grouped"],
)
def test_every_gradient_equals_the_reference_s(kernel, dtype, tolerance, options):
    draw = drawing(torch.promote_types(dtype, torch.float32))
    hidden, weights, _, experts, _ = call = expert_call(draw, dtype, **options)
    assert kernels.can_group(torch.bfloat16, experts)
    inputs, seed = [hidden, weights, *kernels._trained(experts)], draw(*hidden.shape, dtype=dtype)
    found, expected = (
        [each, *torch.autograd.grad(each, inputs, seed)]
        for each in (kernel(*call), routed_experts.reference(*call))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() <= tolerance * theirs.norm()


def test_experts_that_differ_or_are_not_aligned_are_not_grouped():
    plain, adapted, narrow = (expert_call(drawing(), torch.bfloat16, rank=each)[3] for each in (0, 8, 4))
    assert not any(kernels.can_group(torch.bfloat16, each) for each in (plain + adapted, narrow))
    assert not kernels.can_group(torch.float16, plain)


def test_on_cuda_in_bf16_the_layer_never_waits_for_the_device():
    with torch.device("meta"):
        layer = MoE(MoESpec(MLPSpec(16, 24, "silu", gated=True, bias=False), 5, 2, renormalizes=True))
    with fake_cuda() as gpu:
        allocate(layer, CUDA, torch.float32)
        for each in layer.parameters():
            each.detach().normal_()
        layer.balance, hidden = Balance(torch.ones(5, device=CUDA)), torch.randn(9, 16, device=CUDA)
        gpu.reset()
        with torch.autocast("cuda", torch.bfloat16):
            output = layer(hidden, Dropout(0.1, path=(1,)))
        output.sum().backward()
    assert gpu.waits == [] and all(each.grad is not None for each in layer.parameters())


def test_only_the_first_layers_outputs_are_saved():
    hidden, weights, routing, experts, name = expert_call(drawing(), torch.float32, tokens=500, top_k=4)
    with Allocations() as allocations:
        allocations.leave_out(
            [hidden, weights, routing.order, routing.dropout.seeds, *kernels._trained(experts)]
        )
        output = routed_experts(hidden, weights, routing, experts, name)
    assert allocations.alive - output.nbytes == 500 * 4 * 2 * 24 * 4


def test_a_row_s_mask_follows_its_seed_and_a_shard_takes_its_columns():
    tokens, experts = torch.arange(600) // 3, torch.arange(600) % 3
    dropout, like = RowDropout.of(Dropout(0.3, path=(7, 1)), tokens, experts, 3), torch.empty(600, 42)
    keep = dropout.mask(like, "hidden").keep
    assert keep.float().mean() == pytest.approx(0.7, abs=0.01) and len(keep.unique(dim=0)) == 600
    assert (keep.float().T.corrcoef() - torch.eye(42)).abs().max() < 0.17
    assert replace(dropout, seeds=dropout.seeds.flip(0)).mask(like, "hidden").keep.equal(keep.flip(0))
    assert replace(dropout, shard=1).mask(like[:, :21], "hidden").keep.equal(keep[:, 21:])
    later = RowDropout.of(Dropout(0.3, path=(7, 2)), tokens, experts, 3)
    for other in (later.mask(like, "hidden"), dropout.mask(like, "up_proj adapter")):
        assert (other.keep == keep).float().mean() == pytest.approx(0.58, abs=0.015)
