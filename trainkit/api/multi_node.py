"""`MultiNodeTrainer`: the engine of `trainkit train`, for your own module, optimizer and loop."""

import atexit
import sys
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from trainkit.checkpoint.adopted import load_adopted, save_adopted
from trainkit.config.distributed import MultiNodeConfig
from trainkit.config.launcher import given_place
from trainkit.errors import UserError
from trainkit.model.placement import pick_device
from trainkit.parallel.adoption import Adoption
from trainkit.parallel.groups import GroupPeers, own_group
from trainkit.parallel.joining import Terms, adopt_default_group, join
from trainkit.parallel.ledger import GradientLedger
from trainkit.parallel.statistics import Stopwatch, bytes_of, peak_bytes
from trainkit.parallel.timing import time_on
from trainkit.parallel.watch import Watch
from trainkit.parallel.wire import Wire
from trainkit.peers import ALONE, Meter, Peers, Team

_SIZES = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "peak_bytes")


class MultiNodeTrainer:
    """Averages gradients over the ranks of a job, and shards state as `config` says.

    All ranks make the same calls in the same order. The two `get_` methods are free for any rank alone.
    """

    def __init__(self, config: MultiNodeConfig, optimizer: torch.optim.Optimizer) -> None:
        self.config = config
        self.optimizer = optimizer
        self.steps = 0
        self._joined: Team | None = None
        self._registered: tuple[Adoption, GradientLedger] | None = None
        self._savers: Peers | None = None
        self._memory: list[dict[str, Any]] = []
        self._stopwatch = Stopwatch(Meter())
        self._is_applying = False

    def initialize_environment(self) -> None:
        """Joins the job of torchrun, mpirun or srun, or the process group that is already set up.

        With neither, this process is the only rank.
        """
        if self._joined:
            return
        if distributed.is_initialized():
            self._joined = adopt_default_group()
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device.index)
            time_on(self.device, self._joined.meter)
        elif place := given_place():
            self._joined, watch = join(place, self.config, Terms(self.config.timeout))
            atexit.register(_leave, watch)
        else:
            self._joined = Team()

    @property
    def rank(self) -> int:
        return self._team.rank

    @property
    def world_size(self) -> int:
        return self._team.size

    @property
    def device(self) -> torch.device:
        return pick_device(self.config.device, index=self._team.local_rank, mend='device="cpu"')

    def register_parameters(self, parameters: nn.Module | Mapping[str, Tensor]) -> None:
        """Takes a module, which is changed in place and called as before, or tensors by name.

        Every rank gets rank 0's values. Bare tensors stay whole on each rank, so for them stage 3 is stage 2.
        """
        if self._registered:
            raise UserError("parameters are already registered; register them all in one call")
        if not isinstance(parameters, nn.Module | Mapping):
            raise UserError("register_parameters takes a module, or a dict of tensors by name")
        team, shards = self._team, self.config.shards(self.world_size)
        wire = Wire(self.config, team.meter, averages=True)
        adoption = Adoption(parameters, self.optimizer, self.device, team, wire)
        self._registered = adoption, GradientLedger(adoption, team.control)
        self.optimizer.register_step_pre_hook(self._refuse_own_step)
        group = own_group([range(shards)], "gloo") if shards > 1 else None
        if self.rank < shards:
            self._savers = GroupPeers(group, team.meter) if group else ALONE
        self._note_memory()
        self._stopwatch = Stopwatch(team.meter)

    def backward(self, loss: Callable[[], Tensor], *, last: bool = False) -> Tensor:
        """Calls `loss`, and accumulates its gradient as `loss().backward()` would. Returns the loss.

        Told of a step's `last` micro-batch, it exchanges gradients while that pass is still running.
        """
        if not callable(loss):
            raise UserError("backward takes a function that computes the loss, as in `lambda: model(batch)`")
        return self._ledger.accumulate(loss, last=last)

    def update_gradients(self, gradients: Mapping[str, Tensor | None]) -> None:
        """Adds this rank's gradients to the step. Each replaces what backward passes left in `.grad`."""
        if not isinstance(gradients, Mapping):
            raise UserError(f"gradients must be a dict of tensors by name, not {type(gradients).__name__}")
        self._ledger.take(gradients)

    def synchronize_gradients(self) -> None:
        """Leaves the mean over the ranks in each parameter's `.grad`, ready for clipping."""
        self._ledger.combine()
        self._adoption.layout.release()
        self._ledger.show_means()

    def apply_gradients(self, accumulation_steps: int = 1) -> None:
        """Divides the gradients by `accumulation_steps`, steps the optimizer, and clears them."""
        if accumulation_steps < 1:
            raise UserError(f"accumulation_steps must be at least 1, not {accumulation_steps}")
        adoption = self._adoption
        self._ledger.combine()  # It sends nothing twice, and no rank can ever step on its own gradient.
        adoption.settle()
        for parameter in adoption.parameters.values():
            if parameter.grad is not None and accumulation_steps > 1:
                parameter.grad.div_(accumulation_steps)
        self._is_applying = True
        try:
            self.optimizer.step()
        finally:
            self._is_applying = False
        adoption.refresh_mirrors()
        self._note_memory()
        self._ledger.clear()
        self.steps += 1
        self._stopwatch.lap()

    def optimizer_step(
        self, gradients: Mapping[str, Tensor | None] | None = None, accumulation_steps: int = 1
    ) -> None:
        """A whole step: `update_gradients`, `synchronize_gradients` and `apply_gradients`."""
        self.update_gradients({} if gradients is None else gradients)
        self.apply_gradients(accumulation_steps)

    def get_memory_usage(self) -> dict[str, Any]:
        """Bytes at the last update, before its gradients were cleared: under `ranks`, `nodes` and `total`."""

        def summed(rows: list[dict[str, Any]]) -> dict[str, int]:
            return {key: sum(row[key] for row in rows) for key in _SIZES}

        self._require_parameters()
        by_node: dict[int, list[dict[str, Any]]] = {}
        for row in self._memory:
            by_node.setdefault(row["node"], []).append(row)
        nodes = [{"node": node, "host": rows[0]["host"], **summed(rows)} for node, rows in by_node.items()]
        return {"ranks": [dict(row) for row in self._memory], "nodes": nodes, "total": summed(self._memory)}

    def get_training_stats(self) -> dict[str, Any]:
        """The job's size and steps, and this rank's traffic and time since it registered its parameters."""
        team = self._team
        return {
            "ranks": team.size,
            "nodes": len(set(team.nodes)),
            "steps": self.steps,
            "bytes_sent": round(team.meter.bytes_sent),
            "compression_ratio": team.meter.compression_ratio,
            **self._stopwatch.totals(),
        }

    def should_save_checkpoint(self) -> bool:
        """True on the ranks that must call `save_checkpoint`: rank 0, or the first group of shards."""
        return self.rank < self.config.shards(self.world_size)

    def save_checkpoint(self, folder: str | PathLike[str], extra: Any = None) -> None:
        """Writes a new folder that any layout can load, with any JSON `extra`. Other ranks may call it."""
        adoption = self._adoption
        if self._savers:
            save_adopted(Path(folder), adoption, self.steps, extra, self._savers)

    def load_checkpoint(self, folder: str | PathLike[str]) -> Any:
        """Restores the weights, buffers, optimizer and `steps`, and drops any gradients. Returns `extra`."""
        self.steps, extra = load_adopted(Path(folder), self._adoption, self._team.control)
        self._ledger.discard()
        return extra

    def full_parameters(self) -> dict[str, Tensor]:
        """Whole copies of the parameters by name, on the CPU of every rank."""
        layout = self._adoption.layout
        self._adoption.settle()
        return {
            name: layout.whole(key, layout.local[key]).detach().to("cpu", copy=True)
            for name, key in self._adoption.keys.items()
        }

    @property
    def _team(self) -> Team:
        if self._joined is None:
            raise UserError("call initialize_environment() first")
        return self._joined

    def _require_parameters(self) -> tuple[Adoption, GradientLedger]:
        if self._registered is None:
            raise UserError("call register_parameters() first")
        return self._registered

    @property
    def _adoption(self) -> Adoption:
        return self._require_parameters()[0]

    @property
    def _ledger(self) -> GradientLedger:
        return self._require_parameters()[1]

    def _refuse_own_step(self, *_: object) -> None:
        if not self._is_applying:
            raise UserError(
                "optimizer.step() would use this rank's gradients alone; call the trainer's optimizer_step()"
            )

    def _note_memory(self) -> None:
        team, parameters = self._team, self._adoption.parameters.values()
        state = (
            each for own in self.optimizer.state.values() for each in own.values() if isinstance(each, Tensor)
        )
        sizes = (
            bytes_of([*parameters, *self._adoption.mirrors.values()]),
            bytes_of(each.grad for each in parameters),
            bytes_of(state),
            peak_bytes(self.device),
        )
        who = {"rank": team.rank, "node": team.nodes[team.rank], "host": team.hosts[team.rank]}
        self._memory = team.control.gather(who | dict(zip(_SIZES, sizes, strict=True)))


def _leave(watch: Watch) -> None:
    """An uncaught exception ends the whole job. Otherwise the other ranks finish in their own time."""
    if error := getattr(sys, "last_value", None):
        watch.report(error)
    else:
        watch.dismiss_all()
        if distributed.is_initialized():
            distributed.destroy_process_group()
