"""Published families rotate a head's two halves against each other, where ours may pair neighbours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import Weights

_ROTATED = {"linear_query", "linear_keys", "query_norm", "key_norm"}


def with_rotary_halves(model: StoredModel, *, original_base: bool) -> StoredModel:
    """The same function, as attention's scores do not change if queries and keys are reordered alike."""
    description = model.description.folded
    architecture, stack = description.architecture, description.architecture.decoder
    rotates = architecture.position_encoding_type == "Rotary" and stack.rotary_width == stack.head_width
    if not (rotates and stack.rope_config.rotary_interleave) or architecture.encoder:
        return model
    rope = stack.rope_config.model_copy(update={"rotary_interleave": False})
    architecture = architecture.model_copy(update={"decoder": stack.model_copy(update={"rope_config": rope})})
    return replace(
        model,
        description=replace(description, architecture=architecture),
        native_weights=lambda: _Reordered(model.weights(original_base=original_base), stack.head_width),
    )


@dataclass(frozen=True)
class _Reordered:
    weights: Weights
    head_width: int

    @property
    def meta_tensors(self) -> Mapping[str, Tensor]:
        return self.weights.meta_tensors

    def read(self, name: str) -> Tensor:
        """Each head's even rows come first, and then its odd ones."""
        tensor = self.weights.read(name)
        if name.split(".")[-2] not in _ROTATED:
            return tensor
        return tensor.unflatten(0, (-1, self.head_width // 2, 2)).transpose(1, 2).flatten(0, 2)
