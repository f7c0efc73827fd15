"""Estimates the numbers that the backward pass keeps. A dropout mask counts as a quarter of its tensor."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainkit.config.model import Architecture


@dataclass(frozen=True)
class Activations:
    """tokens: of a micro-batch on this rank, by stack.

    rows: that micro-batch's sequences, or None if attention keeps no weights, as without attention dropout.
    """

    architecture: Architecture
    tokens: Mapping[str, float]
    rows: float | None
    tensor_ranks: int = 1
    recomputes: frozenset[str] = frozenset()

    def kept(self, layers: Mapping[str, int]) -> float:
        """By one micro-batch, in that many layers of each stack."""
        return sum(count * self._block(name, self.recomputes) for name, count in layers.items())

    def recomputed(self) -> float:
        """What one block holds besides, while it is computed again."""
        return max(
            self._block(name, frozenset()) - self._block(name, self.recomputes) for name in self.tokens
        )

    def _block(self, name: str, recomputes: frozenset[str]) -> float:
        stack, tokens = self.architecture.stacks[name], self.tokens[name]
        if "block" in recomputes:
            return tokens * stack.hidden_size
        # The output, and but for a plain ReLU the mask and each input too.
        copies = (
            1 if stack.mlp_activation_fn == "relu" else 3.25 if "gated" in stack.mlp_activation_fn else 2.25
        )
        inner = copies * stack.transformer_ff / self.tensor_ranks
        feed_forward = tokens * (
            2 * stack.hidden_size if "ffn" in recomputes else 2.25 * stack.hidden_size + inner
        )
        sources = self.tokens if name == "decoder" else [name]
        if "mha" in recomputes:
            return feed_forward + len(sources) * 2 * tokens * stack.hidden_size
        return feed_forward + sum(self._attention(name, self.tokens[source]) for source in sources)

    def _attention(self, name: str, keys: float) -> float:
        stack, queries = self.architecture.stacks[name], self.tokens[name]
        weights = 2.25 * stack.heads * queries * keys / self.rows if self.rows else 0
        projections = 2 * stack.head_width * (stack.heads * queries + stack.key_heads * keys)
        return 2.25 * stack.hidden_size * queries + (projections + weights) / self.tensor_ranks
