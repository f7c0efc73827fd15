"""Pipeline parallelism: a step's passes through the stages, on `torch.distributed.pipelining`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import pipelining
from torch.nn import functional

from trainkit.kernels.dropout import Dropout
from trainkit.models.base import ModelInputs
from trainkit.models.transformer import NativeModel
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.stages import Stage
from trainkit.parallel.step_runner import StepRunner, WeightedLoss
from trainkit.parallel.timing import COMMUNICATION
from trainkit.records import Batch

_SCHEDULES: dict[str, Any] = {
    "1f1b": pipelining.Schedule1F1B,
    "gpipe": pipelining.ScheduleGPipe,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


@dataclass(frozen=True)
class _Step:
    """`rows` is the most tokens that a stack has in any of the micro-batches."""

    inputs: Sequence[ModelInputs]
    dropouts: Sequence[Dropout]
    loss: WeightedLoss
    rows: dict[str, int]


@dataclass(kw_only=True)
class PipelineRunner(StepRunner):
    """Stage s runs on rank s modulo the ranks of `comm`.

    A schedule keeps the shapes that it first saw, so each step gets a new one. Within a step, states are
    padded to one shape only while they are sent, and no layer computes on the padding.
    """

    model: NativeModel = field(kw_only=False)
    comm: ActivationComm
    stages: Sequence[Stage]

    def _run(self, batches: Sequence[Batch], dropouts: Sequence[Dropout], loss: WeightedLoss) -> None:
        count, filler = self.config.scheduled(len(batches)), Batch.filler(has_source=bool(self.model.encoder))
        inputs = [self._inputs(batch) for batch in [*batches, *[filler] * (count - len(batches))]]
        stacks = self.model.architecture.stacks
        rows = {name: max(1, *(_tokens(each, name) for each in inputs)) for name in stacks}
        of_filler = replace(
            dropouts[0], part=None, is_filler=True
        )  # Its experts may run the rows of other ranks.
        step = _Step(inputs, [*dropouts, *[of_filler] * (count - len(batches))], loss, rows)
        local = [self._stage(each, step) for each in range(self.comm.rank, len(self.stages), self.comm.size)]
        # The loss is already divided. The schedule's scaling would also hit tied weights twice.
        schedule = _SCHEDULES[self.config.pipeline_schedule](
            local if len(local) > 1 else local[0], count, lambda summed, _: summed, scale_grads=False
        )
        numbers, started = torch.arange(count), time.perf_counter()
        with _plain_errors(), self.clock.phase(COMMUNICATION):
            schedule.step(
                *[numbers] * (self.comm.rank == 0), target=numbers, number=numbers, return_outputs=False
            )
            in_passes = sum(each.seconds for each in local)
            self.comm.meter.seconds_waiting += time.perf_counter() - started - in_passes
        self.layout.combine(list(self.layout.parameters))

    def _stage(self, number: int, step: _Step) -> "_MeteredStage":
        stage, stacks = self.stages[number], self.model.architecture.stacks

        def meta_tensors(names: Sequence[str]) -> tuple[Tensor, ...]:
            shapes = [[step.rows[name], stacks[name].hidden_size] for name in names] or [[]]
            dtype = self.config.storage_dtype
            return tuple(torch.empty(each, dtype=dtype, device="meta", requires_grad=True) for each in shapes)

        @contextmanager
        def backward_pass(micro_batch: int) -> Iterator[None]:
            self._set_adapter_dropout(step.dropouts[micro_batch])
            yield
            if number == self.comm.rank and micro_batch + 1 < len(step.inputs):
                self.layout.end_pass()

        def forward(*states: Tensor, number: Tensor) -> Any:
            return self.layout.forward(partial(self._through, stage, step, int(number), states))

        # This hides FSDP from the schedule, which would unshard weights and gradients at every ZeRO stage.
        module = nn.Module()
        module.forward = forward
        first_input = torch.zeros(1, dtype=torch.int64, device="meta")
        return _MeteredStage(
            self,
            backward_pass,
            module,
            number,
            len(self.stages),
            self.model.device,
            group=self.comm.group,
            input_args=meta_tensors(stage.takes) if number else first_input,
            output_args=meta_tensors(stage.gives),
        )

    def _through(self, stage: Stage, step: _Step, number: int, padded: Sequence[Tensor]) -> Any:
        inputs = step.inputs[number]
        received = zip(stage.takes, padded, strict=False)
        states = {name: each[: _tokens(inputs, name)] for name, each in received}
        self._set_adapter_dropout(step.dropouts[number])
        with self._forward_context():
            stage.run(self.model, inputs, states, step.dropouts[number])
            if not stage.gives:
                return step.loss(states["decoder"], inputs)
        sent = {name: states[name].to(self.config.storage_dtype) for name in stage.gives}
        outputs = (functional.pad(x, (0, 0, 0, step.rows[name] - len(x))) for name, x in sent.items())
        # The schedule sends a gradient back for each, even to a stage that has nothing to train.
        return tuple(each.requires_grad_() for each in outputs)


def _tokens(inputs: ModelInputs, stack: str) -> int:
    return len(inputs.source.ids) if inputs.source and stack == "encoder" else len(inputs.target.ids)


class _MeteredStage(pipelining.PipelineStage):
    """`seconds` is its time in passes. The rest of a schedule's time is spent waiting."""

    def __init__(
        self,
        runner: PipelineRunner,
        backward_pass: Callable[[int], AbstractContextManager[None]],
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self._meter = runner.comm.meter
        self._clock = runner.clock
        self._backward_pass = backward_pass
        self.seconds = 0.0

    def forward_one_chunk(self, *arguments: Any, **options: Any) -> Any:
        with self._timed("forward"):
            return super().forward_one_chunk(*arguments, **options)

    def backward_one_chunk(self, bwd_chunk_id: int, *arguments: Any, **options: Any) -> None:
        with self._timed("backward"), self._backward_pass(bwd_chunk_id):
            super().backward_one_chunk(bwd_chunk_id, *arguments, **options)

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
    """A stage wraps each error in a list of its tensors' shapes, which would hide the real message."""
    try:
        yield
    except RuntimeError as wrapper:
        if wrapper.__cause__ and "failed to run" in str(wrapper).lower():
            raise wrapper.__cause__ from None
        raise
