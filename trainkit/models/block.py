"""The transformer block: self-attention, optional cross-attention, and a feed-forward layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from trainkit.kernels.attention import Attend
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import Linear
from trainkit.kernels.norm import make_norm
from trainkit.kernels.positions import RoPE
from trainkit.models.mlp import MLP
from trainkit.models.moe import MoE
from trainkit.specs.block import AttentionSpec, BlockSpec, MoESpec


@dataclass(frozen=True)
class EncoderOutput:
    """The encoder's output, and how to attend to it. states: [source tokens, encoder width]."""

    states: Tensor
    attend: Attend


class Attention(nn.Module):
    """The projections around attention. How queries meet keys is up to the `attend` that is passed in.

    For inference, `fused` may take the place of self-attention's first three projections.
    """

    fused: Callable[[Tensor], Tensor] | None = None

    def __init__(self, spec: AttentionSpec, layer: int) -> None:
        super().__init__()
        self._layer = layer
        self._spec = spec
        # Every attention kernel scales by 1 / sqrt(head_dim), and the queries make up the difference.
        self._query_scale = spec.scale * spec.head_dim**0.5 if spec.scale else 1.0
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
        spec = self._spec
        if self.fused and spec.query_norm is None and spec.key_norm is None:
            counts = spec.heads + spec.kv_heads, spec.kv_heads
            rotated, value = self._heads(self.fused(hidden), None).split_with_sizes(counts, 1)
            query, key = (rope(rotated) if rope else rotated).split_with_sizes((spec.heads, spec.kv_heads), 1)
        else:
            query, key, value = self._projections(hidden, key_source)
            query, key = self._heads(query, self.query_norm), self._heads(key, self.key_norm)
            value = self._heads(value, None)
            query, key = (rope(query), rope(key)) if rope else (query, key)
        if rope and rope.query_scales is not None:
            query = (query * rope.query_scales).to(query.dtype)
        if self._query_scale != 1:
            query = query * self._query_scale
        attended = attend(self._layer, query, key, value, dropout)
        return self.final_linear(attended.flatten(1))

    def _projections(self, hidden: Tensor, key_source: Tensor) -> Sequence[Tensor]:
        if self.fused is None:
            return self.linear_query(hidden), self.linear_keys(key_source), self.linear_values(key_source)
        spec = self._spec
        sizes = [each * spec.head_dim for each in (spec.heads, spec.kv_heads, spec.kv_heads)]
        return self.fused(hidden).split_with_sizes(sizes, 1)

    def _heads(self, projected: Tensor, norm: nn.RMSNorm | nn.LayerNorm | None) -> Tensor:
        """[tokens, heads x head width] -> [tokens, heads, head width]"""
        spec, shape = self._spec, (projected.shape[1] // self._spec.head_dim, self._spec.head_dim)
        heads = projected.view(projected.shape[0], *shape)
        if norm is not None:
            # Under autocast the projection is 16-bit while the norm's gain is not.
            wide = (projected if spec.norms_span_heads else heads).to(norm.weight.dtype)
            heads = norm(wide).to(heads.dtype).view_as(heads)
        return heads.clamp(-spec.clip, spec.clip) if spec.clip else heads


class Block(nn.Module):
    self_attn: Attention
    context_attn: Attention
    mlp: MLP | MoE

    def __init__(self, spec: BlockSpec, layer: int) -> None:
        super().__init__()
        self.spec = spec
        self._norms = {path: spec.norms(path) for path in spec.layers}
        layers: dict[str, nn.Module] = {"self_attn": Attention(spec.attention, layer)}
        if spec.cross_attention:
            layers["context_attn"] = Attention(spec.cross_attention, layer)
        layers["mlp"] = MoE(spec.ffn) if isinstance(spec.ffn, MoESpec) else MLP(spec.ffn)
        for path, module in layers.items():
            before, *after = self._norms[path]
            for name in filter(None, (before, path, *after)):
                self.add_module(name, module if name == path else make_norm(spec.norm))

    def forward(
        self,
        hidden: Tensor,
        attend: Attend,
        rope: RoPE | None,
        encoded: EncoderOutput | None,
        dropout: Dropout,
    ) -> Tensor:
        """[tokens, hidden] -> the same."""
        shared = hidden if self.spec.is_parallel else None
        normed, drop = self._input("self_attn", hidden, shared), dropout.at("self")
        hidden = self._add("self_attn", hidden, self.self_attn(normed, normed, attend, rope, drop), drop)
        if encoded is not None:
            normed, drop = self._input("context_attn", hidden, shared), dropout.at("context", keys="source")
            attended = self.context_attn(normed, encoded.states, encoded.attend, None, drop)
            hidden = self._add("context_attn", hidden, attended, drop)
        drop = dropout.at("mlp")
        return self._add("mlp", hidden, self.mlp(self._input("mlp", hidden, shared), drop), drop)

    def _input(self, path: str, hidden: Tensor, shared: Tensor | None) -> Tensor:
        """What a sublayer reads. `shared` is the input of a parallel block."""
        before, read = self._norms[path][0], hidden if shared is None else shared
        return getattr(self, before)(read) if before else read

    def _add(self, path: str, hidden: Tensor, output: Tensor, dropout: Dropout) -> Tensor:
        """The residual stream after a sublayer's `output` has joined it."""
        _, on_output, on_sum = self._norms[path]
        if on_output:
            output = getattr(self, on_output)(output.to(hidden.dtype))
        if self.spec.residual_scale != 1:
            output = output * self.spec.residual_scale
        hidden = dropout.added(hidden, output)
        return getattr(self, on_sum)(hidden) if on_sum else hidden
