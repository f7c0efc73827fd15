"""The layers that compute with a frozen weight and its adapter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.kernels.device import at_least_fp32, compute_dtype, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.experts import ExpertLinear
from trainkit.kernels.linear import Product, linear
from trainkit.kernels.lora import Recomputable, frozen_product, lora_product
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.models.moe import EXPERT_DROPOUT
from trainkit.records import TokenKind

# A row of zeros, as a padded vocabulary has, then stays zero under DoRA, in place of 0 / 0.
_MIN_NORM = 1e-12


@dataclass
class LoraDropout:
    """Shared by a model's adapters. `of_pass` is set for each pass; without one nothing is dropped."""

    rate: float
    tokens: Mapping[str, TokenKind]
    of_pass: Dropout | None = None

    def of(self, module: str) -> Dropout:
        """The dropout of that module's input, at this point of the forward pass."""
        if of_rows := EXPERT_DROPOUT.get():
            return replace(of_rows, rate=self.rate, shard=0)  # `LoraLinear` picks its shard's columns.
        if self.of_pass is None:
            return Dropout()
        return Dropout(self.rate, 0.0, self.of_pass.path, self.of_pass.part, self.tokens[module])


@dataclass(frozen=True)
class InputShard:
    """A tensor-parallel rank's `part` of a layer's inputs, and the sum over all ranks."""

    part: range
    all_reduce: Callable[[Tensor], Tensor]


