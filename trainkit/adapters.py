"""LoRA and quantized layers over a frozen base, and how they are applied to a model on the meta device."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.config.sections.adapters import AdapterSpec
from trainkit.kernels.device import to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import linear, matmul_nt
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized, QuantizedWeight
from trainkit.models.transformer import NativeModel
from trainkit.records import TokenKind
from trainkit.seeds import derive_seed
from trainkit.specs.modules import tied_with, tokens_read


@dataclass
class LoraDropout:
    """Shared by a model's adapters. `of_pass` is set for each pass; without one nothing is dropped."""

    rate: float
    tokens: Mapping[str, TokenKind]
    of_pass: Dropout | None = None

    def __call__(self, values: Tensor, module: str) -> Tensor:
        if self.of_pass is None:
            return values
        dropout = Dropout(self.rate, 0.0, self.of_pass.path, self.of_pass.part, self.tokens[module])
        return dropout(values, f"{module} adapter")


class LoraLayer(nn.Module):
    """A layer over a frozen weight, which stays in the form in which it was stored or quantized.

    lora_A: [rank, inputs] and lora_B: [outputs, rank], as in PEFT. An embedding's inputs are its tokens.
    rows: [len(row_ids), width] replace those of the weight. `row_ids` are sorted.
    """

    weight: Any
    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None
    rows: nn.Parameter | None

    def __init__(self, weight: nn.Parameter, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = weight
        self.in_features, self.out_features = inputs, outputs
        self.lora_A = self.lora_B = self.rows = None
        self.scale = 0.0
        self.row_ids: list[int] = []

    def add_low_rank(self, rank: int, scale: float) -> None:
        self.lora_A = nn.Parameter(torch.empty(rank, self.in_features, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(self.out_features, rank, device="meta"))
        self.scale = scale

    def _row_ids_on(self, device: torch.device) -> Tensor:
        return to_device(np.array(self.row_ids, np.int64), device)


class LoraLinear(LoraLayer):
    bias: Tensor | None

    def __init__(self, plain: nn.Linear, path: str, dropout: LoraDropout) -> None:
        super().__init__(plain.weight, plain.in_features, plain.out_features)  # type: ignore[arg-type]
        self.bias = plain.bias
        self._path = path
        self._dropout = dropout

    def forward(self, input: Tensor) -> Tensor:
        """[tokens, in] -> [tokens, out]"""
        kind = input.device.type
        input = input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input
        if isinstance(self.weight, Tensor) and self.weight.requires_grad:
            output = linear(input, self.weight)
        else:
            output = _FrozenProduct.apply(input, self.weight)
        if self.bias is not None:
            output = output + self.bias.to(output.dtype)
        return output if (term := self.low_rank_term(input)) is None else linear(*term).add_(output)

    def low_rank_term(self, input: Tensor) -> tuple[Tensor, Tensor] | None:
        """[tokens, rank] and [out, rank], whose product is all that training has added to the output."""
        terms: list[tuple[Tensor, Tensor]] = []
        if self.lora_A is not None and self.lora_B is not None:
            terms.append((self.down(input, self.lora_A), self.lora_B))
        if self.rows is not None:
            ids = self._row_ids_on(input.device)
            base = (
                self.weight.to(self.rows.dtype) if isinstance(self.weight, QuantizedWeight) else self.weight
            )
            places = torch.arange(self.out_features, device=input.device)[:, None] == ids
            terms.append(
                (
                    functional.linear(input, self.rows - base[ids].to(self.rows.dtype)),
                    places.to(self.rows.dtype),
                )
            )
        if len(terms) < 2:
            return terms[0] if terms else None
        lows, ups = zip(*terms, strict=True)
        return torch.cat(lows, dim=1), torch.cat(ups, dim=1)

    def down(self, input: Tensor, matrix: Tensor) -> Tensor:
        """A method of its own, so that `use_ckpting: lora` can recompute it."""
        return linear(self._dropout(input, self._path), matrix) * self.scale


class LoraEmbedding(LoraLayer):
    """`dtype` is that of the activations."""

    def __init__(self, plain: nn.Embedding, dtype: torch.dtype) -> None:
        super().__init__(plain.weight, plain.num_embeddings, plain.embedding_dim)  # type: ignore[arg-type]
        self._dtype = dtype

    def forward(self, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, width]"""
        embedded = functional.embedding(ids, self.weight).to(self._dtype)
        if self.rows is not None:
            trained = self._row_ids_on(ids.device)
            slots = torch.searchsorted(trained, ids.contiguous()).clamp(max=len(trained) - 1)
            embedded = torch.where(
                (trained[slots] == ids)[:, None], functional.embedding(slots, self.rows), embedded
            )
        if self.lora_A is not None and self.lora_B is not None:
            embedded = embedded + functional.linear(
                functional.embedding(ids, self.lora_A.T) * self.scale, self.lora_B
            )
        return embedded


class _FrozenProduct(torch.autograd.Function):
    """Widens or unpacks the weight anew for the backward pass, and so keeps nothing for it."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        context.weight = weight
        return matmul_nt(input, weight.to(input.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return matmul_nt(gradient.contiguous(), context.weight.to(gradient.dtype).T), None


Frozen = Mapping[str, Tensor | QuantizedWeight]
"""Weights of the base that the layouts, the optimizer and the checkpoints never see, by name."""


def apply_adapters(
    model: NativeModel, adaptation: AdapterSpec, dtype: torch.dtype = torch.float32
) -> LoraDropout:
    """Every weight keeps its name. Only those that the adaptation stores require a gradient."""
    model.requires_grad_(False)
    dropout = LoraDropout(adaptation.dropout, tokens_read(model.architecture))
    for path, plain in list(model.named_modules()):
        if isinstance(plain, nn.Linear):
            model.set_submodule(path, LoraLinear(plain, path, dropout))
        elif isinstance(plain, nn.Embedding):
            model.set_submodule(path, LoraEmbedding(plain, dtype))
    for path in adaptation.trained:
        model.get_submodule(path).requires_grad_(True)
    for path, size in adaptation.low_ranks.items():
        _adapted(model, path).add_low_rank(size.rank, adaptation.scale(path))
    rows: dict[str, nn.Parameter] = {}
    for path, ids in adaptation.rows.items():
        module = _adapted(model, path)
        fresh = nn.Parameter(module.weight.new_empty(len(ids), module.weight.shape[1]))
        module.rows, module.row_ids = rows.setdefault(tied_with(model.architecture, path)[0], fresh), ids
    return dropout


def _adapted(model: nn.Module, path: str) -> LoraLayer:
    module = model.get_submodule(path)
    assert isinstance(module, LoraLayer)
    return module


def trainable_meta_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def frozen_names(model: nn.Module) -> list[str]:
    return [name for name, each in model.named_parameters() if not each.requires_grad]


def is_quantized(name: str, adaptation: AdapterSpec) -> bool:
    module, _, kind = name.rpartition(".")
    return kind == "weight" and module in adaptation.quantized


def frozen_weight(
    name: str, stored: Tensor, adaptation: AdapterSpec, device: torch.device
) -> Tensor | QuantizedWeight:
    if not is_quantized(name, adaptation):
        return stored.to(device)
    if adaptation.quant_type.startswith("awq"):
        return GroupQuantized.nearest(stored.to(device), adaptation.scheme(stored.shape[1]), torch.float16)
    return BnbQuantized.of(stored.to(device), adaptation.quant_type, double=adaptation.double_quantize)


def attach_frozen(model: nn.Module, frozen: Frozen, dtype: torch.dtype = torch.float32) -> None:
    """Puts plain attributes in the place of those parameters, in all their uses. Vectors take `dtype`."""
    parameters = dict(model.named_parameters())
    values = {
        parameters[name]: each.to(dtype) if len(each.shape) == 1 else each for name, each in frozen.items()
    }
    for owner in model.modules():
        for attribute, parameter in list(owner.named_parameters(recurse=False)):
            if parameter in values:
                delattr(owner, attribute)
                setattr(owner, attribute, values[parameter])


def init_adapter_weights(
    model: NativeModel, names: Iterable[str], base: Callable[[str], Tensor], seed: int
) -> Iterable[tuple[str, Tensor]]:
    """For parameters of an adapted model, such that it computes what its base does. Drawn as PEFT does."""
    for name in names:
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if not isinstance(module, LoraLayer) or kind in ("weight", "bias"):
            yield name, base(name)
        elif kind == "rows":
            yield name, base(f"{tied_with(model.architecture, path)[0]}.weight")[module.row_ids]
        else:
            generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
            yield name, _init_matrix(module, kind, generator)


def _init_matrix(module: LoraLayer, kind: str, generator: torch.Generator) -> Tensor:
    values, is_embedding = torch.zeros(getattr(module, kind).shape), isinstance(module, LoraEmbedding)
    if is_embedding and kind == "lora_B":
        values.normal_(generator=generator)
    elif not is_embedding and kind == "lora_A":
        bound = 1 / math.sqrt(module.in_features)
        values.uniform_(-bound, bound, generator=generator)
    return values
