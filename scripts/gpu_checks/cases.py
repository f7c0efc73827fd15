"""What a case is, and what it is given to work with."""

import gc
import pickle
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from gpu_checks.rows import Row, Verdict
from trainkit.kernels.webgpu.adapter import has_gpu

Value = TypeVar("Value")

# An H200 has an H100's arithmetic. The PCIe and NVL cards have less.
_TARGET_GPUS, _SLOWER_CARDS = ("H100", "H200"), ("PCIe", "NVL")


class Skipped(Exception):
    """The case cannot run here. The message says what it needs."""


@dataclass(frozen=True)
class Case:
    """`run` reports one row or more. It is stopped after `seconds`, and `alone` has a process to itself."""

    name: str
    run: Callable[["Bench"], None]
    needs: tuple[str, ...] = ()
    seconds: int = 120
    alone: bool = False


@dataclass(frozen=True)
class Bench:
    """`shared` outlasts the case, and its own `folder` does not."""

    device: str
    shared: Path
    case: str
    report: Callable[[Row], None]

    @property
    def on_cuda(self) -> bool:
        return self.device == "cuda"

    @property
    def on_gpu(self) -> bool:
        """A software adapter is none."""
        return self.on_cuda or (self.device == "webgpu" and has_gpu())

    @property
    def folder(self) -> Path:
        return self.shared / "case"

    @property
    def auto_dtype(self) -> str:
        """What `compute_dtype: auto` should be here."""
        return "bf16" if self.on_cuda and torch.cuda.get_device_capability() >= (8, 0) else "fp32"

    @property
    def has_targets(self) -> bool:
        if self.device == "webgpu":  # Its one target is a ratio, for any GPU.
            return self.on_gpu
        name = torch.cuda.get_device_name() if self.on_cuda else ""
        return any(each in name for each in _TARGET_GPUS) and not any(each in name for each in _SLOWER_CARDS)

    def sized(self, *, gpu: Value, cpu: Value) -> Value:
        return gpu if self.on_gpu else cpu

    def clear_device(self) -> None:
        """Frees what a GPU holds for nothing, and starts its peak of memory anew."""
        if self.on_cuda:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def once(self, name: str, write: Callable[[Path], object]) -> Path:
        """A shared folder, which `write` fills if no earlier case has."""
        folder, mark = self.shared / name, self.shared / f"{name}.written"
        if not mark.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            write(folder)
            mark.touch()
        return folder

    def keep(self, name: str, value: object) -> None:
        """For a later case, which may be in another process."""
        (self.shared / f"{name}.pickle").write_bytes(pickle.dumps(value))

    def kept(self, name: str) -> Any:
        """None if the case that keeps it has not got so far."""
        path = self.shared / f"{name}.pickle"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def check(self, holds: bool, measured: str, target: str, *, of: str = "", **figures: Any) -> None:
        self._row(of, measured, target, "passed" if holds else "FAILED", figures)

    def check_errors(
        self, errors: Mapping[str, tuple[float, float]], *, of: str = "", **figures: Any
    ) -> None:
        """`errors` has each one's value and its limit. A NaN fails."""
        measured = ", ".join(f"{name} {value:.1e}" for name, (value, _) in errors.items())
        target = "<= " + ", ".join(f"{limit:g}" for _, limit in errors.values())
        holds = all(value <= limit for value, limit in errors.values())
        values = {name: value for name, (value, _) in errors.items()}
        self.check(holds, measured, target, of=of, errors=values, **figures)

    def target(self, is_met: bool, measured: str, target: str, *, of: str, **figures: Any) -> None:
        """Judged only on the hardware that the targets are set for."""
        verdict: Verdict = "n/a" if not self.has_targets else "met" if is_met else "MISSED"
        self._row(of, measured, target, verdict, figures)

    def measure(self, measured: str, *, of: str = "", notes: Sequence[str] = (), **figures: Any) -> None:
        self._row(of, measured, "", "measured", figures, notes)

    def _row(
        self,
        of: str,
        measured: str,
        target: str,
        verdict: Verdict,
        figures: dict[str, Any],
        notes: Sequence[str] = (),
    ) -> None:
        name = f"{self.case}: {of}" if of else self.case
        self.report(Row(name, measured, target, verdict, figures, list(notes)))
