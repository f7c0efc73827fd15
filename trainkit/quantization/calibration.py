"""Carries calibration batches through a model, with one block in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from trainkit.adapters import LoraEmbedding
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.weights import Weights, canonical_name, is_finite
from trainkit.models.base import NO_DROPOUT, StackInputs
from trainkit.models.block import EncoderOutput
from trainkit.models.transformer import NativeModel, Stack, encoder_output
from trainkit.records import Batch
from trainkit.resources import return_free_pages
from trainkit.specs.block import Site
from trainkit.specs.model import StackConfig


@dataclass
class InputStats:
    """Means over the tokens. hessian: [inputs, inputs], of x xT. sizes: [inputs], of |x|."""

    hessian: Tensor
    sizes: Tensor


@dataclass
class _Flow:
    """A batch on its way through a stack. hidden: [tokens, hidden]."""

    tokens: StackInputs
    hidden: Tensor
    memory: EncoderOutput | None


class _Hollow(NativeModel):
    """Its weights stay on the meta device, but its batches go to `place`."""

    place: torch.device

    @property
    def device(self) -> torch.device:
        return self.place


@dataclass(frozen=True)
class CalibratedBlock:
    """A block with its weights in fp32. What is written into them counts for the blocks after it."""

    stack: Stack
    layer: int
    sites: Sequence[Site]
    flows: Sequence[_Flow]

    @property
    def block(self) -> nn.Module:
        return self.stack.layers[self.layer]

    @property
    def config(self) -> StackConfig:
        return self.stack.config

    def weights(self, site: Site) -> list[Tensor]:
        return [self.block.get_parameter(f"{each}.weight") for each in site.layers]

    def output(self, flow: _Flow) -> Tensor:
        layers = range(self.layer, self.layer + 1)
        return self.stack.through(layers, flow.hidden, flow.tokens, flow.memory, NO_DROPOUT)

    def observe(self) -> dict[Site, InputStats]:
        found, counts, hooks = dict[Site, InputStats](), dict.fromkeys(self.sites, 0), []

        def add(site: Site, _module: nn.Module, arguments: tuple[Tensor]) -> None:
            found[site].hessian.addmm_(arguments[0].T, arguments[0])
            found[site].sizes += arguments[0].abs().sum(0)
            counts[site] += len(arguments[0])

        for site in self.sites:
            row = self.weights(site)[0][0]
            found[site] = InputStats(row.new_zeros(len(row), len(row)), torch.zeros_like(row))
            hooks.append(
                self.block.get_submodule(site.layers[0]).register_forward_pre_hook(partial(add, site))
            )
        for flow in self.flows:
            self.output(flow)
        for hook, (site, inputs) in zip(hooks, found.items(), strict=True):
            hook.remove()
            inputs.hessian /= counts[site]
            inputs.sizes /= counts[site]
            if not is_finite(inputs.hessian):
                raise UserError(f"the inputs of {site.modules[0]} overflow; check the model with `evaluate`")
        return found


def calibrate_blocks(
    description: ModelDescription, weights: Weights, batches: Sequence[Batch], device: torch.device
) -> Iterator[CalibratedBlock]:
    architecture = description.architecture
    model = _Hollow(architecture, *description.codec.sizes).requires_grad_(False)
    model.place = device
    feeds, states = [model.inputs(each) for each in batches], list[Tensor | None]([None] * len(batches))
    for name in architecture.stacks:
        stack: Stack = getattr(model, name)
        stack.embeddings = LoraEmbedding(stack.embeddings, torch.float32)  # type: ignore[assignment]
        tables = [each for each, _ in stack.named_children() if each.endswith("embeddings")]
        for table in tables:
            stored = weights.read(canonical_name(architecture, f"{name}.{table}.weight"))
            stack.get_submodule(table).weight = nn.Parameter(stored.to(device), requires_grad=False)
        tokens = [feed.source if name == "encoder" and feed.source else feed.target for feed in feeds]
        flows = [
            _Flow(own, stack.embed(own, NO_DROPOUT), encoder_output(state, feed))
            for own, feed, state in zip(tokens, feeds, states, strict=True)
        ]
        del stored
        for table in tables:
            stack.get_submodule(table).to("meta")
        for layer, block in enumerate(stack.layers):
            _load(block, f"{name}.layers.{layer}", weights, device)
            yield (
                stop := CalibratedBlock(
                    stack,
                    layer,
                    architecture.blocks(name)[layer].quant_sites(f"{name}.layers.{layer}"),
                    flows,
                )
            )
            for flow in flows:
                flow.hidden = stop.output(flow)
            block.to("meta")
            return_free_pages()
        _load(stack.final_norm, f"{name}.final_norm", weights, device)
        states = [stack.final_norm(each.hidden) for each in flows] if name == "encoder" else []


def _load(module: nn.Module, path: str, weights: Weights, device: torch.device) -> None:
    for name, parameter in module.to_empty(device=device).named_parameters():
        parameter.copy_(weights.read(f"{path}.{name}"))
