"""Runs calibration batches through a model, with one block in memory at a time."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainkit.adapters.layers import LoraEmbedding
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.weights import Weights, canonical_name, is_finite
from trainkit.models.base import NO_DROPOUT, StackInputs
from trainkit.models.block import Block, EncoderOutput
from trainkit.models.moe import MoE
from trainkit.models.transformer import NativeModel, Stack, encoder_output
from trainkit.records import Batch
from trainkit.resources import return_free_pages
from trainkit.specs.block import Site
from trainkit.specs.model import StackConfig

logger = logging.getLogger(__name__)

EXPERT_BATCH = 2048
_SAMPLES = 2048


@dataclass
class InputStats:
    """A linear layer's inputs, averaged over tokens. hessian: [inputs, inputs], of x xT. sizes: of |x|.

    `is_rare` marks an expert to which too few tokens were routed. samples: [tokens, inputs], some of them.
    """

    hessian: Tensor
    sizes: Tensor
    is_rare: bool = False
    samples: Tensor | None = None


@dataclass
class Activations:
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
    activations: Sequence[Activations]

    @property
    def block(self) -> Block:
        return cast(Block, self.stack.layers[self.layer])

    @property
    def path(self) -> str:
        return self.sites[0].block

    @property
    def mixtures(self) -> dict[str, MoE]:
        """By their paths in the block."""
        return {path: each for path, each in self.block.named_children() if isinstance(each, MoE)}

    @property
    def config(self) -> StackConfig:
        return self.stack.config

    def weights(self, site: Site) -> list[Tensor]:
        return [self.block.get_parameter(f"{each}.weight") for each in site.layers]

    def output(self, batch: Activations) -> Tensor:
        layers = range(self.layer, self.layer + 1)
        return self.stack.through(layers, batch.hidden, batch.tokens, batch.memory, NO_DROPOUT)

    def observe(self, *, with_samples: bool = False) -> Iterator[dict[Site, InputStats]]:
        """Runs the block, and yields the statistics of its dense sites' inputs, and then of each expert's.

        A layer's input is far smaller than its experts' Hessians, so it is kept, and those are made in turn.
        """
        by_expert: dict[str | None, list[Site]] = {}
        for site in self.sites:
            by_expert.setdefault(site.expert, []).append(site)
        mixtures = self.mixtures
        rows: dict[nn.Module, list[Tensor]] = {each: [] for each in mixtures.values()}
        with ExitStack() as hooks:
            for each in rows:
                hooks.enter_context(
                    each.register_forward_pre_hook(lambda layer, given: rows[layer].append(given[0]))
                )
            dense = self._measured(by_expert[None], self.output, self.activations, with_samples)
        yield dense
        for path, mixture in mixtures.items():
            hidden = torch.cat(rows.pop(mixture))
            for number, (tokens, routed) in enumerate(tokens_by_expert(mixture, hidden)):
                run = partial(mixture.experts[number], dropout=NO_DROPOUT)
                batches = (hidden[each] for each in tokens.split(EXPERT_BATCH))
                stats = self._measured(by_expert[f"{path}.experts.{number}"], run, batches, with_samples)
                for inputs in stats.values():
                    inputs.is_rare = routed < fewest_tokens(mixture.spec.expert.width)
                yield stats

    def _measured(
        self, sites: Sequence[Site], run: Callable[[Any], object], batches: Iterable[Any], with_samples: bool
    ) -> dict[Site, InputStats]:
        stats, counts = dict[Site, InputStats](), dict.fromkeys(sites, 0)
        samples: dict[Site, list[Tensor]] = {site: [] for site in sites}
        each_batch = -(-_SAMPLES // len(self.activations))

        def add(site: Site, _module: nn.Module, arguments: tuple[Tensor]) -> None:
            stats[site].hessian.addmm_(arguments[0].T, arguments[0])
            stats[site].sizes += arguments[0].abs().sum(0)
            counts[site] += len(arguments[0])
            if with_samples:
                samples[site].append(arguments[0][:: -(-len(arguments[0]) // each_batch)].clone())

        with ExitStack() as hooks:
            for site in sites:
                row, first = self.weights(site)[0][0], self.block.get_submodule(site.layers[0])
                stats[site] = InputStats(row.new_zeros(len(row), len(row)), torch.zeros_like(row))
                hooks.enter_context(first.register_forward_pre_hook(partial(add, site)))
            for batch in batches:
                run(batch)
        for site, inputs in stats.items():
            inputs.hessian /= counts[site]
            inputs.sizes /= counts[site]
            inputs.samples = torch.cat(samples.pop(site)) if with_samples else None
            check_no_overflow(inputs.hessian, site)
        return stats


def check_no_overflow(hessian: Tensor, site: Site) -> None:
    if not is_finite(hessian):
        raise UserError(f"the inputs of {site.modules[0]} overflow; check the model with `evaluate`")


def warn_of_rare_experts(is_rare: Sequence[bool], width: int) -> None:
    if any(is_rare):
        logger.warning(
            "%d of %d experts got under %d calibration tokens, and so were also calibrated on the tokens that"
            " came nearest to picking them; more --windows would help",
            *(sum(is_rare), len(is_rare), fewest_tokens(width)),
        )


def fewest_tokens(width: int) -> int:
    """What an expert is calibrated on at least. With fewer, GPTQ fits the sample and not the data."""
    return 2 * width


def tokens_by_expert(mixture: MoE, hidden: Tensor) -> Iterator[tuple[Tensor, int]]:
    """hidden: [tokens, hidden]. Each expert's rows, and how many of them the router sends to it.

    An expert with too few also gets the tokens that came nearest to picking it.
    """
    scores, fewest = mixture.router(hidden), fewest_tokens(mixture.spec.expert.width)
    margins = scores - scores.topk(mixture.spec.top_k).values[:, -1:]
    for column, routed in zip(margins.T, (margins >= 0).sum(0).tolist(), strict=True):
        yield column.argsort(descending=True, stable=True)[: max(routed, fewest)], routed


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
            Activations(stack_inputs, stack.embed(stack_inputs, NO_DROPOUT), encoder_output(state, inputs))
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
