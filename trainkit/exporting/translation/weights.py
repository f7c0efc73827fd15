"""Rewrites a model's weights so that a family of BART's kind computes the same function."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trainkit.exporting.translation.shape import M2M100, MARIAN, NORM_EPS, Target
from trainkit.exporting.translation.tokens import TokenTable
from trainkit.families.bart import BART
from trainkit.formats.weights import Weights, canonical_name
from trainkit.kernels.positions import sinusoids
from trainkit.specs.model import ModelSpec

_BANNED_LOGIT = -1e4  # Within fp16's range.
_WRITE_TO_STREAM = ("final_linear", "down_proj")


@dataclass(frozen=True)
class Rewriter:
    """`positions` is the number of them that the export has."""

    architecture: ModelSpec
    weights: Weights
    target: Target
    table: TokenTable
    positions: int

    @property
    def scales_embeddings(self) -> bool:
        """Whether the export multiplies them by sqrt(hidden_size)."""
        return self.target == M2M100 or self.architecture.embedding_scale("decoder") != 1

    @property
    def shares_embeddings(self) -> bool:
        is_alike = self._embedding_factor("encoder") == self._embedding_factor("decoder")
        return self.architecture.share_embeddings and is_alike

    @property
    def is_tied(self) -> bool:
        """transformers ties all three uses of the table, or none."""
        return self.shares_embeddings and self.architecture.share_decoder_embeddings

    def tensors(self) -> dict[str, Tensor]:
        """In fp32, by transformers' names."""
        return {name: each.contiguous() for name, each in (*self._outer(), *self._inner())}

    def _outer(self) -> Iterator[tuple[str, Tensor]]:
        if self.shares_embeddings or self.target != MARIAN:
            yield "model.shared.weight", self._embeddings("encoder")
        for stack in self.architecture.stacks:
            if not self.is_tied:
                yield f"model.{stack}.embed_tokens.weight", self._embeddings(stack)
            if self.target.first_position is not None:
                yield f"model.{stack}.embed_positions.weight", self._positions(stack)
        if not self.is_tied:
            yield "lm_head.weight", self._by_token("generator.weight", "decoder")[:, self._channels]
        if self.target != M2M100:
            yield "final_logits_bias", self._logits_bias()

    def _inner(self) -> Iterator[tuple[str, Tensor]]:
        for linear, rewrite in ((False, self._norm), (True, self._linear)):
            for each in BART.weight_maps(self.architecture, linear=linear):
                if not each.native[0].endswith(("embeddings", "generator")):
                    for kind in ("weight", "bias"):
                        yield each.tensor_name(kind), rewrite(each.native[0], kind)

    def _read(self, name: str) -> Tensor:
        """A bias that the model lacks is zero."""
        known, stored = self.weights.meta_tensors, canonical_name(self.architecture, name)
        if stored in known:
            return self.weights.read(stored).float()
        weight = canonical_name(self.architecture, f"{name.removesuffix('.bias')}.weight")
        return torch.zeros(len(known[weight]))

    @cached_property
    def _channels(self) -> Tensor:
        """The residual stream's order. Marian and Pegasus have all sines first, and then all cosines."""
        channels = torch.arange(self.architecture.decoder.hidden_size)
        if self.architecture.position_encoding_type != "SinusoidalInterleaved":
            return channels
        return torch.cat([channels[::2], channels[1::2]])

    def _stream_scale(self, stack: str) -> float:
        """Multiplies the residual stream. A norm gives the same if its eps grows by the square of that."""
        return (NORM_EPS / self.architecture.stacks[stack].norm_eps) ** 0.5

    def _embedding_factor(self, stack: str) -> float:
        theirs = self.architecture.decoder.hidden_size**0.5 if self.scales_embeddings else 1.0
        return self.architecture.embedding_scale(stack) / theirs * self._stream_scale(stack)

    def _by_token(self, name: str, stack: str) -> Tensor:
        return self._read(name)[self.table.source_rows if stack == "encoder" else self.table.target_rows]

    def _embeddings(self, stack: str) -> Tensor:
        table = self._by_token(f"{stack}.embeddings.weight", stack)
        return table[:, self._channels] * self._embedding_factor(stack)

    def _positions(self, stack: str) -> Tensor:
        encoding, width = self.architecture.position_encoding_type, len(self._channels)
        places = torch.arange(self.positions) + self.architecture.position_shift
        if encoding == "Learned":
            table = self._read(f"{stack}.position_embeddings.weight")[places]
        else:
            table = sinusoids(places, width, encoding)
        unused = torch.zeros(self.target.first_position or 0, width)
        return torch.cat([unused, table[:, self._channels] * self._stream_scale(stack)])

    def _logits_bias(self) -> Tensor:
        bias = self._by_token("generator.bias", "decoder")
        bias[self.table.not_in_target] = _BANNED_LOGIT
        return bias[None]

    def _norm(self, module: str, kind: str) -> Tensor:
        decoder, scale = self.architecture.decoder, 1.0
        last = "final_norm" if decoder.has_final_norm else f"layers.{decoder.layers - 1}.mlp_norm"
        if module == f"decoder.{last}":
            # It feeds only the output layer, which if tied has been scaled with the embeddings.
            scale = self.architecture.logit_scale / (self._embedding_factor("decoder") if self.is_tied else 1)
        elif module.endswith("embedding_norm"):
            scale = self._stream_scale(module.partition(".")[0])
        return self._read(f"{module}.{kind}")[self._channels] * scale

    def _linear(self, module: str, kind: str) -> Tensor:
        stack, *_, role = module.split(".")
        config, tensor = self.architecture.stacks[stack], self._read(f"{module}.{kind}")
        if role in _WRITE_TO_STREAM:
            return tensor[self._channels] * (config.residual_scale * self._stream_scale(stack))
        if role == "linear_query" and config.attention_scale:
            tensor = tensor * (config.attention_scale * config.head_width**0.5)
        if role in ("linear_keys", "linear_values"):
            heads = tensor.unflatten(0, (config.key_heads, -1))
            tensor = heads.repeat_interleave(config.heads // config.key_heads, 0).flatten(0, 1)
        return tensor[:, self._channels] if kind == "weight" else tensor
