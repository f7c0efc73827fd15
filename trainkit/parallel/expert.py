"""Expert parallelism: ranks divide each layer's experts, and tokens travel to theirs by all-to-all.

The ranks that would hold the same weights form groups of consecutive ranks, and each group has every expert
once. An expert's gradient is reduced, and its state sharded, across the ranks that hold that expert.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainkit.adapters.frozen import is_quantized
from trainkit.comm import DistContext
from trainkit.config.sections.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.weights import meta_model
from trainkit.kernels.device import compute_dtype
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.kernels.row_dropout import RowDropout
from trainkit.models.moe import MoE
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.data.group import join_data_group
from trainkit.parallel.group.init import new_subgroup

Weight = TypeVar("Weight", bound=Tensor | QuantizedWeight)


class LocalExperts(nn.Module):
    """A rank's experts of one layer, under their numbers in the full model.

    Unlike a `ModuleList` it is called, and so it can be an FSDP unit.
    """

    def __init__(self, experts: nn.ModuleList, rank: int, ranks: int) -> None:
        super().__init__()
        self.ranks, count = ranks, len(experts) // ranks
        for number in range(rank * count, (rank + 1) * count):
            self.add_module(str(number), experts[number])

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()

    def __len__(self) -> int:
        return len(self._modules)

    def forward(self, rows: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        return run(rows)


def keep_experts(model: nn.Module, rank: int, ranks: int) -> None:
    """Removes the experts of all other ranks from a model that is on the meta device."""
    for layer in [each for each in model.modules() if isinstance(each, MoE) and ranks > 1]:
        layer.add_module("experts", LocalExperts(layer.experts, rank, ranks))


def local_experts(module: nn.Module) -> list[LocalExperts]:
    return [each for each in module.modules() if isinstance(each, LocalExperts)]


def expert_peers(model: nn.Module) -> dict[str, list[str]]:
    """For each parameter of the experts that were kept, the name of its counterpart on each rank."""
    return {
        f"{path}.{number}.{name}": [
            f"{path}.{rank * len(experts) + place}.{name}" for rank in range(experts.ranks)
        ]
        for path, experts in model.named_modules()
        if isinstance(experts, LocalExperts)
        for place, (number, expert) in enumerate(experts.named_children())
        for name, _ in expert.named_parameters()
    }


def check_experts_alike(description: ModelDescription, ranks: int) -> None:
    """Ranks whose experts were adapted or packed differently would not make the same collectives."""
    if ranks == 1 or description.adapter is None:
        return
    model, adaptation = meta_model(description), description.adapter.adaptation
    for path, layer in model.named_modules():
        if not isinstance(layer, MoE):
            continue
        forms = [
            [
                (each.shape, each.requires_grad, is_quantized(name, adaptation), description.scheme_of(name))
                for name, each in expert.named_parameters(f"{path}.experts.{number}")
            ]
            for number, expert in enumerate(layer.experts)
        ]
        if odd := next((number for number, form in enumerate(forms) if form != forms[0]), None):
            raise UserError(
                f"training.expert_parallel_size needs a layer's experts to be adapted and quantized alike,"
                f" but experts 0 and {odd} of {path} differ; name no single expert in lora_layers,"
                " quant_layers or modules_to_save, or set expert_parallel_size to 1"
            )


class ExpertParallel:
    """Leaves `model`, which is on the meta device, with this rank's experts. All ranks must construct it.

    comm: the ranks that exchange tokens. data_group: those that hold the same experts as this one.
    peers: as from `expert_peers`. absent: the names of the parameters of the other ranks' experts.
    """

    def __init__(
        self, model: nn.Module, config: TrainingConfig, world: DistContext, device: torch.device
    ) -> None:
        size, dims = config.expert_parallel_size, config.parallel_dims(world.size)
        holders = dims.groups("data", "sequence")
        groups = [each[first : first + size] for each in holders for first in range(0, dims.holders, size)]
        self.comm = ActivationComm(new_subgroup(groups), world.meter, device)
        same_experts = [each[first::size] for each in holders for first in range(size)]
        self.data_group = join_data_group(same_experts, config.expert_shards(dims.holders), world.meter)
        self._all_names = [name for name, _ in model.named_parameters()]
        keep_experts(model, self.comm.rank, size)
        self.peers = expert_peers(model)
        self.absent = {name for names in self.peers.values() for name in names} - self.peers.keys()
        for layer in (each for each in model.modules() if isinstance(each, MoE)):
            layer.run_experts = partial(self._run_experts, layer.experts, layer.run_experts)  # type: ignore[method-assign]

    def with_peers(self, names: Iterable[str]) -> list[str]:
        """Those names and their counterparts on the other ranks, in the full model's order."""
        wanted = {peer for name in names for peer in self.peers.get(name, [name])}
        return [name for name in self._all_names if name in wanted]

    def all_gather(self, name: str, weight: Weight) -> dict[str, Weight]:
        """A full weight by its name and, if it is an expert's, its counterparts on the other ranks."""
        if name not in self.peers:
            return {name: weight}
        comm, own = self.comm, _tensors_in(weight)
        others = [rank for rank in range(comm.size) if rank != comm.rank]
        # By rank, what takes the place of each tensor in a copy of `weight`.
        theirs = {rank: {id(each): each.new_empty(each.shape) for each in own} for rank in others}
        for each in own:
            received = {rank: theirs[rank][id(each)] for rank in others}
            comm.send_recv(dict.fromkeys(others, each), received, wait=True)
        copies = [deepcopy(weight, theirs[rank]) if rank in theirs else weight for rank in range(comm.size)]
        return dict(zip(self.peers[name], copies, strict=True))

    def _run_experts(
        self,
        experts: nn.Module,
        run: Callable[..., Tensor],
        rows: Tensor,
        counts: Tensor,
        dropout: RowDropout,
    ) -> Tensor:
        """Replaces `MoE.run_experts`, which is `run`. rows: [rows, hidden]. counts: [all experts]."""
        comm, one_each = self.comm, dict.fromkeys(range(self.comm.size), 1)
        leaving = counts.view(comm.size, -1)
        arriving = comm.all_to_all(leaving, one_each, one_each)  # [ranks, local experts]
        sent, received = (dict(enumerate(each)) for each in torch.stack([leaving, arriving]).sum(2).tolist())
        # The rows arrive sorted by rank, and then by expert.
        places = torch.arange(arriving.shape[1], device=rows.device).repeat(comm.size)
        targets = places.repeat_interleave(arriving.flatten(), output_size=sum(received.values()))
        order = targets.argsort(stable=True)

        def dispatched(values: Tensor) -> Tensor:
            return comm.all_to_all(values, sent, received).index_select(0, order)

        if dropout.seeds is not None:
            dropout = replace(dropout, seeds=dispatched(dropout.seeds))
        rows = dispatched(rows.to(compute_dtype(rows)))
        outputs = experts(rows, partial(run, counts=arriving.sum(0), dropout=dropout))
        return comm.all_to_all(outputs.index_select(0, order.argsort()), received, sent)


def _tensors_in(value: Any) -> list[Tensor]:
    """A tensor itself, or the codes, scales and codebooks of a quantized weight."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for each in getattr(value, "__dict__", {}).values() for tensor in _tensors_in(each)]
