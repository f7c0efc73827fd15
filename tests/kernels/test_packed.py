"""Products from packed weights, against fp64."""

import pytest
import torch

from trainkit.kernels.packed import PackedFloat, PackedHalf, PackedInt8, packs

CPU = torch.device("cpu")
needs_fbgemm = pytest.mark.skipif(not packs(torch.bfloat16, torch.float32, CPU), reason="needs FBGEMM")


@needs_fbgemm
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 1), *((torch.bfloat16, each) for each in (0, 1e-37, 1e-9, 0.1, 0.3, 1, 2e4, 1e9))],
)
def test_a_packed_weight_keeps_every_bit_but_of_the_tiniest(dtype, size):
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.logspace(0, -6, 37)[:, None]
    weight = (torch.randn(37, 21, generator=generator) * magnitudes * size).to(dtype)
    found = PackedHalf.of(weight)(torch.eye(21)).T
    largest = weight.abs().max().item()
    torch.testing.assert_close(found, weight.float(), rtol=0, atol=max(largest * 2**-24, 1e-42))
    is_usual = weight.abs() > max(largest * 2**-15, 1e-37)
    assert found[is_usual].equal(weight.float()[is_usual])


@needs_fbgemm
@pytest.mark.parametrize("shape", [(0,), (1,), (7,), (130,), (2, 3)])
def test_a_packed_product_is_in_fp32(shape):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(45, 600, generator=generator).bfloat16()
    rows, packed = torch.randn(*shape, 1200, generator=generator)[..., ::2], PackedHalf.of(weight)
    found = packed(rows)
    torch.testing.assert_close(found, (rows.double() @ weight.double().T).float(), rtol=1e-5, atol=1e-4)


@needs_fbgemm
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_shows(value):
    assert PackedHalf.of(torch.tensor([[1, value]]).half())(torch.ones(1, 2)).isnan().all()


@pytest.mark.skipif(not PackedFloat.fits(torch.empty(1024, 1024)), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(0,), (1,), (130,), (2, 3)])
def test_a_packed_fp32_product(shape):
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(45, 600, generator=generator), torch.randn(45, generator=generator)
    rows = torch.randn(*shape, 1200, generator=generator)[..., ::2]
    expected = (rows.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(PackedFloat(weight)(rows, bias), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("with_fbgemm", [pytest.param(True, marks=needs_fbgemm), False])
@pytest.mark.parametrize("shape", [(0,), (1,), (130,), (2, 3)])
def test_dynamic_int8_multiplies_each_row_s_own_integers(shape, with_fbgemm, monkeypatch):
    monkeypatch.setattr("trainkit.kernels.packed._has_fbgemm", lambda: with_fbgemm)
    generator = torch.Generator().manual_seed(0)
    # Rows of the largest codes are those whose sums would saturate.
    codes = torch.randint(-63, 64, (45, 70), generator=generator).index_fill(1, torch.arange(6), 63)
    rows = torch.randint(-127, 128, (*shape, 70), generator=generator).index_fill(-1, torch.arange(6), 127)
    off_grid = (torch.rand(rows.shape, generator=generator) * 0.8 - 0.4) * (rows.abs() < 127)
    steps, sizes = torch.logspace(-4, 0, 45)[:, None], 10 ** torch.randn(*shape, 1, generator=generator)
    found = PackedInt8(codes * steps)((rows + off_grid) * sizes)
    torch.testing.assert_close(found, (rows @ codes.T) * sizes * steps.T, rtol=1e-5, atol=0)


def test_dynamic_int8_keeps_zeros_and_shows_a_row_that_is_not_finite():
    rows, bias = torch.tensor([[0, 0], [1, torch.nan], [torch.inf, 1]]), torch.tensor([1.0, 2.0])
    found = PackedInt8(torch.tensor([[1.0, 2], [0, 0]]))(rows, bias)
    assert found[0].equal(bias) and not found[1:].isfinite().any()
