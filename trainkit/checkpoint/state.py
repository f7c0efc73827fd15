"""The tensors of a run in progress, under names that no layout of ranks changes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from trainkit.checkpoint.tensors import load_tensors, save_tensors, stored_names
from trainkit.model.transformer import Transformer
from trainkit.optim.averaging import WeightAverage
from trainkit.optim.optimizer import Optimizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingState:
    model: Transformer
    optimizer: Optimizer
    average: WeightAverage

    def weights_are_finite(self) -> bool:
        return all(each.isfinite().all() for each in self.model.parameters())

    def save(self, folder: Path) -> None:
        save_tensors(folder, self._tensors())

    def restore(self, folder: Path) -> None:
        """State that the checkpoint lacks, because the recipe has since turned it on, starts afresh."""
        stored, tensors = stored_names(folder), self._tensors()
        load_tensors(
            folder,
            {name: each for name, each in tensors.items() if name in stored or name.startswith("weights.")},
        )
        fresh = {name.partition(".")[0] for name in tensors.keys() - stored}
        if "average" in fresh:
            logger.warning("The checkpoint has no averaged weights, so the average starts from its weights")
            self.average.restart()
        if "optimizer" in fresh:
            logger.warning("The checkpoint lacks some of this optimizer's state, which starts at zero")

    def _tensors(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {
            "weights": dict(self.model.named_parameters()),
            "optimizer": self.optimizer.state(),
            "average": self.average.tensors,
        }
        return {
            f"{group}.{name}": each.detach() for group, own in groups.items() for name, each in own.items()
        }
