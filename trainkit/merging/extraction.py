"""Extracts a LoRA adapter from the difference between a model and its base."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainkit.config.sections.adapters import AdapterSpec, LoraRank
from trainkit.console import progress_bar
from trainkit.errors import UserError
from trainkit.formats.description import Adapter
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import ResizedWeights, Weights, fingerprint, in_memory, is_finite
from trainkit.merging.plan import compare_settings
from trainkit.merging.sources import native_source
from trainkit.merging.vocabulary import check_same_ids
from trainkit.seeds import derive_seed
from trainkit.specs.modules import GENERATOR, fixed_weights, modules_of, with_ties

logger = logging.getLogger(__name__)

# Beyond this width, an exact SVD takes minutes a matrix, so a randomized one is used.
_EXACT_WIDTH = 1024
_OVERSAMPLING, _POWER_ITERATIONS = 32, 6


@dataclass(frozen=True)
class Extraction:
    """An extracted adapter. `kept` is the fraction of the linear layers' squared difference that it holds."""

    adapter: StoredModel
    kept: float


def extract(model: StoredModel, base: StoredModel, rank: int, device: torch.device) -> Extraction:
    """Approximates each linear layer's difference by truncated SVD.

    Biases and other modules are kept in full.
    """
    _check_pair(model, base)
    description, tuned, frozen = model.description.folded, model.weights(), base.native_weights()
    before = ResizedWeights(frozen, base.description.architecture, description)
    kinds, fixed = modules_of(description.architecture), fixed_weights(description.architecture)
    tensors: dict[str, Tensor] = {}
    low_ranks, in_full, biased, energy, kept = {}, set(), set(), 0.0, 0.0
    for name, delta in _differences(tuned, before):
        module, _, kind = name.rpartition(".")
        is_linear = kinds.get(module) == "linear" and module != GENERATOR
        if module not in kinds or name in fixed:
            raise UserError(f"{name} has changed, and no adapter can hold that; keep the full model")
        if is_linear and kind == "bias":
            biased.add(module)
        elif not is_linear:
            in_full.add(module)
        else:
            up, down, values = _factors(delta.to(device), rank, name)
            tensors |= {f"{module}.lora_A": down, f"{module}.lora_B": up}
            low_ranks[module] = LoraRank(rank=len(down), alpha=len(down))
            energy, kept = energy + float(delta.square().sum()), kept + float(values.square().sum())
    if not low_ranks:
        raise UserError(f"no linear layer of {model.name} differs from {base.name}, so there is no adapter")
    in_full = with_ties(description.architecture, in_full)
    tensors |= {
        name: tuned.read(name).float()
        for name in tuned.meta_tensors
        if name.rpartition(".")[0] in in_full and name not in fixed
    }
    tensors |= {f"{module}.bias": tuned.read(f"{module}.bias").float() for module in biased}
    # PEFT can hold a bias alone, and a native folder only a complete module.
    if not base.is_hf:
        tensors |= {f"{module}.weight": before.read(f"{module}.weight").float() for module in biased}
    adaptation = AdapterSpec(
        low_ranks=low_ranks, trained=[each for each in kinds if each in in_full | biased]
    )
    description = replace(description, adapter=Adapter(adaptation, base.name, fingerprint(frozen)), step=0)
    adapter = StoredModel(model.name, model.folder, description, lambda: in_memory(tensors))
    return Extraction(adapter, min(kept / energy, 1.0))


def _differences(tuned: Weights, before: Weights) -> Iterator[tuple[str, Tensor]]:
    """The difference of each tensor that has changed, in fp32."""
    with progress_bar("Extracting", sum(each.nbytes for each in tuned.meta_tensors.values())) as advance:
        for name, meta in tuned.meta_tensors.items():
            advance(meta.nbytes)
            if not is_finite(delta := tuned.read(name).float() - before.read(name)):
                raise UserError(f"{name} holds NaN or infinity in one of the models; name an earlier step")
            if delta.any():
                yield name, delta


def _check_pair(model: StoredModel, base: StoredModel) -> None:
    if base.description.adapter:
        raise UserError(f"{base.name} is itself an adapter, so it cannot be a base; merge or export it first")
    tuned, original = native_source(model, model.name), native_source(base, base.name)
    compare_settings(original, tuned, hint="An adapter cannot change its base's settings")
    if tuned.depths != original.depths:
        raise UserError(f"{model.name} and {base.name} differ in their number of layers")
    for name in filter(original.is_carried, original.meta_tensors):
        if name not in tuned.meta_tensors or not tuned.read(name).float().equal(original.read(name).float()):
            raise UserError(
                f"{name} has changed, and an adapter holds no vision weights; keep the full model"
            )
    for side in original.tokenizer.tokens:
        check_same_ids(original, tuned, side, hint="an adapter needs its base's tokens under the same ids")


def _factors(delta: Tensor, rank: int, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """[outputs, inputs] -> [outputs, rank], [rank, inputs] and the singular values, on the CPU."""
    width = min(delta.shape)
    if width <= max(_EXACT_WIDTH, 4 * rank):
        left, values, right = torch.linalg.svd(delta, full_matrices=False)
    else:
        generator = torch.Generator().manual_seed(derive_seed("extraction", name))
        basis = torch.randn(len(delta), rank + _OVERSAMPLING, generator=generator).to(delta.device)
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr(delta @ torch.linalg.qr(delta.T @ basis).Q).Q
        left, values, right = torch.linalg.svd(basis.T @ delta, full_matrices=False)
        left = basis @ left
    roots = values[:rank].sqrt()
    up, down = left[:, :rank] * roots, roots[:, None] * right[:rank]
    return up.cpu().contiguous(), down.cpu().contiguous(), values[:rank].cpu()
