"""Which of a model's blocks have experts, and how much of them a token uses."""

from trainkit.specs.block import MoESpec
from trainkit.specs.model import ModelSpec


def expert_layers(architecture: ModelSpec) -> dict[str, MoESpec]:
    """By their blocks' paths, in the model's order."""
    return {
        f"{stack}.layers.{layer}": block.ffn
        for stack in architecture.stacks
        for layer, block in enumerate(architecture.blocks(stack))
        if isinstance(block.ffn, MoESpec)
    }


def active_share(architecture: ModelSpec, path: str) -> float:
    """The share of tokens that use the module or parameter at `path`, if the load is even."""
    if ".mlp.experts." not in path or path.partition(".")[0] not in architecture.stacks:
        return 1.0
    stack = architecture.stacks[path.partition(".")[0]]
    return stack.num_experts_per_tok / stack.num_experts
