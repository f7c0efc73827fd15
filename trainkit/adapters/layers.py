"""The layers that compute with a frozen weight and its adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.kernels.device import compute_dtype, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import linear, matmul_nt
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.models.moe import EXPERT_DROPOUT
from trainkit.records import TokenKind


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
