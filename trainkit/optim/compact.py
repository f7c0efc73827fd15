"""bitsandbytes' AdamW, whose moments take 8 bits each, or leave a full GPU for host memory, or both."""

import logging
import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.optim.bnb import bitsandbytes
from trainkit.optim.rules import ADAM_MOMENTS, Groups, PlainCount, adam_options, meta_tensor

logger = logging.getLogger(__name__)

_BLOCK = 256
_LEAST_8_BIT_SIZE = 4096
_PAGING_DEVICES = ("cuda", "xpu")
# Moments in fp32 go by Adam's names, so that they outlive a change of optimizer.
_THEIR_KEYS = {
    "exp_avg": "state1",
    "exp_avg_sq": "state2",
    "exp_avg_codes": "state1",
    "exp_avg_sq_codes": "state2",
    "exp_avg_scales": "absmax1",
    "exp_avg_sq_scales": "absmax2",
}


class _CompactAdamW(PlainCount):
    moments = ADAM_MOMENTS
    bits: ClassVar[int]
    pages: ClassVar[bool]

    @classmethod
    def meta_tensors(cls, shape: Sequence[int]) -> dict[str, Tensor]:
        if cls.bits == 32 or (size := math.prod(shape)) < _LEAST_8_BIT_SIZE:
            return super().meta_tensors(shape)
        parts = {"codes": meta_tensor(shape, torch.uint8), "scales": meta_tensor([-(-size // _BLOCK)])}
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
            **adam_options(self._config),
            optim_bits=self.bits,
            min_8bit_size=_LEAST_8_BIT_SIZE,
            is_paged=is_paged,
        )

    def _check_kernel(self) -> None:
        """Which devices have one depends on the release and the build, so one update is tried."""
        trial = torch.zeros(_LEAST_8_BIT_SIZE, device=self._device)
        trial.grad = torch.ones_like(trial)
        try:
            self._adamw([{"params": [trial]}], is_paged=False).step()
        except RuntimeError as error:
            fault = f"bitsandbytes {bitsandbytes().__version__} cannot run it on {self._device.type}"
            hint = "try `pip install -U bitsandbytes`, or set training.optim: adamw"
            raise UserError(f"training.optim is {self._config.optim}, but {fault}; {hint}") from error

    def _start_moments(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        # bitsandbytes allocates, as only it can page. A 16-bit weight's stand-in is empty between updates.
        like, optimizer = torch.empty(tuple(shape), device=self._device), self.optimizer
        optimizer.init_state(optimizer.param_groups[0], like, 0, 0)  # type: ignore[attr-defined]
        theirs = optimizer.state[parameter] = optimizer.state.pop(like)
        return {key: theirs[_THEIR_KEYS[key]] for key in self.meta_tensors(shape)}


class AdamW8bit(_CompactAdamW):
    bits, pages = 8, False


class PagedAdamW8bit(_CompactAdamW):
    bits, pages = 8, True


class PagedAdamW32bit(_CompactAdamW):
    bits, pages = 32, True
