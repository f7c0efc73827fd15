import math

import pytest
import torch

from tests.padded import random_model
from tests.support import initialise

WEIGHT, BIAS = "decoder.layers.0.mlp.gate_up_proj.weight", "decoder.layers.0.mlp.gate_up_proj.bias"


def weights(method, spread, seed=1, **keys):
    model = random_model(torch.float32, hidden_size=128, transformer_ff=512, add_ffnbias=True, **keys)
    initialise(model, method, spread, seed)
    return {name: each.detach() for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("method", "spread", "deviation", "is_bounded"),
    [
        ("uniform", 0.2, 0.2 / math.sqrt(3), True),
        ("normal", 0.02, 0.02, False),
        ("xavier_uniform", 5.0, math.sqrt(2 / (128 + 512)), True),
        ("uniform", 0, 1 / math.sqrt(3 * 128), True),
        ("normal", 0, 1 / math.sqrt(3 * 128), True),
    ],
)
def test_each_method_has_its_distribution(method, spread, deviation, is_bounded):
    drawn = weights(method, spread)
    assert drawn[WEIGHT].std().item() == pytest.approx(deviation, rel=0.02)
    assert (drawn[WEIGHT].abs().max() <= deviation * math.sqrt(3) * 1.0001) == is_bounded
    assert drawn[BIAS].any() == (method != "xavier_uniform")
    assert (drawn["decoder.final_norm.weight"] == 1).all()
    assert not drawn["decoder.final_norm.bias"].any()


def test_a_weight_depends_on_the_seed_and_its_name_alone():
    first = weights("normal", 0.1)
    assert first[WEIGHT].equal(weights("normal", 0.1, layers=1, architecture="transformer_lm")[WEIGHT])
    assert not first[WEIGHT].equal(weights("normal", 0.1, seed=2)[WEIGHT])
    assert not first[WEIGHT].equal(first[WEIGHT.replace(".0.", ".1.")])
