"""Runs calibration batches through a model, with one block in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from trainkit.adapters.layers import LoraEmbedding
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
    """A linear layer's inputs, averaged over tokens. hessian: [inputs, inputs], of x xT. sizes: of |x|."""

    hessian: Tensor
    sizes: Tensor


@dataclass
class _Activations:
    """A batch's activations on their way through a stack. hidden: [tokens, hidden]."""

    tokens: StackInputs
    hidden: Tensor
    memory: EncoderOutput | None


class _MetaModel(NativeModel):
    """A model whose weights stay on the meta device, but whose batches go to `batch_device`."""

    batch_device: torch.device

    @property
    def device(self) -> torch.device:
        return self.batch_device


@dataclass(frozen=True)
class CalibratedBlock:
    """A block with its weights in fp32, and its inputs. Changes to the weights affect the later blocks."""

    stack: Stack
    layer: int
    sites: Sequence[Site]
    activations: Sequence[_Activations]

    @property
    def block(self) -> nn.Module:
        return self.stack.layers[self.layer]

    @property
    def config(self) -> StackConfig:
        return self.stack.config

    def weights(self, site: Site) -> list[Tensor]:
        return [self.block.get_parameter(f"{each}.weight") for each in site.layers]

    def output(self, batch: _Activations) -> Tensor:
        layers = range(self.layer, self.layer + 1)
        return self.stack.through(layers, batch.hidden, batch.tokens, batch.memory, NO_DROPOUT)

    def observe(self) -> dict[Site, InputStats]:
        """Runs the block, and returns the statistics of each site's input."""
        stats, counts, hooks = dict[Site, InputStats](), dict.fromkeys(self.sites, 0), []

        def add(site: Site, _module: nn.Module, arguments: tuple[Tensor]) -> None:
            stats[site].hessian.addmm_(arguments[0].T, arguments[0])
            stats[site].sizes += arguments[0].abs().sum(0)
            counts[site] += len(arguments[0])

        for site in self.sites:
            row = self.weights(site)[0][0]
            stats[site] = InputStats(row.new_zeros(len(row), len(row)), torch.zeros_like(row))
            hooks.append(
                self.block.get_submodule(site.layers[0]).register_forward_pre_hook(partial(add, site))
            )
        for batch in self.activations:
            self.output(batch)
        for hook, (site, inputs) in zip(hooks, stats.items(), strict=True):
            hook.remove()
            inputs.hessian /= counts[site]
            inputs.sizes /= counts[site]
            if not is_finite(inputs.hessian):
                raise UserError(f"the inputs of {site.modules[0]} overflow; check the model with `evaluate`")
        return stats


def calibrate_blocks(
    description: ModelDescription, weights: Weights, batches: Sequence[Batch], device: torch.device
) -> Iterator[CalibratedBlock]:
    """Yields each block in turn. Its outputs, once the caller has changed it, are the next one's inputs."""
    architecture = description.architecture
    model = _MetaModel(architecture, *description.codec.sizes).requires_grad_(False)
    model.batch_device = device
    model_inputs = [model.inputs(each) for each in batches]
    states: list[Tensor | None] = [None] * len(batches)
    for name in architecture.stacks:
        stack: Stack = getattr(model, name)
        stack.embeddings = LoraEmbedding(stack.embeddings, torch.float32)  # type: ignore[assignment]
        embeddings = [each for each in stack.input_modules if each.endswith("embeddings")]
        if stack.config.embedding_norm:
            _load(stack.embedding_norm, f"{name}.embedding_norm", weights, device)
        for embedding in embeddings:
            stored = weights.read(canonical_name(architecture, f"{name}.{embedding}.weight"))
            stack.get_submodule(embedding).weight = nn.Parameter(stored.to(device), requires_grad=False)
        tokens = [
            inputs.source if name == "encoder" and inputs.source else inputs.target for inputs in model_inputs
        ]
        activations = [
            _Activations(stack_inputs, stack.embed(stack_inputs, NO_DROPOUT), encoder_output(state, inputs))
            for stack_inputs, inputs, state in zip(tokens, model_inputs, states, strict=True)
        ]
        del stored
        for embedding in embeddings:
            stack.get_submodule(embedding).to("meta")
        for layer, block in enumerate(stack.layers):
            _load(block, f"{name}.layers.{layer}", weights, device)
            sites = architecture.blocks(name)[layer].quant_sites(f"{name}.layers.{layer}")
            yield (calibrated := CalibratedBlock(stack, layer, sites, activations))
            for batch in activations:
                batch.hidden = calibrated.output(batch)
            block.to("meta")
            return_free_pages()
        _load(stack.final_norm, f"{name}.final_norm", weights, device)
        states = [stack.final_norm(each.hidden) for each in activations] if name == "encoder" else []


def _load(module: nn.Module, path: str, weights: Weights, device: torch.device) -> None:
    for name, parameter in module.to_empty(device=device).named_parameters():
        parameter.copy_(weights.read(f"{path}.{name}"))
