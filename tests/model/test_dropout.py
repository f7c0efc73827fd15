import pytest
import torch

from trainkit.model.activation import activated
from trainkit.model.dropout import Dropout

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
    fused = activated(name, gate, up if is_gated else None, dropout.mask(gate, "hidden"))
    torch.testing.assert_close(fused, dropout(plain, "hidden"))
    torch.testing.assert_close(dropout.added(up, gate), up + dropout(gate, "output"))
