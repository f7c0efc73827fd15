"""Muon against torch's own, and against what its iteration does to singular values."""

import pytest
import torch

from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.kernels.linear import matmul_nt
from trainkit.optim.muon import MatrixWork, newton_schulz
from trainkit.optim.optimizer import Optimizer

MATRICES = {"decoder.layers.0.up.weight": (48, 16), "layers.11.down.weight": (16, 48)}
OTHERS = {"decoder.embeddings.weight": (20, 16), "generator.weight": (20, 16), "layers.0.norm.weight": (16,)}
RATES = (0.05, 0.02, 0.0, 0.03)


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in (MATRICES | OTHERS).items()}


def by_singular_values(matrix, iterations):
    left, values, right = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(iterations):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("iterations", [1, 4, 5])
@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (32, 32), (40, 30), (130, 520), (520, 130)])
def test_the_iteration_is_a_polynomial_of_the_singular_values(shape, iterations):
    # As a gradient's do, the singular values span several orders of magnitude.
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    matrix = left * torch.logspace(0, -5, min(shape)) @ right
    expected = by_singular_values(matrix, iterations)
    found = newton_schulz(matrix, iterations, torch.float32, matmul_nt)
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_no_gradient_is_no_direction():
    assert not newton_schulz(torch.zeros(4, 16), 5, torch.float32).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_block_matrices_follow_torch_s_muon_and_the_rest_its_adamw(dtype):
    ours, theirs = drawn(0), drawn(0)
    config = OptimizerConfig(optim="muon", muon_momentum=0.7, muon_iterations=4, weight_decay=0.3)
    optimizer = Optimizer(ours, config, work=MatrixWork(dtype=dtype))
    *tables, gain = (theirs[name] for name in OTHERS)
    matrices, muon = [theirs[name] for name in MATRICES], {"momentum": 0.7, "ns_steps": 4}
    optimizers = (
        torch.optim.Muon(matrices, weight_decay=0.3, adjust_lr_fn="match_rms_adamw", **muon),
        torch.optim.AdamW([{"params": tables}, {"params": [gain], "weight_decay": 0}], weight_decay=0.3),
    )
    for step, rate in enumerate(RATES, start=1):
        for name, gradient in drawn(step).items():
            ours[name].grad, theirs[name].grad = gradient.clone(), gradient / 2
        optimizer.step(rate, gradient_scale=0.5)
        for each in optimizers:
            for group in each.param_groups:
                group["lr"] = rate
            each.step()
    for name, first in drawn(0).items():
        # torch's computes in bf16.
        share = 0.02 if name in MATRICES else 1e-5
        assert (ours[name] - theirs[name]).norm() < share * (theirs[name] - first).norm()
