"""`Weights`, which reads a model's tensors one at a time by native name, and the views built on it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainkit.adapters.apply import apply_adapters
from trainkit.adapters.frozen import frozen_weight, is_quantized, trainable_meta_tensors
from trainkit.adapters.layers import merge_low_rank
from trainkit.config.sections.adapters import AdapterSpec
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.hub.weight_files import check_header
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.models.base import Model
from trainkit.models.transformer import NativeModel
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import SCORE, fixed_weights, tied_with

WEIGHTS_FILE, ADAPTER_FILE = "model.safetensors", "adapter.safetensors"


class Weights(Protocol):
    @property
    def meta_tensors(self) -> Mapping[str, Tensor]:
        """Each tensor's shape and dtype, on the meta device. A tied one appears under its first name."""

    def read(self, name: str, /) -> Tensor: ...


@dataclass(frozen=True)
class WeightsView:
    """`Weights` that a function reads."""

    meta_tensors: Mapping[str, Tensor]
    read: Callable[[str], Tensor]


def in_memory(tensors: Mapping[str, Tensor]) -> Weights:
    return WeightsView({name: each.to("meta") for name, each in tensors.items()}, tensors.__getitem__)


@runtime_checkable
class HasPackedWeights(Protocol):
    def packed(self, name: str, device: torch.device) -> QuantizedWeight | None:
        """The weight as it is stored, if that is quantized. `read` dequantizes it."""


def _packed(weights: Weights, name: str, device: torch.device) -> QuantizedWeight | None:
    return weights.packed(name, device) if isinstance(weights, HasPackedWeights) else None


def held_weight(
    weights: Weights, name: str, adaptation: AdapterSpec, device: torch.device
) -> Tensor | QuantizedWeight:
    """A frozen weight as it stays in memory: packed if it is stored so, or if the adapter asks for that."""
    return _packed(weights, name, device) or frozen_weight(name, weights.read(name), adaptation, device)


def build_model(description: ModelDescription, rates: Mapping[str, float] | None = None) -> Model:
    """On the meta device, and without its adapter. `rates` replace the dropout in transformers' config."""
    if isinstance(architecture := description.architecture, TransformersSpec):
        from trainkit.models.hf.model import HFModel  # It loads transformers.

        return HFModel(architecture, description.codec.sizes[0], rates)
    return NativeModel(architecture, *description.codec.sizes)


def meta_model(description: ModelDescription, dtype: torch.dtype = torch.float32) -> Model:
    """The model on the meta device, with its adapter if it has one."""
    model = build_model(description)
    if description.adapter:
        apply_adapters(model, description.adapter.adaptation, dtype)
    return model


def weights_file(description: ModelDescription) -> str:
    return ADAPTER_FILE if description.adapter else WEIGHTS_FILE


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    # 8-bit floats have no reductions.
    return all(each.isfinite() for each in (tensor.half() if tensor.itemsize == 1 else tensor).aminmax())


def checked_finite(tensor: Tensor, name: str) -> Tensor:
    if not is_finite(tensor):
        raise UserError(f"{name} holds NaN or infinity; if its training diverged, name an earlier step")
    return tensor


def fingerprint(weights: Weights) -> str:
    """A hash of names, dtypes and values, which does not depend on how they are sharded."""
    digest = hashlib.sha256()
    for name in sorted(weights.meta_tensors):
        # Devices may round differently as they dequantize.
        packed = _packed(weights, name, torch.device("cpu"))
        tensor = packed.values if packed else weights.read(name)
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


class NativeWeights:
    """The weights of a native model folder. A missing, surplus or misshapen tensor is an error."""

    def __init__(self, folder: Path, description: ModelDescription) -> None:
        self._path = path = folder / weights_file(description)
        wanted = trainable_meta_tensors(meta_model(description))
        try:
            check_header(path)
            with safe_open(path, framework="pt") as file:
                if mismatched := sorted(set(file.keys()) ^ set(wanted)):
                    how = "lacks" if mismatched[0] in wanted else "has a surplus"
                    raise UserError(f"{path} does not fit config.json: it {how} tensor {mismatched[0]}")
                self.meta_tensors = {name: file.get_tensor(name).to("meta") for name in wanted}
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path}: cannot read these weights: {error}; copy the file again") from error
        for name, meta in self.meta_tensors.items():
            if meta.shape != wanted[name].shape:
                shapes = f"{name} is {list(meta.shape)}, not {list(wanted[name].shape)}"
                raise UserError(f"{path} does not fit config.json and vocab.json: {shapes}")

    def read(self, name: str) -> Tensor:
        # Reopened each time, as pages that were read count as resident for as long as the file is mapped.
        with safe_open(self._path, framework="pt") as file:
            return file.get_tensor(name).clone()


