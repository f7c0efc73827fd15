"""What training, objectives and evaluation need of a model, and the inputs that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainkit.kernels.attention import Attend
from trainkit.kernels.dropout import Dropout
from trainkit.models.lm_head import LMHead
from trainkit.records import Batch, Integers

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
    """

    source: StackInputs | None
    target: StackInputs
    attend_to_source: Attend | None
    batch: Batch
    places: Integers | slice
    rows: int

    @property
    def labels(self) -> Integers:
        """[target tokens], on the host. `IGNORED` marks a token that carries no loss."""
        return self.batch.labels[self.places]


class Model(nn.Module, ABC):
    """A model returns hidden states, and only its `lm_head` projects them to logits."""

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
