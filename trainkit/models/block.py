"""The one block type: pre-norm self-attention, optional cross-attention, and a feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor, nn

from trainkit.kernels.activation import gated_activation
from trainkit.kernels.attention import Attend
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import Linear
from trainkit.kernels.norm import make_norm
from trainkit.kernels.positions import RoPE
from trainkit.specs.model import StackConfig


@dataclass(frozen=True)
class EncoderOutput:
    """The encoder's output, and how to attend to it. states: [source tokens, encoder width]."""

    states: Tensor
    attend: Attend


class Attention(nn.Module):
    """The projections around attention. How queries meet keys is up to the `attend` that is passed in."""

    def __init__(self, config: StackConfig, layer: int, key_source_width: int) -> None:
        super().__init__()
        self._layer = layer
        self._head_width = config.head_width
        query_width, key_width = config.heads * config.head_width, config.key_heads * config.head_width
        self.linear_query = Linear(config.hidden_size, query_width, bias=config.add_qkvbias)
        self.linear_keys = Linear(key_source_width, key_width, bias=config.add_qkvbias)
        self.linear_values = Linear(key_source_width, key_width, bias=config.add_qkvbias)
        self.final_linear = Linear(query_width, config.hidden_size, bias=config.add_final_linear_bias)
        self.query_norm = make_norm(config, config.head_width) if config.query_norm else None
        self.key_norm = make_norm(config, config.head_width) if config.key_norm else None

    def forward(
        self, hidden: Tensor, key_source: Tensor, attend: Attend, rope: RoPE | None, dropout: Dropout
    ) -> Tensor:
        """hidden: [tokens, hidden]. key_source: [keys, its width]. Returns [tokens, hidden]."""
        query = self._heads(self.linear_query(hidden), self.query_norm)
        key = self._heads(self.linear_keys(key_source), self.key_norm)
        value = self._heads(self.linear_values(key_source), None)
        if rope:
            query, key = rope(query), rope(key)
        attended = attend(self._layer, query, key, value, dropout)
        return self.final_linear(attended.flatten(1))

    def _heads(self, projected: Tensor, norm: nn.RMSNorm | nn.LayerNorm | None) -> Tensor:
        heads = projected.unflatten(1, (projected.shape[1] // self._head_width, self._head_width))
        if norm is None:
            return heads
        # Under autocast the projection is 16-bit while the norm's gain is not.
        return norm(heads.to(norm.weight.dtype)).to(heads.dtype)


class MLP(nn.Module):
    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        name, bias = config.mlp_activation_fn, config.add_ffnbias
        self._activation = name.removeprefix("gated-")
        self.gate_up_proj = Linear(config.hidden_size, config.transformer_ff, bias=bias)
        self.up_proj = Linear(config.hidden_size, config.transformer_ff, bias) if "gated" in name else None
        self.down_proj = Linear(config.transformer_ff, config.hidden_size, bias=bias)

    def forward(self, hidden: Tensor, dropout: Dropout) -> Tensor:
        """[tokens, hidden] -> the same."""
        gate, up = self.gate_up_proj(hidden), None if self.up_proj is None else self.up_proj(hidden)
        mask = dropout.on_activations().mask(gate, "hidden")
        return self.down_proj(gated_activation(self._activation, gate, up, mask))


class Block(nn.Module):
    def __init__(self, config: StackConfig, layer: int, memory_width: int | None) -> None:
        super().__init__()
        width = config.hidden_size
        self.self_attn_norm = make_norm(config, width)
        self.self_attn = Attention(config, layer, width)
        if memory_width is not None:
            self.context_attn_norm = make_norm(config, width)
            self.context_attn = Attention(config, layer, memory_width)
        self.mlp_norm = make_norm(config, width)
        self.mlp = MLP(config)

    def forward(
        self,
        hidden: Tensor,
        attend: Attend,
        rope: RoPE | None,
        memory: EncoderOutput | None,
        dropout: Dropout,
    ) -> Tensor:
        """[tokens, hidden] -> the same."""
        normed, own = self.self_attn_norm(hidden), dropout.at("self")
        hidden = own.added(hidden, self.self_attn(normed, normed, attend, rope, own))
        if memory is not None:
            normed, own = self.context_attn_norm(hidden), dropout.in_cross_attention()
            hidden = own.added(hidden, self.context_attn(normed, memory.states, memory.attend, None, own))
        own = dropout.at("mlp")
        return own.added(hidden, self.mlp(self.mlp_norm(hidden), own))
