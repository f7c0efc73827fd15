"""LoRA and quantized layers over a frozen base, and how they are applied to a model on the meta device."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.config.sections.adapters import AdapterSpec
from trainkit.kernels.device import compute_dtype, parameter_owners, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import linear, matmul_nt
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized, QuantizedWeight
from trainkit.models.moe import EXPERT_DROPOUT
from trainkit.models.transformer import NativeModel
from trainkit.records import TokenKind
from trainkit.seeds import derive_seed
from trainkit.specs.modules import tied_with, tokens_read

Frozen = Mapping[str, Tensor | QuantizedWeight]
"""The base's weights, by name. They are hidden from parallelism, the optimizer and checkpoints."""


@dataclass
class LoraDropout:
    """Shared by a model's adapters. `of_pass` is set for each pass; without one nothing is dropped."""

    rate: float
    tokens: Mapping[str, TokenKind]
    of_pass: Dropout | None = None

    def of(self, module: str) -> Dropout:
        """The dropout of that module's input, at this point of the forward pass."""
        if of_rows := EXPERT_DROPOUT.get():
            return replace(of_rows, rate=self.rate)
        if self.of_pass is None:
            return Dropout()
        return Dropout(self.rate, 0.0, self.of_pass.path, self.of_pass.part, self.tokens[module])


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
        input = input.to(compute_dtype(input))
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
            terms.append((self.down(input, self.lora_A, self._dropout.of(self._path)), self.lora_B))
        if self.rows is not None:
            ids, dtype = self._row_ids_on(input.device), self.rows.dtype
            base = self.weight.to(dtype) if isinstance(self.weight, QuantizedWeight) else self.weight
            one_hot = torch.arange(self.out_features, device=input.device)[:, None] == ids
            terms.append((functional.linear(input, self.rows - base[ids].to(dtype)), one_hot.to(dtype)))
        if len(terms) < 2:
            return terms[0] if terms else None
        lows, ups = zip(*terms, strict=True)
        return torch.cat(lows, dim=1), torch.cat(ups, dim=1)

    def down(self, input: Tensor, matrix: Tensor, dropout: Dropout) -> Tensor:
        """A separate method, so that `use_ckpting: lora` can checkpoint it."""
        return linear(dropout(input, f"{self._path} adapter"), matrix) * self.scale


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
            is_trained = (trained[slots] == ids)[:, None]
            embedded = torch.where(is_trained, functional.embedding(slots, self.rows), embedded)
        if self.lora_A is not None and self.lora_B is not None:
            low = functional.embedding(ids, self.lora_A.T) * self.scale
            embedded = embedded + functional.linear(low, self.lora_B)
        return embedded


class _FrozenProduct(torch.autograd.Function):
    """Upcasts or dequantizes the weight again in the backward pass, and so saves nothing for it."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        context.weight = weight
        return matmul_nt(input, weight.to(input.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return matmul_nt(gradient.contiguous(), context.weight.to(gradient.dtype).T), None


def apply_adapters(
    model: NativeModel, adaptation: AdapterSpec, dtype: torch.dtype = torch.float32
) -> LoraDropout:
    """Swaps in LoRA layers. Every weight keeps its name, and only those that are saved require a gradient."""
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
    """Replaces those parameters with plain attributes, wherever they are tied. Vectors take `dtype`."""
    parameters, owners = dict(model.named_parameters()), parameter_owners(model)
    for name, stored in frozen.items():
        weight = stored.to(dtype) if len(stored.shape) == 1 else stored
        for owner, attribute in owners[parameters[name]]:
            delattr(owner, attribute)
            setattr(owner, attribute, weight)


def init_adapter_weights(
    model: NativeModel, names: Iterable[str], base: Callable[[str], Tensor], seed: int
) -> Iterable[tuple[str, Tensor]]:
    """Initial weights, drawn as PEFT draws them, with which an adapted model computes what its base does."""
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
