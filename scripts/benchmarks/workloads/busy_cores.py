"""Training speed by how torch's threads wait, on an idle machine and beside one busy process."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.bench import THREAD_VARIABLES, Bench
from benchmarks.errors import BenchmarkError
from benchmarks.summary import Spread
from benchmarks.workloads import translation

WAITING = {
    "default": {},
    "torch's own": {"GOMP_SPINCOUNT": "300000"},
    "passive": {"OMP_WAIT_POLICY": "PASSIVE"},
    "one thread": {"OMP_NUM_THREADS": "1"},
}
SMALL = (
    "model={layers: 2, hidden_size: 64, transformer_ff: 256, embeddings: {word_vec_size: 64}}",
    "training.batch_size=512",
)
# Each model's keys, and the steps of one turn.
MODELS = {"small": (SMALL, 12), "Multi30k": ((), 1)}
# The runs stay alive and take turns on the same batches, since the machine's speed drifts by the minute.
STEPPING = """
import os, sys, time, trainkit
with trainkit.Trainer(sys.argv[1], sys.argv[2:]) as trainer:
    batches = trainer.batches()
    for count in map(int, sys.stdin):
        for _ in ("settling, since another run has just had the cores", "timed"):
            started = time.perf_counter()
            for _ in range(count):
                trainer.step(next(batches))
        print(time.perf_counter() - started, flush=True)
    os._exit(0)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    translation.add_arguments(parser)
    parser.set_defaults(rounds=15, steps=1000)


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    recipe, figures = translation.prepare(args, bench), {}
    for model, (keys, steps) in MODELS.items():
        with ExitStack() as stack:
            runs = {
                name: stack.enter_context(
                    _stepping(recipe, [*keys, f"training.model_path={model}{number}"], each)
                )
                for number, (name, each) in enumerate(WAITING.items())
            }
            for each in runs.values():
                _seconds(each, steps)
            figures[f"{model}, idle"] = _compare(f"{model}, idle", runs, "torch's own", steps, args.rounds)
            stack.enter_context(_running([sys.executable, "-c", "while True: pass"]))
            figures[f"{model}, busy"] = _compare(f"{model}, busy", runs, "one thread", steps, args.rounds)
    return figures


def _compare(
    title: str, runs: dict[str, subprocess.Popen[str]], base: str, steps: int, rounds: int
) -> dict[str, Any]:
    times = [{name: _seconds(each, steps) for name, each in runs.items()} for _ in range(rounds)]
    speeds = {name: Spread.of(each[base] / each[name] for each in times) for name in runs if name != base}
    print(
        f"{title}, speed over {base}: {'; '.join(f'{name} {each}' for name, each in speeds.items())}",
        flush=True,
    )
    return {name: asdict(each) for name, each in speeds.items()}


def _seconds(process: subprocess.Popen[str], steps: int) -> float:
    assert process.stdin and process.stdout
    print(steps, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise BenchmarkError(f"a run ended early, with status {process.wait()}")
    return float(line)


def _stepping(recipe: Path, keys: list[str], variables: dict[str, str]) -> Any:
    unset = {*THREAD_VARIABLES, *(name for each in WAITING.values() for name in each)}
    inherited = {name: text for name, text in os.environ.items() if name not in unset}
    command = [sys.executable, "-c", STEPPING, str(recipe), "data.valid=", "training.device=cpu", *keys]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return _running(command, cwd=recipe.parent, env=inherited | variables, **pipes)


@contextmanager
def _running(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()
