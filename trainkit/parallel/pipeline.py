"""Pipeline parallelism: a step's passes through the stages, on `torch.distributed.pipelining`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import pipelining
from torch.nn import functional

from trainkit.comm import Meter
from trainkit.kernels.dropout import Dropout
from trainkit.models.base import ModelInputs
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.stages import Stage
from trainkit.parallel.step_runner import StepRunner, WeightedLoss
from trainkit.parallel.timing import COMMUNICATION, PhaseTimer
from trainkit.records import Batch

_SCHEDULES: dict[str, Any] = {
    "1f1b": pipelining.Schedule1F1B,
    "gpipe": pipelining.ScheduleGPipe,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


@dataclass(frozen=True)
class _Step:
    """`rows` is the most tokens that a stack has in any of the micro-batches."""

    feeds: Sequence[ModelInputs]
    dropouts: Sequence[Dropout]
    loss: WeightedLoss
    rows: dict[str, int]


@dataclass(kw_only=True)
class PipelineRunner(StepRunner):
    """Stage s runs on rank s modulo the ranks of `line`.

    A schedule keeps the shapes that it first saw, so each step gets a new one. Within a step, states are
    padded to one shape for their journey alone, and no layer computes on the padding.
    """

    line: ActivationComm
    stages: Sequence[Stage]

    def _run(self, batches: Sequence[Batch], dropouts: Sequence[Dropout], loss: WeightedLoss) -> None:
        count, filler = self.config.scheduled(len(batches)), Batch.filler(has_source=bool(self.model.encoder))
        feeds = [self._inputs(batch) for batch in [*batches, *[filler] * (count - len(batches))]]
        rows = {
            name: max(1, *(_tokens(each, name) for each in feeds)) for name in self.model.architecture.stacks
        }
        step = _Step(feeds, [*dropouts, *[Dropout()] * (count - len(batches))], loss, rows)
        own = [
            self._stage(number, step) for number in range(self.line.rank, len(self.stages), self.line.size)
        ]
        # The loss is already divided. The schedule's own scaling would also hit tied weights twice.
        schedule = _SCHEDULES[self.config.pipeline_schedule](
            own if len(own) > 1 else own[0], count, lambda summed, _: summed, scale_grads=False
        )
        numbers, started = torch.arange(count), time.perf_counter()
        with _plain_errors(), self.clock.phase(COMMUNICATION):
            schedule.step(
                *[numbers] * (self.line.rank == 0), target=numbers, number=numbers, return_outputs=False
            )
            in_passes = sum(each.seconds for each in own)
            self.line.meter.seconds_waiting += time.perf_counter() - started - in_passes
        self.layout.combine(list(self.layout.parameters))

    def _stage(self, number: int, step: _Step) -> "_MeteredStage":
        stage, stacks = self.stages[number], self.model.architecture.stacks

        def meta_tensors(names: Sequence[str]) -> tuple[Tensor, ...]:
            shapes: list[tuple[int, ...]] = [
                (step.rows[name], stacks[name].hidden_size) for name in names
            ] or [()]
            dtype = self.config.storage_dtype
            return tuple(torch.empty(each, dtype=dtype, device="meta", requires_grad=True) for each in shapes)

        def end_pass(micro_batch: int) -> None:
            if number == self.line.rank and micro_batch + 1 < len(step.feeds):
                self.layout.end_pass()

        return _MeteredStage(
            self.line.meter,
            self.clock,
            end_pass,
            _Calling(lambda *states: self.layout.forward(partial(self._through, stage, step, *states))),
            number,
            len(self.stages),
            self.model.device,
            group=self.line.group,
            input_args=meta_tensors(stage.takes)
            if number
            else torch.zeros(1, dtype=torch.int64, device="meta"),
            output_args=meta_tensors(stage.gives),
        )

    def _through(self, stage: Stage, step: _Step, number: int, padded: Sequence[Tensor]) -> Any:
        feed = step.feeds[number]
        states = {name: each[: _tokens(feed, name)] for name, each in zip(stage.takes, padded, strict=False)}
        with self._forward_context():
            stage.run(self.model, feed, states, step.dropouts[number])
            if not stage.gives:
                return step.loss(states["decoder"], feed)
        return tuple(
            functional.pad(
                states[name].to(self.config.storage_dtype), (0, 0, 0, step.rows[name] - len(states[name]))
            )
            for name in stage.gives
        )


def _tokens(feed: ModelInputs, stack: str) -> int:
    return len(feed.source.ids) if feed.source and stack == "encoder" else len(feed.target.ids)


class _Calling(nn.Module):
    """Hides FSDP from the schedule, which would keep whole weights and gradients at every ZeRO stage."""

    def __init__(self, function: Callable[[int, Sequence[Tensor]], Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *states: Tensor, number: Tensor) -> Any:
        return self._function(int(number), states)


class _MeteredStage(pipelining.PipelineStage):
    """`seconds` is its time in passes. The rest of a schedule's time is spent waiting."""

    def __init__(
        self,
        meter: Meter,
        clock: PhaseTimer,
        end_pass: Callable[[int], None],
        *arguments: Any,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._meter = meter
        self._clock = clock
        self._end_pass = end_pass
        self.seconds = 0.0

    def forward_one_chunk(self, *arguments: Any, **options: Any) -> Any:
        with self._timed("forward"):
            return super().forward_one_chunk(*arguments, **options)

    def backward_one_chunk(self, bwd_chunk_id: int, *arguments: Any, **options: Any) -> None:
        with self._timed("backward"):
            super().backward_one_chunk(bwd_chunk_id, *arguments, **options)
            self._end_pass(bwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[distributed.P2POp]:
        return self._counted(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[distributed.P2POp]:
        return self._counted(super().get_bwd_send_ops(bwd_chunk_id))

    def _counted(self, operations: list[distributed.P2POp]) -> list[distributed.P2POp]:
        self._meter.bytes_sent += sum(each.tensor.nbytes for each in operations)
        return operations

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with self._clock.phase(phase):
            yield
        self.seconds += time.perf_counter() - started


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A stage wraps each error in a list of its tensors' shapes, which would become the job's headline."""
    try:
        yield
    except RuntimeError as wrapper:
        if wrapper.__cause__ and "failed to run" in str(wrapper).lower():
            raise wrapper.__cause__ from None
        raise
