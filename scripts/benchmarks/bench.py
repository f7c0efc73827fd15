"""The conditions that every measured command runs under."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks import process

REPOSITORY = Path(__file__).resolve().parents[2]
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Bench:
    scratch: Path
    trainkit: Path
    peers: Path
    threads: int

    def measure(self, *command: str | Path, expected_status: int = 0) -> process.Measurement:
        """Run a command in the scratch folder."""
        return process.measure(command, cwd=self.scratch, env=self._env(), expected_status=expected_status)

    def write_recipe(self, name: str, recipe: dict[str, Any]) -> Path:
        path = self.scratch / name
        path.write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
        return path

    def _env(self) -> dict[str, str]:
        threads = dict.fromkeys(THREAD_VARIABLES, str(self.threads))
        # trainkit takes a GPU when it sees one, and the peers' workloads do not.
        return {**os.environ, **threads, "CUDA_VISIBLE_DEVICES": ""}
