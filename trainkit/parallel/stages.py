"""Partitions a transformer into pipeline stages of about equal cost, and runs one of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from torch import Tensor, nn

from trainkit.kernels.dropout import Dropout
from trainkit.models.base import Model, ModelInputs
from trainkit.models.transformer import NativeModel, Stack, encoder_output

_MAX_WEIGHTS = 1.2  # Times an even share.


@dataclass(frozen=True)
class Part:
    """The unit of partitioning: a stack's embeddings, one of its blocks, or the output layer.

    `modules` are their paths in the model. The encoder's last block includes the final norm.
    """

    stack: str
    layer: int | None
    modules: tuple[str, ...]

    @property
    def embeds(self) -> bool:
        return f"{self.stack}.embeddings" in self.modules


@dataclass(frozen=True)
class Stage:
    """`takes` and `gives` name the stacks whose states it receives, and sends on."""

    parts: Sequence[Part]
    takes: tuple[str, ...]
    gives: tuple[str, ...]

    @property
    def modules(self) -> list[str]:
        return [path for part in self.parts for path in part.modules]

    @property
    def blocks(self) -> list[str]:
        return [part.modules[0] for part in self.parts if part.layer is not None]

    def layers(self, stack: str) -> range:
        layers = [part.layer for part in self.parts if part.stack == stack and part.layer is not None]
        return range(layers[0], layers[-1] + 1) if layers else range(0)

    def run(
        self, model: NativeModel, inputs: ModelInputs, states: dict[str, Tensor], dropout: Dropout
    ) -> None:
        """Updates `states`, [tokens, hidden] for each stack, by running this stage up to the loss."""
        modules = self.modules
        for name in dict.fromkeys(part.stack for part in self.parts):
            stack: Stack = getattr(model, name)
            tokens, drop = inputs.target if name == "decoder" else inputs.source, dropout.in_stack(name)
            assert tokens
            hidden = stack.embed(tokens, drop) if f"{name}.embeddings" in modules else states[name]
            memory = encoder_output(states.get("encoder"), inputs) if name == "decoder" else None
            hidden = stack.through(self.layers(name), hidden, tokens, memory, drop)
            states[name] = stack.final_norm(hidden) if f"{name}.final_norm" in modules else hidden

    def __str__(self) -> str:
        words = []
        for stack in dict.fromkeys(part.stack for part in self.parts):
            layers = self.layers(stack)
            words += [f"{stack} embeddings"] * (f"{stack}.embeddings" in self.modules)
            words += [f"{stack} {layers[0]}" + f"-{layers[-1]}" * (len(layers) > 1)] if layers else []
        return ", ".join(words + ["output"] * ("generator" in self.modules))


def partition_stages(model: Model, count: int, context_length: int) -> list[Stage]:
    """Minimizes the highest `stage_cost`. Only a native model can be divided."""
    if not isinstance(model, NativeModel):
        paths = {module: path for path, module in model.named_modules()}
        blocks = [Part("decoder", number, (paths[each],)) for number, each in enumerate(model.blocks())]
        return [Stage([*blocks, Part("decoder", None, ("",))], (), ())]
    parts = _parts(model)
    weights = [sum(each.numel() for each in parameters_in(model, part.modules)) for part in parts]
    arithmetic = [
        0 if part.embeds else size + _attention_cost(model, part, context_length)
        for part, size in zip(parts, weights, strict=True)
    ]
    boundaries = _balanced_boundaries(weights, arithmetic, count)
    return [Stage(parts[a:b], _carried(parts, a), _carried(parts, b)) for a, b in pairwise(boundaries)]


def _parts(model: NativeModel) -> list[Part]:
    parts = []
    for name, config in model.architecture.stacks.items():
        parts.append(Part(name, None, tuple(f"{name}.{each}" for each in getattr(model, name).input_modules)))
        for layer in range(config.layers):
            norm = ["encoder.final_norm"] * (name == "encoder" and layer == config.layers - 1)
            parts.append(Part(name, layer, (f"{name}.layers.{layer}", *norm)))
    heads = ["generator", *["estimator"] * model.architecture.add_estimator]
    return [*parts, Part("decoder", None, ("decoder.final_norm", *heads))]


def parameters_in(model: nn.Module, paths: Sequence[str]) -> list[nn.Parameter]:
    return [each for path in paths for each in model.get_submodule(path).parameters()]


def _attention_cost(model: NativeModel, part: Part, context_length: int) -> int:
    """Multiplications per token. A translation's sentences are taken to be too short to count."""
    if part.layer is None or model.encoder:
        return 0
    attention = model.architecture.blocks(part.stack)[part.layer].attention
    # Under a causal mask a query sees half of the context.
    return attention.cost().per_pair // 2 * min(2 * attention.window or context_length, context_length)


def _carried(parts: Sequence[Part], boundary: int) -> tuple[str, ...]:
    """The states that cross a stage boundary. The encoder's go on until the decoder's last block."""
    begun = tuple(dict.fromkeys(part.stack for part in parts[:boundary]))
    return () if boundary == len(parts) else begun[-1:] if boundary == len(parts) - 1 else begun


def stage_cost(weights: float, arithmetic: float, count: int) -> float:
    """The larger of a stage's two shares. Memory comes first, so too many weights outweigh all else."""
    return 1 + weights if weights * count > _MAX_WEIGHTS else max(weights, arithmetic)


def _balanced_boundaries(weights: Sequence[int], arithmetic: Sequence[int], count: int) -> tuple[int, ...]:
    before = [list(accumulate(each, initial=0)) for each in (weights, arithmetic)]

    @cache
    def best(stop: int, stages: int) -> tuple[list[float], tuple[int, ...]]:
        """For the parts before `stop`: the stages' costs from the worst down, and the boundaries."""
        options = []
        for start in range(stages - 1, stop if stages > 1 else 1):
            shares, boundaries = best(start, stages - 1) if start else ([], (0,))
            held, computed = ((each[stop] - each[start]) / max(1, each[-1]) for each in before)
            costs = sorted([*shares, stage_cost(held, computed, count)], reverse=True)
            options.append((costs, (*boundaries, stop)))
        return min(options)

    return best(len(weights), count)[1]


def holders_of(model: Model, stages: Sequence[Stage], ranks: int) -> dict[str, list[int]]:
    """The pipeline ranks that hold each parameter. Only a tied one has several."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    holders: dict[str, set[int]] = {name: set() for name in names.values()}
    for number, stage in enumerate(stages):
        for parameter in parameters_in(model, stage.modules):
            holders[names[parameter]].add(number % ranks)
    return {name: sorted(each) for name, each in holders.items()}


def keep_only(model: NativeModel, stages: Sequence[Stage], local: Sequence[Stage]) -> None:
    """Removes the modules of all but the `local` stages from `model`. Blocks keep their numbers."""
    for path in (path for stage in stages if stage not in local for path in stage.modules):
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, None)
