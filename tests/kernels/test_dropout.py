import numpy as np
import pytest
import torch

from trainkit.kernels.activation import gated_activation
from trainkit.kernels.dropout import Dropout, MaskStream

ONES = torch.ones(499, 401)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_it_drops_its_share_and_keeps_the_mean(rate):
    dropped = Dropout(rate, path=(1,))(ONES, "site")
    assert (dropped == 0).float().mean().item() == pytest.approx(rate, abs=0.004)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)


def test_a_mask_depends_on_its_path_alone():
    dropout = Dropout(0.5, path=(1, 2))
    first = dropout(ONES, "a")
    torch.manual_seed(123)
    assert dropout(ONES, "a").equal(first)
    for other in (dropout(ONES, "b"), dropout.at(0)(ONES, "a"), Dropout(0.5, path=(1, 3))(ONES, "a")):
        assert (other == first).float().mean().item() == pytest.approx(0.5, abs=0.01)


def test_decisions_are_independent_of_their_neighbours_and_of_other_blocks():
    signs = MaskStream((1,), 0.5, 2**22, torch.device("cpu")).read(0, 2**22).double() * 2 - 1
    for lag in (1, 2, 3, 64, 512, 2**15, 2**16, 2**17):
        assert abs((signs[lag:] * signs[:-lag]).mean()) < 4 / 2**11
    # Sums of 256 vary as those of coins do.
    assert signs.view(-1, 256).sum(1).var() == pytest.approx(256, rel=0.04)


def test_the_two_rates_are_apart():
    assert Dropout(rate=0.5).on_attention(ONES) is ONES
    assert Dropout(attention_rate=0.5)(ONES, "site") is ONES
    assert (Dropout(attention_rate=0.5).on_attention(ONES) == 0).any()


@pytest.mark.parametrize("name", ["relu", "silu"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_the_fused_operations_drop_as_plain_dropout_does(name, is_gated):
    dropout, generator = Dropout(0.3, path=(1,)), torch.Generator().manual_seed(0)
    gate, up = torch.randn(2, 9, 7, generator=generator)
    plain = getattr(torch.nn.functional, name)(gate) * (up if is_gated else 1)
    fused = gated_activation(gate, up if is_gated else None, name, dropout.mask(gate, "hidden"))
    torch.testing.assert_close(fused, dropout(plain, "hidden"))
    torch.testing.assert_close(dropout.added(up, gate), up + dropout(gate, "output"))


@pytest.mark.parametrize(("start", "stop"), [(0, 7), (5, 6), (13, 999), (998, 1001), (8, 8)])
def test_any_stretch_of_a_mask_can_be_read_alone(start, stop):
    stream = MaskStream((1,), 0.5, 1001, torch.device("cpu"))
    assert stream.read(start, stop).equal(stream.read(0, 1001)[start:stop])


def test_rows_near_and_far_can_be_read_alone():
    stream, numbers = MaskStream((1,), 0.5, 900 * 1001, torch.device("cpu")), np.array([1, 2, 5, 600, 899])
    assert stream.rows(numbers, (7, 143)).equal(stream.read(0, stream.size).view(900, 7, 143)[numbers])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu_a_stretch_across_blocks_is_that_of_the_whole():
    stream = MaskStream((1,), 0.25, 2**25 + 11, torch.device("cuda"))
    whole = stream.read(0, stream.size)
    assert whole.float().mean().item() == pytest.approx(0.75, abs=1e-3)
    assert stream.read(2**24 - 5, 2**25 + 3).equal(whole[2**24 - 5 : 2**25 + 3])
