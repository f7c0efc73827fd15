"""`MultiNodeTrainer`: the data parallelism of `trainkit train`, for your own module, optimizer and loop."""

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
from trainkit.kernels.device import SEVERAL_RANKS, pick_device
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
    """Averages gradients across the ranks of a job, and shards state (ZeRO) as `config` says.

    All ranks must make the same calls in the same order. Any rank may call the two `get_` methods alone.
    """

    def __init__(self, config: MultiNodeConfig, optimizer: torch.optim.Optimizer) -> None:
        self.config = config
        self.optimizer = optimizer
        self.steps = 0
        self._context: DistContext | None = None
        self._registered: tuple[WrappedModule, GradientTracker] | None = None
        self._save_comm: Comm | None = None
        self._memory: list[dict[str, Any]] = []
        self._stopwatch = Stopwatch(Meter())
        self._is_applying = False

    def initialize_environment(self) -> None:
        """Join the job of torchrun, mpirun or srun, or the process group that is already initialized.

        With neither, this process is the only rank.
        """
        if self._context:
            return
        if distributed.is_initialized():
            self._context = from_default_group()
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device.index)
            time_on(self.device, self._context.meter)
        elif env := rank_env():
            self._context, heartbeat = init_distributed(env, self.config, JoinOptions(self.config.timeout))
            atexit.register(_at_exit, heartbeat)
        else:
            self._context = DistContext()

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def device(self) -> torch.device:
        return pick_device(
            self.config.device, index=self._world.local_rank, hint='device="cpu"', beyond_webgpu=SEVERAL_RANKS
        )

    def register_parameters(self, parameters: nn.Module | Mapping[str, Tensor]) -> None:
        """Register a module, which is changed in place and called as before, or tensors by name.

        Rank 0's values are broadcast. Bare tensors stay unsharded on each rank, so for them stage 3 is stage
        2.
        """
        if self._registered:
            raise UserError("parameters are already registered; register them all in one call")
        if not isinstance(parameters, nn.Module | Mapping):
            raise UserError("register_parameters takes a module, or a dict of tensors by name")
        world, shards = self._world, self.config.shards(self.world_size)
        dp_comm = DataParallelComm(self.config, world.meter, averages=True)
        wrapped = WrappedModule(parameters, self.optimizer, self.device, world, dp_comm)
        self._registered = wrapped, GradientTracker(wrapped, world.control)
        self.optimizer.register_step_pre_hook(self._check_no_direct_step)
        group = new_subgroup([range(shards)], "gloo") if shards > 1 else None
        if self.rank < shards:
            self._save_comm = GlooComm(group, world.meter) if group else SINGLE_PROCESS
        self._record_memory()
        self._stopwatch = Stopwatch(world.meter)

    def backward(self, loss: Callable[[], Tensor], *, last: bool = False) -> Tensor:
        """Call `loss`, and accumulate its gradient as `loss().backward()` would. Returns the loss.

        On a step's `last` micro-batch, gradients are reduced while the backward pass is still running.
        """
        if not callable(loss):
            raise UserError("backward takes a function that computes the loss, as in `lambda: model(batch)`")
        return self._gradient_tracker.accumulate(loss, last=last)

    def update_gradients(self, gradients: Mapping[str, Tensor | None]) -> None:
        """Add this rank's gradients to the step. Each replaces what backward passes left in `.grad`."""
        if not isinstance(gradients, Mapping):
            raise UserError(f"gradients must be a dict of tensors by name, not {type(gradients).__name__}")
        self._gradient_tracker.take(gradients)

    def synchronize_gradients(self) -> None:
        """Put the mean across ranks in each parameter's `.grad`, ready for clipping."""
        self._gradient_tracker.combine()
        self._wrapped.layout.release()
        self._gradient_tracker.expose_gradients()

    def apply_gradients(self, accumulation_steps: int = 1) -> None:
        """Divide the gradients by `accumulation_steps`, step the optimizer, and clear them."""
        if accumulation_steps < 1:
            raise UserError(f"accumulation_steps must be at least 1, not {accumulation_steps}")
        wrapped = self._wrapped
        # This sends nothing twice, and keeps any rank from stepping on its local gradient.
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
        self._record_memory()
        self._gradient_tracker.clear()
        self.steps += 1
        self._stopwatch.lap()

    def optimizer_step(
        self, gradients: Mapping[str, Tensor | None] | None = None, accumulation_steps: int = 1
    ) -> None:
        """A full step: `update_gradients`, `synchronize_gradients` and `apply_gradients`."""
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
        """Write a new folder that any layout can load, with any JSON `extra`. Other ranks may call it too."""
        wrapped = self._wrapped
        if self._save_comm:
            save_wrapped(Path(folder), wrapped, self.steps, extra, self._save_comm)

    def load_checkpoint(self, folder: str | PathLike[str]) -> Any:
        """Restore the weights, buffers, optimizer and `steps`, and drop any gradients. Returns `extra`."""
        self.steps, extra = load_wrapped(Path(folder), self._wrapped, self._world.control)
        self._gradient_tracker.discard()
        return extra

    def full_parameters(self) -> dict[str, Tensor]:
        """All-gather copies of the parameters, by name, to the CPU of every rank."""
        layout = self._wrapped.layout
        self._wrapped.settle()
        return {
            name: layout.full_tensor(key, layout.local[key]).detach().to("cpu", copy=True)
            for name, key in self._wrapped.keys.items()
        }

    @property
    def _world(self) -> DistContext:
        if self._context is None:
            raise UserError("call initialize_environment() first")
        return self._context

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

    def _check_no_direct_step(self, *_: object) -> None:
        if not self._is_applying:
            raise UserError(
                "optimizer.step() would use this rank's gradients alone; call the trainer's optimizer_step()"
            )

    def _record_memory(self) -> None:
        world, parameters = self._world, self._wrapped.parameters.values()
        state = (
            each
            for values in self.optimizer.state.values()
            for each in values.values()
            if isinstance(each, Tensor)
        )
        sizes = (
            bytes_of([*parameters, *self._wrapped.mirrors.values()]),
            bytes_of(each.grad for each in parameters),
            bytes_of(state),
            peak_bytes(self.device),
        )
        identity = {"rank": world.rank, "node": world.nodes[world.rank], "host": world.hosts[world.rank]}
        self._memory = world.control.gather(identity | dict(zip(_SIZES, sizes, strict=True)))


def _at_exit(heartbeat: Heartbeat) -> None:
    """End the job on an uncaught exception. Otherwise let the other ranks finish in their own time."""
    if error := getattr(sys, "last_value", None):
        heartbeat.report(error)
    else:
        heartbeat.dismiss_all()
        if distributed.is_initialized():
            distributed.destroy_process_group()
