"""`MultiNodeTrainer`: the engine of `trainkit train`, for your own module, optimizer and loop."""

import atexit
import sys
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from trainkit.checkpoint.external import load_wrapped, save_wrapped
from trainkit.comm import SINGLE_PROCESS, Comm, DistContext, Meter
from trainkit.config.launcher import rank_env
from trainkit.config.sections.distributed import MultiNodeConfig
from trainkit.errors import UserError
from trainkit.kernels.device import pick_device
from trainkit.parallel.data.comm import DataParallelComm
from trainkit.parallel.external.gradients import GradientTracker
from trainkit.parallel.external.wrapped_module import WrappedModule
from trainkit.parallel.group.heartbeat import Heartbeat
from trainkit.parallel.group.init import (
    GlooComm,
    JoinOptions,
    from_default_group,
    init_distributed,
    new_subgroup,
)
from trainkit.parallel.timing import Stopwatch, bytes_of, peak_bytes, time_on

_SIZES = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "peak_bytes")


class MultiNodeTrainer:
    """Averages gradients over the ranks of a job, and shards state as `config` says.

    All ranks make the same calls in the same order. The two `get_` methods are free for any rank alone.
    """

    def __init__(self, config: MultiNodeConfig, optimizer: torch.optim.Optimizer) -> None:
        self.config = config
        self.optimizer = optimizer
        self.steps = 0
        self._joined: DistContext | None = None
        self._registered: tuple[WrappedModule, GradientTracker] | None = None
        self._savers: Comm | None = None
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
            self._joined = from_default_group()
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device.index)
            time_on(self.device, self._joined.meter)
        elif place := rank_env():
            self._joined, watch = init_distributed(place, self.config, JoinOptions(self.config.timeout))
            atexit.register(_leave, watch)
        else:
            self._joined = DistContext()

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def device(self) -> torch.device:
        return pick_device(self.config.device, index=self._world.local_rank, hint='device="cpu"')

    def register_parameters(self, parameters: nn.Module | Mapping[str, Tensor]) -> None:
        """Takes a module, which is changed in place and called as before, or tensors by name.

        Every rank gets rank 0's values. Bare tensors stay whole on each rank, so for them stage 3 is stage 2.
        """
        if self._registered:
            raise UserError("parameters are already registered; register them all in one call")
        if not isinstance(parameters, nn.Module | Mapping):
            raise UserError("register_parameters takes a module, or a dict of tensors by name")
        world, shards = self._world, self.config.shards(self.world_size)
        dp_comm = DataParallelComm(self.config, world.meter, averages=True)
        wrapped = WrappedModule(parameters, self.optimizer, self.device, world, dp_comm)
        self._registered = wrapped, GradientTracker(wrapped, world.control)
        self.optimizer.register_step_pre_hook(self._check_not_own_step)
        group = new_subgroup([range(shards)], "gloo") if shards > 1 else None
        if self.rank < shards:
            self._savers = GlooComm(group, world.meter) if group else SINGLE_PROCESS
        self._note_memory()
        self._stopwatch = Stopwatch(world.meter)

    def backward(self, loss: Callable[[], Tensor], *, last: bool = False) -> Tensor:
        """Calls `loss`, and accumulates its gradient as `loss().backward()` would. Returns the loss.

        Told of a step's `last` micro-batch, it exchanges gradients while that pass is still running.
        """
        if not callable(loss):
            raise UserError("backward takes a function that computes the loss, as in `lambda: model(batch)`")
        return self._gradient_tracker.accumulate(loss, last=last)

    def update_gradients(self, gradients: Mapping[str, Tensor | None]) -> None:
        """Adds this rank's gradients to the step. Each replaces what backward passes left in `.grad`."""
        if not isinstance(gradients, Mapping):
            raise UserError(f"gradients must be a dict of tensors by name, not {type(gradients).__name__}")
        self._gradient_tracker.take(gradients)

    def synchronize_gradients(self) -> None:
        """Leaves the mean over the ranks in each parameter's `.grad`, ready for clipping."""
        self._gradient_tracker.combine()
        self._wrapped.layout.release()
        self._gradient_tracker.show_means()

    def apply_gradients(self, accumulation_steps: int = 1) -> None:
        """Divides the gradients by `accumulation_steps`, steps the optimizer, and clears them."""
        if accumulation_steps < 1:
            raise UserError(f"accumulation_steps must be at least 1, not {accumulation_steps}")
        wrapped = self._wrapped
        # It sends nothing twice, and no rank can ever step on its own gradient.
        self._gradient_tracker.combine()
        wrapped.settle()
        for parameter in wrapped.parameters.values():
            if parameter.grad is not None and accumulation_steps > 1:
                parameter.grad.div_(accumulation_steps)
        self._is_applying = True
        try:
            self.optimizer.step()
        finally:
            self._is_applying = False
        wrapped.refresh_mirrors()
        self._note_memory()
        self._gradient_tracker.clear()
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

        self._check_parameters()
        by_node: dict[int, list[dict[str, Any]]] = {}
        for row in self._memory:
            by_node.setdefault(row["node"], []).append(row)
        nodes = [{"node": node, "host": rows[0]["host"], **summed(rows)} for node, rows in by_node.items()]
        return {"ranks": [dict(row) for row in self._memory], "nodes": nodes, "total": summed(self._memory)}

    def get_training_stats(self) -> dict[str, Any]:
        """The job's size and steps, and this rank's traffic and time since it registered its parameters."""
        world = self._world
        return {
            "ranks": world.size,
            "nodes": len(set(world.nodes)),
            "steps": self.steps,
            "bytes_sent": round(world.meter.bytes_sent),
            "compression_ratio": world.meter.compression_ratio,
            **self._stopwatch.totals(),
        }

    def should_save_checkpoint(self) -> bool:
        """True on the ranks that must call `save_checkpoint`: rank 0, or the first group of shards."""
        return self.rank < self.config.shards(self.world_size)

    def save_checkpoint(self, folder: str | PathLike[str], extra: Any = None) -> None:
        """Writes a new folder that any layout can load, with any JSON `extra`. Other ranks may call it."""
        wrapped = self._wrapped
        if self._savers:
            save_wrapped(Path(folder), wrapped, self.steps, extra, self._savers)

    def load_checkpoint(self, folder: str | PathLike[str]) -> Any:
        """Restores the weights, buffers, optimizer and `steps`, and drops any gradients. Returns `extra`."""
        self.steps, extra = load_wrapped(Path(folder), self._wrapped, self._world.control)
        self._gradient_tracker.discard()
        return extra

    def full_parameters(self) -> dict[str, Tensor]:
        """Whole copies of the parameters by name, on the CPU of every rank."""
        layout = self._wrapped.layout
        self._wrapped.settle()
        return {
            name: layout.whole(key, layout.local[key]).detach().to("cpu", copy=True)
            for name, key in self._wrapped.keys.items()
        }

    @property
    def _world(self) -> DistContext:
        if self._joined is None:
            raise UserError("call initialize_environment() first")
        return self._joined

    def _check_parameters(self) -> tuple[WrappedModule, GradientTracker]:
        if self._registered is None:
            raise UserError("call register_parameters() first")
        return self._registered

    @property
    def _wrapped(self) -> WrappedModule:
        return self._check_parameters()[0]

    @property
    def _gradient_tracker(self) -> GradientTracker:
        return self._check_parameters()[1]

    def _check_not_own_step(self, *_: object) -> None:
        if not self._is_applying:
            raise UserError(
                "optimizer.step() would use this rank's gradients alone; call the trainer's optimizer_step()"
            )

    def _note_memory(self) -> None:
        world, parameters = self._world, self._wrapped.parameters.values()
        state = (
            each for own in self.optimizer.state.values() for each in own.values() if isinstance(each, Tensor)
        )
        sizes = (
            bytes_of([*parameters, *self._wrapped.mirrors.values()]),
            bytes_of(each.grad for each in parameters),
            bytes_of(state),
            peak_bytes(self.device),
        )
        who = {"rank": world.rank, "node": world.nodes[world.rank], "host": world.hosts[world.rank]}
        self._memory = world.control.gather(who | dict(zip(_SIZES, sizes, strict=True)))


def _leave(watch: Heartbeat) -> None:
    """An uncaught exception ends the whole job. Otherwise the other ranks finish in their own time."""
    if error := getattr(sys, "last_value", None):
        watch.report(error)
    else:
        watch.dismiss_all()
        if distributed.is_initialized():
            distributed.destroy_process_group()
