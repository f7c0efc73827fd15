"""The places in a block where linear layers read one input."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainkit.specs.model import ModelSpec, StackConfig


@dataclass(frozen=True)
class Site:
    """Paths are within the `block`. Scaling `feeder`'s outputs scales this input alike, and nothing else."""

    block: str
    layers: tuple[str, ...]
    feeder: str | None

    @property
    def modules(self) -> list[str]:
        return [f"{self.block}.{each}" for each in self.layers]


def block_sites(architecture: ModelSpec, stack: str, layer: int) -> list[Site]:
    crosses = stack == "decoder" and architecture.encoder is not None
    places = _places(architecture.stacks[stack], crosses=crosses)
    return [Site(f"{stack}.layers.{layer}", layers, feeder) for layers, feeder in places]


def all_sites(architecture: ModelSpec) -> list[Site]:
    blocks = ((name, layer) for name, stack in architecture.stacks.items() for layer in range(stack.layers))
    return [site for name, layer in blocks for site in block_sites(architecture, name, layer)]


def _places(stack: StackConfig, *, crosses: bool) -> Iterator[tuple[tuple[str, ...], str | None]]:
    yield ("self_attn.linear_query", "self_attn.linear_keys", "self_attn.linear_values"), "self_attn_norm"
    yield ("self_attn.final_linear",), "self_attn.linear_values"
    if crosses:
        yield ("context_attn.linear_query",), "context_attn_norm"
        yield ("context_attn.linear_keys", "context_attn.linear_values"), None
        yield ("context_attn.final_linear",), "context_attn.linear_values"
    if "gated" in stack.mlp_activation_fn:
        yield ("mlp.gate_up_proj", "mlp.up_proj"), "mlp_norm"
        yield ("mlp.down_proj",), "mlp.up_proj"
    else:
        yield ("mlp.gate_up_proj",), "mlp_norm"
        # Of the activations, only ReLU lets a scale through.
        yield ("mlp.down_proj",), "mlp.gate_up_proj" if stack.mlp_activation_fn == "relu" else None
