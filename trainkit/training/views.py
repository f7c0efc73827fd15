"""Unsharded copies of the model in training, for the passes that need no gradient."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.adapters.packing import pack_frozen, packable_layers
from trainkit.checkpoint.state import TrainingState
from trainkit.comm import Comm
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.weights import meta_model
from trainkit.models.base import Model
from trainkit.objectives.base import ModelView
from trainkit.parallel.gathered_weights import GatheredWeights

# A model-parallel model up to this size is all-gathered at once, not a block at a time for each token.
SMALL_MODEL_BYTES = 2**28


@dataclass
class ModelViews:
    """One model, built when first needed, which takes each set of weights. It computes as training does.

    decodes: whether the objective samples. An adapter's base is then packed for that, once for the run.
    room: the bytes within which the rest of it is widened for as long as a view lasts. That changes no bit.
    """

    description: ModelDescription
    training: TrainingConfig
    state: TrainingState
    comm: Comm
    decodes: bool = False
    room: float = 0
    _built: tuple[Model, GatheredWeights] | None = None

    @property
    def live(self) -> ModelView:
        return self._view(lambda: self.state.layout.local)

    @property
    def saved(self) -> ModelView:
        """The weights that a save would write, which may be an average."""
        return self._view(lambda: self.state.model_weights)

    @property
    def reference(self) -> ModelView:
        return self._view(lambda: self.state.layout.local | self.state.reference)

    def _view(self, shards: Callable[[], Mapping[str, Tensor]]) -> ModelView:
        @contextmanager
        def lend() -> Iterator[Model]:
            model, weights = self._filled(shards())
            try:
                with torch.no_grad(), training_autocast(self.training, self.state.model.device):
                    yield model
                weights.settle()
            finally:
                weights.end()

        return lend

    def _filled(self, shards: Mapping[str, Tensor]) -> tuple[Model, GatheredWeights]:
        if self._built:
            self._built[1].refill(shards)
            return self._built
        state, dtype = self.state, self.training.storage_dtype
        model = meta_model(self.description, dtype)
        model.allow_fused_attention = state.model.allow_fused_attention
        by_block = gathers_by_block(model, self.training, self.comm.size)
        widened = self._prepare_base(model) if self.decodes else ()
        weights = GatheredWeights(
            model, shards, state.frozen, state.layout, self.comm, dtype, by_block=by_block, widened=widened
        )
        self._built = model, weights
        return self._built

    def _prepare_base(self, model: Model) -> Collection[str]:
        """Packs what it can of an adapter's base. Returns the names of the weights to widen."""
        frozen = self.state.frozen
        packed = pack_frozen(packable_layers(model), frozen, self.training.torch_compute_dtype)
        sizes = {
            name: 4 * each.numel()
            for name, each in frozen.items()
            if isinstance(each, Tensor) and name not in packed
        }
        return sizes if sum(sizes.values()) < self.room else ()


def training_autocast(training: TrainingConfig, device: torch.device) -> AbstractContextManager[object]:
    """The context in which weights of the storage dtype compute as they do in training."""
    computed = training.torch_compute_dtype
    return nullcontext() if training.storage_dtype == computed else torch.autocast(device.type, computed)


def gathers_by_block(model: Model, training: TrainingConfig, ranks: int) -> bool:
    dims, divides_experts = training.parallel_dims(ranks), training.expert_parallel_size > 1
    is_small = sum(each.nbytes for each in model.parameters()) <= SMALL_MODEL_BYTES
    if (dims.is_split or divides_experts) and is_small:
        return False
    is_stage_3 = training.zero_stage == 3 and training.shards(dims.holders) > 1
    return is_stage_3 or divides_experts or dims.holders < dims.ranks
