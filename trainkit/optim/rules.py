"""torch's optimizers, each with the state that it keeps for a parameter."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from trainkit.config.optimizer import OptimizerConfig

Groups = list[dict[str, Any]]

STEP = "step"
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")

# The most values in a round of several parameters. The CPU's should stay in cache.
CPU_ROUND = 2**18
ACCELERATOR_ROUND = 2**25


def meta_tensor(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def adam_options(config: OptimizerConfig) -> dict[str, Any]:
    return {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_eps}


class OptimizerFactory:
    """An optimizer whose state is made here, so that a checkpoint can fill it before the first update."""

    moments: ClassVar[tuple[str, ...]] = ()

    def __init__(self, groups: Groups, config: OptimizerConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self.optimizer = self._make(groups)

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        raise NotImplementedError

    @classmethod
    def meta_tensors(cls, shape: Sequence[int]) -> dict[str, Tensor]:
        """The state of a parameter of that shape, on the meta device, without its count of updates."""
        return {key: meta_tensor(shape) for key in cls.moments}

    def start(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        """Makes the parameter's state, and returns the live tensors. `shape` is its shape when updated."""
        state = {
            key: torch.zeros_like(each, device=self._device) for key, each in self.meta_tensors(shape).items()
        }
        if state:
            # A fused kernel counts on the device. The others read the count, which would wait for it there.
            is_fused = self.optimizer.defaults.get("fused")
            state[STEP] = torch.zeros((), device=self._device if is_fused else "cpu")
        self.optimizer.state[parameter] = dict(state)
        return state

    def rounds(self, sizes: Mapping[str, int]) -> list[list[str]]:
        """The parameters that are best updated together, where not all can be. A large one goes alone."""
        rounds: list[list[str]] = []
        most, room = CPU_ROUND if self._device.type == "cpu" else ACCELERATOR_ROUND, -1
        for name, size in sizes.items():
            if size > room:
                rounds.append([])
                room = most
            rounds[-1].append(name)
            room -= size
        return rounds

    def step(self) -> None:
        self.optimizer.step()


class PlainCount(OptimizerFactory):
    """For an optimizer that counts updates in a Python number, where a checkpoint needs a tensor."""

    def __init__(self, groups: Groups, config: OptimizerConfig, device: torch.device) -> None:
        super().__init__(groups, config, device)
        self._counts: dict[Tensor, Tensor] = {}

    def start(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        self._counts[parameter] = torch.zeros(())
        return self._start_moments(parameter, shape) | {STEP: self._counts[parameter]}

    def _start_moments(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        return super().start(parameter, shape)

    def step(self) -> None:
        for parameter, count in self._counts.items():
            if parameter.grad is not None:
                self.optimizer.state[parameter][STEP] = int(count)
                count += 1
        super().step()


class Sgd(OptimizerFactory):
    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups)


class Adam(OptimizerFactory):
    moments = ADAM_MOMENTS

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, **adam_options(self._config), fused=True)


class AdamW(OptimizerFactory):
    moments = ADAM_MOMENTS

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, **adam_options(self._config), fused=True)


class Adagrad(OptimizerFactory):
    moments = ("sum",)

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        optimizer = torch.optim.Adagrad(groups, fused=self._device.type == "cpu" or None)
        optimizer.state.clear()  # It makes its sums at once, and `start` would hold a second set.
        return optimizer

    def start(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        state = super().start(parameter, shape)
        state["sum"].fill_(self._config.adagrad_accumulator_init)
        return state


class Adadelta(OptimizerFactory):
    moments = ("square_avg", "acc_delta")

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.Adadelta(groups)


class Adafactor(OptimizerFactory):
    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.Adafactor(groups)

    @classmethod
    def meta_tensors(cls, shape: Sequence[int]) -> dict[str, Tensor]:
        if len(shape) < 2:
            return {"variance": meta_tensor(shape)}
        rows, columns = shape
        return {"row_var": meta_tensor([rows, 1]), "col_var": meta_tensor([1, columns])}


class SparseAdam(PlainCount):
    """Moves the rows of a table whose gradient is not all zero.

    Unlike a list of the tokens that a rank has read, that is the same on any layout, and on any run of rows.
    """

    moments = ADAM_MOMENTS

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.SparseAdam(groups, **adam_options(self._config))

    def step(self) -> None:
        dense = {table: table.grad for table in self._counts if table.grad is not None}
        for table, gradient in dense.items():
            table.grad = _rows_with_values(gradient)
        super().step()
        for table, gradient in dense.items():
            table.grad = gradient  # It may live in one of DDP's buckets.


def _rows_with_values(matrix: Tensor) -> Tensor:
    """As `to_sparse(1)`, which lists every value's place first and so takes many times as long."""
    rows = matrix.any(dim=1).nonzero().T
    return torch.sparse_coo_tensor(
        rows, matrix[rows[0]], matrix.shape, is_coalesced=True, check_invariants=False
    )
