import pytest
import torch

from tests.padded import random_model
from trainkit.config.sections.model import ModelConfig
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.positions import RoPE
from trainkit.models.base import StackInputs
from trainkit.specs.rope import RopeConfig


@pytest.mark.parametrize("encoding", ["SinusoidalInterleaved", "SinusoidalConcat"])
def test_a_shift_moves_every_position(encoding):
    def embedded(start, **keys):
        stack = random_model(position_encoding_type=encoding, **keys).decoder
        return stack.embed(StackInputs(torch.arange(5), torch.arange(5) + start, None, None), Dropout())

    assert embedded(0, embeddings={"position_shift": 2}).equal(embedded(2))
    assert not embedded(0).equal(embedded(2))


def test_a_shift_of_rotary_positions_is_refused():
    with pytest.raises(ValueError, match="position_shift: works with sinusoidal and learned positions only"):
        ModelConfig(position_encoding_type="Rotary", position_shift=2)


def test_keys_of_another_scaling_are_noticed():
    keys = {"beta_fast": 16, "low_freq_factor": 2, "original_max_position_embeddings": 64}
    for kind, idle in {"yarn": ["low_freq_factor"], "llama3": ["beta_fast"]}.items():
        assert [diagnostic.key for diagnostic in RopeConfig(scaling_type=kind, **keys).warnings()] == idle


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_without_a_gradient_rotates_alike(interleaved):
    generator = torch.Generator().manual_seed(0)
    heads, angles = (
        torch.randn(5, 4, 8, generator=generator)[:, :3],
        torch.randn(5, 1, 4, generator=generator),
    )
    rope = RoPE(angles.cos(), angles.sin(), interleaved)
    expected = rope(heads)
    with torch.no_grad():
        assert rope(heads).equal(expected)
