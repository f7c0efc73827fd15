"""Each kernel gives its reference's result, forward and backward. `check-gpu` runs the cuda ones."""

import numpy as np
import pytest
import torch

import trainkit.models.transformer  # noqa: F401  It imports every operation.
from tests.kernels.test_experts import expert_call
from trainkit.kernels import linear
from trainkit.kernels.attention import PackedAttention
from trainkit.kernels.dispatch import OPS
from trainkit.kernels.dropout import Dropout

LENGTHS = np.array([5, 1, 9])


def _activations(draw, device):
    for name, is_gated in [("relu", False), ("gelu", False), ("gelu-tanh", False), ("silu", True)]:
        yield draw(15, 8), draw(15, 8) if is_gated else None, name, Dropout(0.25).mask(draw(15, 8), "hidden")


def _attentions(draw, device):
    for window in (0, 3):
        sequences = PackedAttention(LENGTHS, LENGTHS, device, causal=True, window=window)
        yield *(draw(15, heads, 16, dtype=torch.float16) for heads in (4, 2, 2)), sequences, Dropout()


# Each operation's calls. A kernel is tried on those that its `when` accepts.
CALLS = {
    "linear": lambda draw, _: [(draw(256, 128), draw(128, 128), bias) for bias in (None, draw(128))],
    "rms_norm": lambda draw, _: [(draw(15, 8), draw(8), 1e-5), (draw(15, 2, 8), draw(8), 0.1)],
    "apply_rope": lambda draw, _: [
        (draw(15, 2, 8), draw(15, 1, half).detach(), draw(15, 1, half).detach(), interleaved)
        for half, interleaved in [(4, False), (3, True)]
    ],
    "gated_activation": _activations,
    "packed_attention": _attentions,
    "routed_experts": lambda draw, _: [expert_call(draw, each) for each in (torch.float32, torch.bfloat16)],
}
KERNELS = [
    pytest.param(name, device or "cpu", fits, kernel, id=f"{device or 'any'}{kernel.__name__}")
    for name, op in OPS.items()
    for device, fits, kernel in op.kernels
]


@pytest.mark.parametrize(("name", "device", "fits", "kernel"), KERNELS)
def test_a_kernel_equals_its_reference(monkeypatch, name, device, fits, kernel):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"needs a {device} device")
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: True)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    calls = [each for each in CALLS[name](draw, torch.device(device)) if fits(*each)]
    if not calls:
        pytest.skip("this machine does not take the kernel")
    for call in calls:
        inputs = [each for each in call if isinstance(each, torch.Tensor) and each.requires_grad]
        outputs = kernel(*call), OPS[name].reference(*call)
        seed = draw(*outputs[0].shape, dtype=outputs[0].dtype)
        found, expected = ([each, *torch.autograd.grad(each, inputs, seed)] for each in outputs)
        tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 0.1}[seed.dtype]
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
