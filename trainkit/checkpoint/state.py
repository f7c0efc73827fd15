"""`TrainingState`: a run's weights, optimizer state and average, under names that no parallelism changes."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from trainkit.adapters.frozen import Frozen
from trainkit.checkpoint.tensors import CheckpointReader, tensors_to_write
from trainkit.comm import DataRank
from trainkit.models.base import Model
from trainkit.optim.factories import STEP
from trainkit.optim.optimizer import COMPENSATION, Optimizer, WeightAverage, l2_norms
from trainkit.parallel.state import DataGroup, ParallelState, local_tensor

logger = logging.getLogger(__name__)

_EXCHANGE = "exchange"
_GROUPS = ("weights", "optimizer", "average", "reference")


@dataclass(frozen=True)
class TrainingState:
    """A rank's training tensors. The optimizer and the average work on `layout.trained`, unaware of ranks.

    No frozen weight is saved, whether the layout has it or it is among `frozen`.
    `reference` has the first values of `layout.trained`, if the objective compares with those.
    """

    model: Model
    layout: ParallelState
    optimizer: Optimizer
    average: WeightAverage
    frozen: Frozen
    reference: dict[str, Tensor] = field(default_factory=dict)

    @property
    def model_group(self) -> str:
        """The group of tensors that validation scores and the model folder holds."""
        return "average" if self.average.decay else "weights"

    @property
    def model_weights(self) -> Mapping[str, Tensor]:
        """This rank's shards of that group, as the model folder stores it."""
        return {
            name: self.average.tensors.get(name, each).to(each.dtype)
            for name, each in self.layout.local.items()
        }

    def weights_are_finite(self) -> bool:
        weights = list(self.layout.trained.values())
        # Finite norms decide it in one device synchronization. An infinite one may only have overflowed.
        pairs = zip(weights, l2_norms(weights), strict=True)
        return all(math.isfinite(norm) or each.isfinite().all() for each, norm in pairs)

    def restore(self, folder: Path, groups: Sequence[str] = _GROUPS) -> None:
        """Loads those groups of tensors. State that the recipe has turned on since the save starts afresh."""
        stored = CheckpointReader(folder)
        tensors = {key: each for key, _, each in self._entries() if key.partition(".")[0] in groups}
        missing = {
            key for key in tensors.keys() - stored.meta_tensors.keys() if not key.startswith("weights.")
        }
        # With another optimizer's step count, fresh moments would get the wrong bias correction.
        missing |= {f"{key.rpartition('.')[0]}.{STEP}" for key in missing if _is_moment(key)}
        self._fill(stored, {key: each for key, each in tensors.items() if key not in missing})
        if "optimizer" in groups:
            self.layout.restore_exchange(stored.group(f"{_EXCHANGE}.{self.layout.exchange_place}."))
        fresh = {key.partition(".")[0] for key in missing}
        if "average" in fresh:
            logger.warning("The checkpoint has no averaged weights, so the average starts from its weights")
        if "average" in fresh or "average" not in groups:
            self.average.restart()
        if "reference" in fresh:
            logger.warning("The checkpoint has no reference model, so its weights become the reference")
        if "reference" in fresh or "reference" not in groups:
            for name, each in self.reference.items():
                each.copy_(self.layout.trained[name].detach())
        if "optimizer" in fresh:
            logger.warning("The checkpoint lacks some of this optimizer's state, which starts afresh")

    def _fill(self, stored: CheckpointReader, tensors: Mapping[str, Tensor]) -> None:
        stored.fill(tensors)
        # torch takes paged memory for the host's, so a shard of it is placed as a copy on the device.
        for key, live in self.optimizer.state().items():
            filled = local_tensor(tensors.get(f"optimizer.{key}", live))
            if filled.data_ptr() != live.data_ptr():
                live.copy_(filled)

    def local_tensors(self) -> dict[str, Tensor]:
        """The live tensors that this rank writes. Over all ranks, each value is among them once."""
        layout, written = self.layout, dict[str, Tensor]()
        owned: dict[DataGroup, dict[str, Tensor]] = defaultdict(dict)
        for key, name, each in self._entries():
            if layout.owns(name, unsharded=not each.ndim):
                owned[layout.data_group_of(name)][key] = each
        for group, tensors in owned.items():
            replicas, shards = group.replicas, group.shards
            data_rank = DataRank(replicas.rank * shards.size + shards.rank, replicas.size * shards.size)
            written |= tensors_to_write(tensors, data_rank, shards.size)
        exchange = {
            f"{_EXCHANGE}.{layout.exchange_place}.{key}": each
            for key, each in layout.exchange_state().items()
        }
        return written | exchange

    def _entries(self) -> list[tuple[str, str, Tensor]]:
        """Each tensor with its key and its parameter's name. A shard comes as a DTensor."""
        entries = [
            *((f"weights.{name}", name, each) for name, each in self.layout.trained.items()),
            *(
                (f"optimizer.{key}", key.rpartition(".")[0], each)
                for key, each in self.optimizer.state().items()
            ),
            *((f"average.{name}", name, each) for name, each in self.average.tensors.items()),
            *((f"reference.{name}", name, each) for name, each in self.reference.items()),
        ]
        return [
            (key, name, self.layout.placed(name, each.detach()) if each.ndim else each.detach())
            for key, name, each in entries
        ]


def _is_moment(key: str) -> bool:
    return key.startswith("optimizer.") and not key.endswith(f".{COMPENSATION}")
