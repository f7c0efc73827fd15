"""What the frozen base under an adapter adds to each rank's memory and traffic."""

from dataclasses import dataclass, replace

import torch

from trainkit.adapters.adapting import attach_frozen, frozen_names, is_quantized
from trainkit.adapters.packing import packed_bytes
from trainkit.config.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.model.transformer import NativeModel
from trainkit.parallel.costs import DataParallelCosts, Shapes
from trainkit.training.first_state import sharded_frozen


@dataclass(frozen=True)
class FrozenCosts:
    """resident: the bytes on every rank. widened: those of the largest matrix, while it is unpacked.

    `blocks` and `root` are the shapes of what ZeRO's stage 3 divides, as rows and the bytes of each.
    """

    resident: int
    widened: int
    blocks: list[Shapes]
    root: Shapes

    @classmethod
    def taken_from(
        cls, model: NativeModel, description: ModelDescription, training: TrainingConfig
    ) -> "FrozenCosts":
        """Leaves `model` with its trained parameters alone."""
        stored = _stored_type(description)
        frozen = {name: model.get_parameter(name).detach() for name in frozen_names(model)}
        units: dict[str, list[tuple[int, int]]] = {"": []}
        for name in (sharded := sharded_frozen(model, description, training, training.world_size)):
            block = ".".join(name.split(".")[:3]) if ".layers." in name else ""
            units.setdefault(block, []).append((len(frozen[name]), frozen[name].shape[1] * stored.itemsize))
        attach_frozen(model, frozen)
        packed = {
            name: size
            for name, each in frozen.items()
            if (size := _packed_size(description, name, each.shape))
        }
        resident = [
            packed.get(name, each.numel() * stored.itemsize)
            for name, each in frozen.items()
            if name not in sharded
        ]
        computed = training.torch_compute_dtype
        # A packed matrix passes through fp32.
        widened = [
            each.numel() * (computed.itemsize + 4 * (computed != torch.float32) * (name in packed))
            for name, each in frozen.items()
            if name in packed or stored != computed
        ]
        root = units.pop("")
        return cls(sum(resident), max(widened, default=0), list(units.values()), root)

    def held_with(self, held: dict[str, int], trained: DataParallelCosts) -> dict[str, int]:
        own = self._costs(trained)
        largest = max(map(own.part, self.blocks), default=0)
        # One block computes while the next arrives, each beside the buffer that it came in.
        gathered = own.shards * 2 * (own.part(self.root) + 2 * largest)
        base = self.resident + own.own_elements + self.widened
        return {"base": base, **held, "gathered": held["gathered"] + gathered}

    def sent_bytes(self, trained: DataParallelCosts) -> int:
        return self._costs(trained).traffic_bytes()["weights"]

    def _costs(self, trained: DataParallelCosts) -> DataParallelCosts:
        return replace(trained, blocks=self.blocks, root=self.root, root_by_stage=self.root, stored=1)


def _packed_size(description: ModelDescription, name: str, shape: torch.Size) -> int | None:
    assert description.adapter
    adaptation, scheme = description.adapter.adaptation, description.scheme_of(name)
    if is_quantized(name, adaptation):
        if adaptation.quant_type.startswith("bnb"):
            return packed_bytes(shape, adaptation.quant_type, double=adaptation.double_quantize)
        scheme = adaptation.scheme(shape[1])
    if scheme is None:
        return None
    if scheme.kind != "groups":
        return packed_bytes(shape, "bnb_8bit" if scheme.bits == 8 else "bnb_NF4", double=False)
    # A scale of two bytes and a zero of one.
    return shape.numel() * scheme.bits // 8 + 3 * shape.numel() // (scheme.group_size or shape[1])


def _stored_type(description: ModelDescription) -> torch.dtype:
    """As the published config says, so that no weights have to be fetched."""
    config = description.lineage.config if description.lineage else {}
    named = config.get("dtype") or config.get("torch_dtype")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(named), torch.float32)
