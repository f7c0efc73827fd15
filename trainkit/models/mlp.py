"""The feed-forward layer."""

from collections.abc import Callable

from torch import Tensor, nn

from trainkit.kernels.activation import gated_activation, recomputable
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import Linear
from trainkit.specs.block import MLPSpec


class MLP(nn.Module):
    """For inference, `fused` may take the place of the gate and up projections."""

    fused: Callable[[Tensor], Tensor] | None = None

    def __init__(self, spec: MLPSpec) -> None:
        super().__init__()
        self._activation = spec.activation
        self.gate_up_proj = Linear(spec.width, spec.inner_width, bias=spec.bias)
        self.up_proj = Linear(spec.width, spec.inner_width, bias=spec.bias) if spec.gated else None
        self.down_proj = Linear(spec.inner_width, spec.width, bias=spec.bias)

    def forward(self, hidden: Tensor, dropout: Dropout) -> Tensor:
        """[tokens, hidden] -> the same."""
        up: Tensor | None
        if self.fused:
            gate, up = self.fused(hidden).chunk(2, 1)
        else:
            gate, up = self.gate_up_proj(hidden), None if self.up_proj is None else self.up_proj(hidden)
        mask = dropout.on_activations().mask(gate, "hidden")
        inner = gated_activation(gate, up, self._activation, mask)
        if inner.requires_grad and getattr(self.down_proj, "recomputes_input", False):
            # An adapter's small gradient is not worth keeping the widest tensor of the block for.
            return self.down_proj(inner, recomputable(gate, up, self._activation, mask))
        return self.down_proj(inner)
