"""Linear layers and tables over a frozen weight, which stays in the form in which it was stored or packed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.adapters.packing import QuantizedWeight
from trainkit.model.dropout import Dropout
from trainkit.model.placement import to_device
from trainkit.model.products import linear, matmul_nt
from trainkit.records import TokenKind


@dataclass
class LoraDropout:
    """Shared by a model's adapters. `of_pass` is set for each pass; without one nothing is dropped."""

    rate: float = 0.0
    of_pass: Dropout | None = None

    def __call__(self, values: Tensor, module: str) -> Tensor:
        if self.of_pass is None:
            return values
        own = Dropout(self.rate, 0.0, self.of_pass.path, self.of_pass.part, tokens_read_by(module))
        return own(values, f"{module} adapter")


def tokens_read_by(module: str) -> TokenKind:
    """What the rows of a linear layer's input are."""
    if module.startswith("encoder.") or module.endswith(
        ("context_attn.linear_keys", "context_attn.linear_values")
    ):
        return "source"
    return "supervised" if module == "generator" else "target"


class LoraLayer(nn.Module):
    """lora_A: [rank, inputs] and lora_B: [outputs, rank], as in PEFT; a table's inputs are its tokens.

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
            own = self._row_ids_on(ids.device)
            slots = torch.searchsorted(own, ids.contiguous()).clamp(max=len(own) - 1)
            embedded = torch.where(
                (own[slots] == ids)[:, None], functional.embedding(slots, self.rows), embedded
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
