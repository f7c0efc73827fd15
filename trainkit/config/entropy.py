"""Which of the decoder's attentions the reported entropy is made of."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainkit.config.model import ModelSpec
from trainkit.config.section import Diagnostic
from trainkit.config.training import TrainingConfig

TYPES = ("self", "context", "std")

_TYPES_KEY, _LAYERS_KEY = "training.attention_entropy_types", "training.attention_entropy_layers"


@dataclass(frozen=True)
class EntropyLayers:
    training: TrainingConfig
    architecture: ModelSpec

    @property
    def sites(self) -> list[tuple[str, int]]:
        """`self` or `context`, and a layer, for each number that is combined. `std` repeats one of them."""
        kinds = ["self", "context"] if self.architecture.encoder else ["self"]
        every_layer = range(self.architecture.decoder.layers)
        by_type = {kind: [(kind, layer) for layer in every_layer] for kind in kinds}
        by_type["std"] = by_type[kinds[-1]][-1:]
        types, layers = self.training.attention_entropy_types, self.training.attention_entropy_layers
        return [
            (kind, layer)
            for name, own in by_type.items()
            for kind, layer in own
            if (types is None or name in types) and (layers is None or layer in layers)
        ]

    def conflicts(self) -> Iterator[Diagnostic]:
        if not self.training.log_attention_entropy:
            return
        types, layers = self.training.attention_entropy_types, self.training.attention_entropy_layers
        last = self.architecture.decoder.layers - 1
        unknown = [name for name in types or () if name not in TYPES]
        beyond = [layer for layer in layers or () if layer > last]
        if unknown:
            yield Diagnostic(
                _TYPES_KEY, f"`{unknown[0]}` is no type of attention; choose from {', '.join(TYPES)}"
            )
        if beyond:
            message = f"the decoder has no layer {beyond[0]}; its layers are numbered from 0 to {last}"
            yield Diagnostic(_LAYERS_KEY, message, ("model",))
        if not (unknown or beyond or self.sites):
            key, reason = self._why_nothing_is_left()
            hint = "leave the key out, or set log_attention_entropy: false"
            yield Diagnostic(
                key, f"leaves nothing to measure: {reason}; {hint}", ("model", _TYPES_KEY, _LAYERS_KEY)
            )

    def _why_nothing_is_left(self) -> tuple[str, str]:
        types, layers = self.training.attention_entropy_types, self.training.attention_entropy_layers
        if [] in (types, layers):
            return _TYPES_KEY if types == [] else _LAYERS_KEY, "the list is empty"
        if "std" in (types or ()):
            return _LAYERS_KEY, f"`std` is of the last layer, {self.architecture.decoder.layers - 1}"
        return _TYPES_KEY, "a language model has no `context` attention"

    def warnings(self) -> Iterator[Diagnostic]:
        types = self.training.attention_entropy_types or ()
        if not (self.training.log_attention_entropy and self.sites):
            return
        if "context" in types and not self.architecture.encoder:
            yield Diagnostic(_TYPES_KEY, "`context` has no effect in a language model")
        if "std" in types and self.architecture.decoder.layers - 1 not in {layer for _, layer in self.sites}:
            yield Diagnostic(
                _TYPES_KEY, "`std` has no effect: attention_entropy_layers leaves the last layer out"
            )