class LoraLayer(nn.Module):
    """A layer over a frozen weight, which stays in the form in which it was stored or quantized.

    lora_A: [rank, inputs] and lora_B: [outputs, rank], as in PEFT. An embedding's inputs are its tokens.
    magnitude: [outputs], under DoRA: the norm that each output's weights are scaled to.
    rows: [len(row_ids), width] replace those of the weight. `row_ids` are sorted. In a shard of the weight
        they count from its first row, and some lie outside it.
    """

    weight: Any
    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None
    magnitude: nn.Parameter | None
    rows: nn.Parameter | None

    def __init__(self, weight: nn.Parameter, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = weight
        self.in_features, self.out_features = inputs, outputs
        self.lora_A = self.lora_B = self.magnitude = self.rows = None
        self.scale = 0.0
        self.row_ids: list[int] = []
        self.input_shard: InputShard | None = None
        self._fixed_gain: Tensor | None = None

    def add_low_rank(self, rank: int, scale: float, *, use_dora: bool = False) -> None:
        self.lora_A = nn.Parameter(torch.empty(rank, self.in_features, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(self.out_features, rank, device="meta"))
        self.magnitude = nn.Parameter(torch.empty(self.out_features, device="meta")) if use_dora else None
        self.scale = scale

    def forget_gain(self) -> None:
        """For a layer whose weights are replaced."""
        self._fixed_gain = None

    def _row_ids_on(self, device: torch.device) -> Tensor:
        return to_device(np.array(self.row_ids, np.int64), device)

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        """The weight as [outputs, inputs], with any trained rows in their places."""
        weight = self.weight.to(dtype)
        if self.rows is not None:
            ids = np.array(self.row_ids, np.int64)
            slots = np.flatnonzero((ids >= 0) & (ids < len(weight)))
            rows = self.rows[to_device(slots, weight.device)].to(dtype)
            weight = weight.index_copy(0, to_device(ids[slots], weight.device), rows)
        return weight.T if isinstance(self, LoraEmbedding) else weight

    def _gain(self, dtype: torch.dtype) -> Tensor:
        """[outputs]: DoRA's magnitude / |W + scale B A|, less 1, which 16 bits then round no update out of.

        The norm gets no gradient. Its square is |W|^2 + scale B . (2 W A' + scale B A A'), with no B A in it.
        """
        if self._fixed_gain is not None:
            return self._fixed_gain
        assert self.magnitude is not None and self.lora_A is not None and self.lora_B is not None
        wide = at_least_fp32(dtype)
        with torch.no_grad(), torch.autocast(self.magnitude.device.type, enabled=False):
            weight, down, up = self._matrix(dtype), self.lora_A.to(wide), self.lora_B.to(wide) * self.scale
            crossed = 2 * (weight @ down.to(dtype).T).to(wide) + up @ (down @ down.T)
            squares = torch.linalg.vector_norm(weight, dim=1, dtype=wide).square() + (up * crossed).sum(1)
            squares = self.input_shard.all_reduce(squares) if self.input_shard else squares
        gain = self.magnitude / squares.clamp(min=_MIN_NORM**2).sqrt() - 1
        if not self.magnitude.requires_grad:
            self._fixed_gain = gain  # Decoding would compute it again for each token.
        return gain


class LoraLinear(LoraLayer):
    """W x + bias + scale B A dropout(x). DoRA adds gain x (W + scale B A) dropout(x), as PEFT does.

    `packed` is a second form of W, in a model that only decodes and scores.
    """

    bias: Tensor | None

    def __init__(self, plain: nn.Linear, path: str, dropout: LoraDropout) -> None:
        super().__init__(plain.weight, plain.in_features, plain.out_features)  # type: ignore[arg-type]
        self.bias = plain.bias
        self.packed: Product | None = None
        self._path = path
        self._dropout = dropout

    def forward(self, input: Tensor, source: Recomputable | None = None) -> Tensor:
        """[tokens, in] -> [tokens, out]. With a `source`, plain LoRA does not save its input."""
        if self.packed is None or self.magnitude is not None or self.rows is not None:
            return self.project(input, self.bias, source)
        # Decoding comes here for each layer and token, where every call counts.
        output, down, up = self.packed(input, self.bias), self.lora_A, self.lora_B
        if down is not None and up is not None:
            output.flatten(0, -2).addmm_(
                functional.linear(input, down).flatten(0, -2), up.T, alpha=self.scale
            )
        return output

    def project(
        self, input: Tensor, bias: Tensor | None = None, source: Recomputable | None = None
    ) -> Tensor:
        """The output with that bias. A row-parallel layer adds its own after the all-reduce."""
        input = input.to(compute_dtype(input))
        if self._is_plain_lora and self.lora_A is not None and self.lora_B is not None:
            output = lora_product(input, self.weight, self.lora_A, self.lora_B, self.scale, source)
            return output if bias is None else output + bias.to(output.dtype)
        product = self._base_product(input)
        output = product if bias is None else product + bias.to(product.dtype)
        if self.magnitude is None or self.rows is not None:
            return output if (term := self.low_rank_term(input)) is None else linear(*term).add_(output)
        assert self.lora_A is not None and self.lora_B is not None
        dropout = self._dropout.of(self._path)
        update = linear(self.down(input, self.lora_A, dropout), self.lora_B)
        direction = update + (self._base_product(self._dropped(input, dropout)) if dropout.rate else product)
        return torch.addcmul(output + update, direction, self._gain(input.dtype).to(input.dtype))

    @property
    def _trains_weight(self) -> bool:
        return isinstance(self.weight, Tensor) and self.weight.requires_grad

    @property
    def _is_plain_lora(self) -> bool:
        """Whether any adapter has only its two matrices, reads the input as it is, and has a frozen base."""
        has_more = self.magnitude is not None or self.rows is not None
        return not (self._trains_weight or has_more or self.packed or self._dropout.rate)

    @property
    def recomputes_input(self) -> bool:
        """Whether it would take a `source`. Tensor parallelism replaces `forward` by one that does not."""
        return self.lora_A is not None and self._is_plain_lora and "forward" not in vars(self)

    def as_expert_linear(self) -> ExpertLinear | None:
        """The layer for the experts' kernel, unless it has more than a weight and plain LoRA."""
        if self.magnitude is not None or self.rows is not None:
            return None
        return ExpertLinear(self.weight, self.lora_A, self.lora_B, self.scale, self._dropout.rate)

    def low_rank_term(self, input: Tensor) -> tuple[Tensor, Tensor] | None:
        """[tokens, rank] and [out, rank], whose product is all that training has added to the output.

        DoRA's term has full rank, so only the LM head's fused loss takes it in this form.
        """
        terms: list[tuple[Tensor, Tensor]] = []
        if self.lora_A is not None and self.lora_B is not None:
            dropout, dtype = self._dropout.of(self._path), compute_dtype(input)
            low = self.down(input, self.lora_A, dropout)
            if self.magnitude is None:
                terms.append((low, self.lora_B))
            else:
                gain = self._gain(dtype)[:, None]
                terms.append((low, (self.lora_B * (1 + gain)).to(dtype)))
                terms.append((self._dropped(input, dropout), self._matrix(dtype) * gain.to(dtype)))
        if self.rows is not None:
            ids, dtype = self._row_ids_on(input.device), self.rows.dtype
            base = self.weight.to(dtype) if isinstance(self.weight, QuantizedWeight) else self.weight
            one_hot = torch.arange(len(base), device=input.device)[:, None] == ids
            change = self.rows - base[ids.clamp(0, len(base) - 1)].to(dtype)
            terms.append((functional.linear(input, change), one_hot.to(dtype)))
        if len(terms) < 2:
            return terms[0] if terms else None
        lows, ups = zip(*terms, strict=True)
        return torch.cat(lows, dim=-1), torch.cat(ups, dim=1)

    def down(self, input: Tensor, matrix: Tensor, dropout: Dropout) -> Tensor:
        """A separate method, so that `use_ckpting: lora` can checkpoint it."""
        return linear(self._dropped(input, dropout), matrix) * self.scale

    def _dropped(self, input: Tensor, dropout: Dropout) -> Tensor:
        """A shard of the inputs takes its columns of the mask that one process would draw."""
        site = f"{self._path} adapter"
        if self.input_shard is None or not dropout.rate:
            return dropout(input, site)
        mask, part = dropout.mask(input[:, :1].expand(-1, self.in_features), site), self.input_shard.part
        keep = None if mask.keep is None else mask.keep[:, part.start : part.stop].contiguous()
        return replace(mask, keep=keep).applied_to(input)

    def _base_product(self, input: Tensor) -> Tensor:
        if self.packed:
            return self.packed(input)
        if self._trains_weight:
            return linear(input, self.weight)
        return frozen_product(input, self.weight)


class LoraEmbedding(LoraLayer):
    """`dtype` is that of the activations."""

    def __init__(self, plain: nn.Embedding, dtype: torch.dtype) -> None:
        super().__init__(plain.weight, plain.num_embeddings, plain.embedding_dim)  # type: ignore[arg-type]
        self.num_embeddings = plain.num_embeddings
        self._dtype = dtype

    def forward(self, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, width]"""
        embedded = functional.embedding(ids, self.weight).to(self._dtype)
        if self.rows is not None:
            trained = self._row_ids_on(ids.device)
            slots = torch.searchsorted(trained, ids.contiguous()).clamp(max=len(trained) - 1)
            is_trained = (trained[slots] == ids)[..., None]
            embedded = torch.where(is_trained, functional.embedding(slots, self.rows), embedded)
        if self.lora_A is not None and self.lora_B is not None:
            low = functional.embedding(ids, self.lora_A.T) * self.scale
            embedded = embedded + functional.linear(low, self.lora_B)
        if self.magnitude is not None:
            embedded = embedded + embedded * self._gain(self._dtype).to(embedded.dtype)
        return embedded


def merge_low_rank(weight: Tensor, down: Tensor, up: Tensor, scale: float, magnitude: Tensor | None) -> None:
    """Adds an adapter to `weight`, [outputs, inputs] in fp32, in place."""
    weight.addmm_(up.float(), down.float(), alpha=scale)
    if magnitude is not None:
        weight.mul_((magnitude / weight.norm(dim=1).clamp(min=_MIN_NORM))[:, None])