def canonical_name(architecture: ModelSpec, name: str) -> str:
    """The name under which a weight is stored, which for a tied one is another module's."""
    module, _, kind = name.rpartition(".")
    return f"{tied_with(architecture, module)[0]}.{kind}" if kind in ("weight", "rows") else name


class ResizedWeights:
    """An `architecture`'s weights, for a model with fewer ties or more tokens. New rows are the mean row."""

    def __init__(self, weights: Weights, architecture: ModelSpec, wanted: ModelDescription) -> None:
        self._weights = weights
        self._architecture = architecture
        self.meta_tensors: dict[str, Tensor] = {}
        for name, meta in build_model(wanted).named_parameters():
            stored = weights.meta_tensors.get(canonical_name(architecture, name))
            if name == SCORE and stored is None:
                stored = meta
            grows = name.startswith("generator.") or name.endswith(".embeddings.weight")
            fits = stored is not None and (len(stored) <= len(meta) if grows else len(stored) == len(meta))
            if stored is None or not fits or stored.shape[1:] != meta.shape[1:]:
                raise UserError(f"the base model does not fit: it has no {name} of shape {list(meta.shape)}")
            self.meta_tensors[name] = meta.detach().to(stored.dtype)

    def packed(self, name: str, device: torch.device) -> QuantizedWeight | None:
        packed = _packed(self._weights, name, device)
        return packed if packed and packed.shape == self.meta_tensors[name].shape else None

    def read(self, name: str) -> Tensor:
        if name == SCORE and name not in self._weights.meta_tensors:  # A new reward model scores all alike.
            return torch.zeros(self.meta_tensors[name].shape)
        stored = self._weights.read(canonical_name(self._architecture, name))
        if not (missing := len(self.meta_tensors[name]) - len(stored)):
            return stored
        if name in fixed_weights(self._architecture):  # As transformers grows it: no adapter holds it.
            return torch.cat([stored, stored.new_zeros(missing)])
        # In fp64, so that the number of threads does not matter; in chunks, to keep that copy small.
        mean = torch.stack([part.double().sum(0) for part in stored.split(4096)]).sum(0) / len(stored)
        return torch.cat([stored, mean.to(stored.dtype).expand(missing, *stored.shape[1:])])


class MergedLoraWeights:
    """A base's weights with a LoRA adapter merged in, in fp32."""

    def __init__(
        self, base: Weights, adapter: Weights, description: ModelDescription, *, quantizes: bool
    ) -> None:
        assert description.adapter
        self._base = base
        self._adapter = adapter
        self._stored = set(adapter.meta_tensors)
        self._architecture = description.architecture
        self._adaptation = description.adapter.adaptation
        self._quantizes = quantizes
        self.meta_tensors = {
            name: each.detach() for name, each in meta_model(description.folded).named_parameters()
        }

    def read(self, name: str) -> Tensor:
        adaptation, (module, _, kind) = self._adaptation, name.rpartition(".")
        first = canonical_name(self._architecture, name)
        weight = (self._adapter if first in self._stored else self._base).read(first)
        if self._quantizes and is_quantized(name, adaptation):
            weight = frozen_weight(name, weight, adaptation, weight.device).to(torch.float32)
        weight = weight.to(torch.float32, copy=True)
        if kind == "weight" and module in adaptation.rows:
            rows = self._adapter.read(canonical_name(self._architecture, f"{module}.rows"))
            weight[adaptation.rows[module]] = rows.float()
        if kind == "weight" and module in adaptation.low_ranks:
            down, up = (self._adapter.read(f"{module}.{each}") for each in ("lora_A", "lora_B"))
            target = weight.T if module.endswith("embeddings") else weight
            magnitude = self._adapter.read(f"{module}.magnitude") if adaptation.use_dora else None
            merge_low_rank(target, down, up, adaptation.scale(module), magnitude)
        return weight
