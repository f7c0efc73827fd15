"""The compiled products with quantized weights, against fp64."""

import pytest
import torch

from trainkit.kernels import weight_only
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized
from trainkit.kernels.weight_only import PackedGroups
from trainkit.specs.quantization import Scheme


def quantized(bits, group_size, inputs, dtype=torch.bfloat16, outputs=37):
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    return GroupQuantized.nearest(weight, Scheme(kind="groups", bits=bits, group_size=group_size), dtype)


def assert_product(packed, weight, *shape):
    generator = torch.Generator().manual_seed(1)
    rows = torch.randn(*shape, 2 * weight.shape[1], generator=generator)[..., ::2]
    bias = torch.randn(weight.shape[0], generator=generator)
    expected = rows.double() @ weight.to(torch.float32).double().T + bias
    torch.testing.assert_close(packed(rows, bias), expected.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("bits", "group_size", "inputs", "dtype"),
    [
        (4, 128, 384, torch.bfloat16),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (4, 64, 64, torch.bfloat16),
                (4, 32, 96, torch.float16),
                (4, 0, 48, torch.float32),
                (8, 64, 192, torch.bfloat16),
                (8, 0, 160, torch.float32),
            ]
        ),
    ],
)
def test_a_compiled_product_is_that_of_the_dequantized_weight(bits, group_size, inputs, dtype, monkeypatch):
    monkeypatch.setattr(weight_only, "_WEIGHTS_AT_ONCE", 12 * inputs)
    weight = quantized(bits, group_size, inputs, dtype)
    for shape in (0,), (1,), (5,), (7,), (1100,), (2, 1), (3, 4):
        assert_product(PackedGroups(weight), weight, *shape)
    assert not weight_only._failures


def test_without_a_compiler_the_product_is_the_same_after_one_warning(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no g++")

    monkeypatch.setattr(weight_only, "_compile", fail)
    monkeypatch.setattr(weight_only, "_compiled", weight_only._compiled.__wrapped__)
    monkeypatch.setattr(weight_only, "_failures", [])
    weight = quantized(4, 64, 128)
    for rows in 1, 20, 1:
        assert_product(PackedGroups(weight), weight, rows)
    assert caplog.text.count("no g++") == 1


def test_bitsandbytes_8_bits_are_one_group_a_row():
    weight = BnbQuantized.of(
        torch.randn(5, 22, generator=torch.Generator().manual_seed(0)), "bnb_8bit", double=False
    )
    torch.testing.assert_close(weight.as_groups().to(torch.float32), weight.to(torch.float32))
