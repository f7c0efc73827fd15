"""The transformer block: pre-norm self-attention, optional cross-attention, and a feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor, nn

from trainkit.kernels.activation import gated_activation
from trainkit.kernels.attention import Attend
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import Linear
from trainkit.kernels.norm import make_norm
from trainkit.kernels.positions import RoPE
from trainkit.specs.block import AttentionSpec, BlockSpec, MLPSpec


@dataclass(frozen=True)
class EncoderOutput:
    """The encoder's output, and how to attend to it. states: [source tokens, encoder width]."""

    states: Tensor
    attend: Attend


class Attention(nn.Module):
    """The projections around attention. How queries meet keys is up to the `attend` that is passed in."""

    def __init__(self, spec: AttentionSpec, layer: int) -> None:
        super().__init__()
        self._layer = layer
        self._head_dim = spec.head_dim
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.linear_query = Linear(spec.width, queries, bias=spec.qkv_bias)
        self.linear_keys = Linear(spec.encoder_width or spec.width, keys, bias=spec.qkv_bias)
        self.linear_values = Linear(spec.encoder_width or spec.width, keys, bias=spec.qkv_bias)
        self.final_linear = Linear(queries, spec.width, bias=spec.output_bias)
        self.query_norm = make_norm(spec.query_norm) if spec.query_norm else None
        self.key_norm = make_norm(spec.key_norm) if spec.key_norm else None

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
        heads = projected.unflatten(1, (projected.shape[1] // self._head_dim, self._head_dim))
        if norm is None:
            return heads
        # Under autocast the projection is 16-bit while the norm's gain is not.
        return norm(heads.to(norm.weight.dtype)).to(heads.dtype)


class MLP(nn.Module):
    def __init__(self, spec: MLPSpec) -> None:
        super().__init__()
        self._activation = spec.activation
        self.gate_up_proj = Linear(spec.width, spec.inner_width, bias=spec.bias)
        self.up_proj = Linear(spec.width, spec.inner_width, bias=spec.bias) if spec.gated else None
        self.down_proj = Linear(spec.inner_width, spec.width, bias=spec.bias)

    def forward(self, hidden: Tensor, dropout: Dropout) -> Tensor:
        """[tokens, hidden] -> the same."""
        gate, up = self.gate_up_proj(hidden), None if self.up_proj is None else self.up_proj(hidden)
        mask = dropout.on_activations().mask(gate, "hidden")
        return self.down_proj(gated_activation(gate, up, self._activation, mask))


class Block(nn.Module):
    def __init__(self, spec: BlockSpec, layer: int) -> None:
        super().__init__()
        self.spec = spec
        self.self_attn_norm = make_norm(spec.norm)
        self.self_attn = Attention(spec.attention, layer)
        if spec.cross_attention:
            self.context_attn_norm = make_norm(spec.norm)
            self.context_attn = Attention(spec.cross_attention, layer)
        self.mlp_norm = make_norm(spec.norm)
        self.mlp = MLP(spec.ffn)

    def forward(
        self,
        hidden: Tensor,
        attend: Attend,
        rope: RoPE | None,
        encoded: EncoderOutput | None,
        dropout: Dropout,
    ) -> Tensor:
        """[tokens, hidden] -> the same."""
        normed, drop = self.self_attn_norm(hidden), dropout.at("self")
        hidden = drop.added(hidden, self.self_attn(normed, normed, attend, rope, drop))
        if encoded is not None:
            normed, drop = self.context_attn_norm(hidden), dropout.at("context", keys="source")
            hidden = drop.added(hidden, self.context_attn(normed, encoded.states, encoded.attend, None, drop))
        drop = dropout.at("mlp")
        return drop.added(hidden, self.mlp(self.mlp_norm(hidden), drop))
