"""What training, objectives and evaluation need of a model, and the inputs that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from trainkit.kernels.attention import Attend
from trainkit.kernels.device import allocate, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.models.lm_head import LMHead
from trainkit.records import Batch, Integers
from trainkit.specs.model import ModelSpec

NO_DROPOUT = Dropout()


@dataclass(frozen=True)
class StackInputs:
    """What a stack reads, and how its tokens attend to each other.

    ids, positions: [tokens]. lengths: [tokens], on the host, of the full sequence that each is part of.
    """

    ids: Tensor
    positions: Tensor
    lengths: Integers
    attend: Attend


@dataclass(frozen=True)
class ModelInputs:
    """A micro-batch on the device, or this rank's tokens of it under sequence parallelism.

    `places` are the indices of its target tokens in `batch`. `rows` are the examples that this rank counts.
    If the stacks read a shared prefix only once, `copies` has each target token's place among those read.
    """

    source: StackInputs | None
    target: StackInputs
    attend_to_source: Attend | None
    batch: Batch
    places: Integers | slice
    rows: int
    copies: Tensor | None = None

    @property
    def labels(self) -> Integers:
        """[target tokens], on the host. `IGNORED` marks a token that carries no loss."""
        return self.batch.labels[self.places]


class Model(nn.Module, ABC):
    """A model returns hidden states, and only its `lm_head` projects them to logits.

    It is built on the meta device: `materialize` allocates its weights, which must then be filled. On any
    back end, the token embeddings are `encoder.embeddings` and `decoder.embeddings`, the head `generator`.

    constants: the parameters that are saved with the model, but never trained.
    opaque: the modules that an adapter may not replace.
    uncast: the matrices that their module does not cast as it computes, so a frozen one is cast once.
    """

    architecture: ModelSpec
    estimator: Any
    score: Any
    allow_fused_attention = True
    constants: frozenset[str] = frozenset()
    opaque: frozenset[str] = frozenset()
    uncast: frozenset[str] = frozenset()

    @abstractmethod
    def inputs(self, batch: Batch) -> ModelInputs:
        """Copies a micro-batch to the device."""

    @abstractmethod
    def forward(self, batch: Batch | ModelInputs, dropout: Dropout = NO_DROPOUT) -> Tensor:
        """The decoder's last hidden states, as [target tokens, hidden]."""

    @property
    @abstractmethod
    def lm_head(self) -> LMHead: ...

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """This rank's transformer blocks, in order: the units of activation checkpointing."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def materialize(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Self:
        allocate(self, device, dtype)
        return self

    def ids(self, array: Integers) -> Tensor:
        return to_device(array, self.device).long()


class DecodingCache(Protocol):
    """What a model keeps between decoding steps, for some requests that have equally many rows."""

    device: torch.device

    def select(self, parents: Integers, requests: Integers | None) -> None:
        """Row i becomes row parents[i], and request i becomes requests[i]. With None, all requests stay."""

    def fork(self, owners: Integers) -> None:
        """Right after a prefill: request i becomes one more that has the prompt of request owners[i]."""

    def merge(self, other: Any) -> None:
        """Appends the requests of another cache of the same model."""


class Prompted(Protocol):
    """The token ids that decoding starts from."""

    @property
    def prompt(self) -> Sequence[int]: ...

    @property
    def source(self) -> Sequence[int] | None: ...


class DecodingRunner(Protocol):
    """Makes all of a generator's calls on a model."""

    has_encoder: bool

    def prefill(self, requests: Sequence[Any]) -> tuple[DecodingCache, Tensor]:
        """Reads `Prompted` requests into a new cache. Returns it, and logits as [requests, vocabulary]."""

    def decode(self, caches: Sequence[Any], tokens: Sequence[Integers]) -> Sequence[Tensor]:
        """Appends tokens, [rows], to each cache. Returns their logits: [rows, vocabulary]."""
