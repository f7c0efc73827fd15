"""Factories for torch's and bitsandbytes' optimizers, each of which declares its per-parameter state."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.errors import UserError
from trainkit.kernels.quantized import bitsandbytes

logger = logging.getLogger(__name__)

Groups = list[dict[str, Any]]

STEP = "step"
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")

# The most elements that are updated together. On the CPU they should stay in cache.
CPU_ROUND = 2**18
ACCELERATOR_ROUND = 2**25

# bitsandbytes' quantization block, and the smallest tensor whose moments it quantizes.
_BLOCK = 256
_MIN_8BIT_SIZE = 4096
_PAGING_DEVICES = ("cuda", "xpu")
# fp32 moments are stored under Adam's names, so that they survive a change of optimizer.
_BNB_KEYS = {
    "exp_avg": "state1",
    "exp_avg_sq": "state2",
    "exp_avg_codes": "state1",
    "exp_avg_sq_codes": "state2",
    "exp_avg_scales": "absmax1",
    "exp_avg_sq_scales": "absmax2",
}


def _meta_tensor(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _adam_options(config: OptimizerConfig) -> dict[str, Any]:
    return {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_eps}


class OptimizerFactory:
    """Builds an optimizer and allocates its state, so that a checkpoint can fill it before any update."""

    moments: ClassVar[tuple[str, ...]] = ()

    def __init__(self, groups: Groups, config: OptimizerConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self.optimizer = self._make(groups)

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        raise NotImplementedError

    @classmethod
    def meta_tensors(cls, shape: Sequence[int]) -> dict[str, Tensor]:
        """The state of a parameter of that shape, on the meta device, without its step count."""
        return {key: _meta_tensor(shape) for key in cls.moments}

    def start(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        """Allocate the parameter's state, and return the live tensors. `shape` is its shape when updated."""
        state = {
            key: torch.zeros_like(each, device=self._device) for key, each in self.meta_tensors(shape).items()
        }
        if state:
            # A fused kernel counts steps on the device. The others read the count, which would sync.
            is_fused = self.optimizer.defaults.get("fused")
            state[STEP] = torch.zeros((), device=self._device if is_fused else "cpu")
        self.optimizer.state[parameter] = dict(state)
        return state

    def rounds(self, sizes: Mapping[str, int]) -> list[list[str]]:
        """Group parameters to update together, where not all can be at once. A large one goes alone."""
        rounds: list[list[str]] = []
        limit, room = CPU_ROUND if self._device.type == "cpu" else ACCELERATOR_ROUND, -1
        for name, size in sizes.items():
            if size > room:
                rounds.append([])
                room = limit
            rounds[-1].append(name)
            room -= size
        return rounds

    def step(self) -> None:
        self.optimizer.step()


class _IntStepFactory(OptimizerFactory):
    """For an optimizer that counts steps in a Python int, where a checkpoint needs a tensor."""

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
        return torch.optim.Adam(groups, **_adam_options(self._config), fused=True)


class AdamW(OptimizerFactory):
    moments = ADAM_MOMENTS

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, **_adam_options(self._config), fused=True)


class Adagrad(OptimizerFactory):
    moments = ("sum",)

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        optimizer = torch.optim.Adagrad(groups, fused=self._device.type == "cpu" or None)
        optimizer.state.clear()  # It allocates its sums at once, and `start` would hold a second set.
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
            return {"variance": _meta_tensor(shape)}
        rows, columns = shape
        return {"row_var": _meta_tensor([rows, 1]), "col_var": _meta_tensor([1, columns])}


class SparseAdam(_IntStepFactory):
    """Updates the rows of an embedding whose gradient is not all zero.

    Unlike the list of tokens that a rank has read, that is the same on any layout, and on any shard of rows.
    """

    moments = ADAM_MOMENTS

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.SparseAdam(groups, **_adam_options(self._config))

    def step(self) -> None:
        dense = {weight: weight.grad for weight in self._counts if weight.grad is not None}
        for weight, gradient in dense.items():
            weight.grad = _nonzero_rows(gradient)
        super().step()
        for weight, gradient in dense.items():
            weight.grad = gradient  # It may live in one of DDP's buckets.


def _nonzero_rows(matrix: Tensor) -> Tensor:
    """As `to_sparse(1)`, which lists every element's index first and so is many times slower."""
    rows = matrix.any(dim=1).nonzero().T
    return torch.sparse_coo_tensor(
        rows, matrix[rows[0]], matrix.shape, is_coalesced=True, check_invariants=False
    )


class _BnbAdamW(_IntStepFactory):
    """bitsandbytes' AdamW, whose moments take 8 bits each, or are paged to host memory, or both."""

    moments = ADAM_MOMENTS
    bits: ClassVar[int]
    pages: ClassVar[bool]

    @classmethod
    def meta_tensors(cls, shape: Sequence[int]) -> dict[str, Tensor]:
        if cls.bits == 32 or (size := math.prod(shape)) < _MIN_8BIT_SIZE:
            return super().meta_tensors(shape)
        parts = {"codes": _meta_tensor(shape, torch.uint8), "scales": _meta_tensor([-(-size // _BLOCK)])}
        return {f"{moment}_{kind}": each for moment in cls.moments for kind, each in parts.items()}

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        self._check_kernel()
        can_page = self._device.type in _PAGING_DEVICES
        if self.pages and not can_page:
            logger.warning(
                "Only a GPU's memory can be paged, so on %s, %s makes the same updates without paging",
                self._device.type,
                self._config.optim,
            )
        return self._adamw(groups, is_paged=self.pages and can_page)

    def _adamw(self, groups: Groups, *, is_paged: bool) -> torch.optim.Optimizer:
        return bitsandbytes().optim.AdamW(
            groups,
            **_adam_options(self._config),
            optim_bits=self.bits,
            min_8bit_size=_MIN_8BIT_SIZE,
            is_paged=is_paged,
        )

    def _check_kernel(self) -> None:
        """Try one update, since which devices have a kernel depends on the release and the build."""
        trial = torch.zeros(_MIN_8BIT_SIZE, device=self._device)
        trial.grad = torch.ones_like(trial)
        try:
            self._adamw([{"params": [trial]}], is_paged=False).step()
        except RuntimeError as error:
            problem = f"bitsandbytes {bitsandbytes().__version__} cannot run it on {self._device.type}"
            hint = "try `pip install -U bitsandbytes`, or set training.optim: adamw"
            raise UserError(f"training.optim is {self._config.optim}, but {problem}; {hint}") from error

    def _start_moments(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        # bitsandbytes allocates, as only it can page. A 16-bit weight's fp32 copy is empty between updates.
        like, optimizer = torch.empty(tuple(shape), device=self._device), self.optimizer
        optimizer.init_state(optimizer.param_groups[0], like, 0, 0)  # type: ignore[attr-defined]
        state = optimizer.state[parameter] = optimizer.state.pop(like)
        return {key: state[_BNB_KEYS[key]] for key in self.meta_tensors(shape)}


class AdamW8bit(_BnbAdamW):
    bits, pages = 8, False


class PagedAdamW8bit(_BnbAdamW):
    bits, pages = 8, True


class PagedAdamW32bit(_BnbAdamW):
    bits, pages = 32, True
