"""The process that lists and runs cases, as its supervisor asks: worker.py DESCRIPTOR DEVICE SCRATCH."""

import faulthandler
import logging
import os
import platform
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module, metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from gpu_checks.cases import Bench, Case, Skipped
from gpu_checks.rows import Row
from trainkit.errors import UserError
from trainkit.kernels.webgpu.adapter import chosen_adapter

_PACKAGES = ("torch", "triton", "transformers", "peft", "bitsandbytes", "pydantic", "wgpu")
# cuBLAS keeps workspaces. More than this would count in the next case's peak.
_MOST_LEFT_BYTES = 200 * 2**20


def main(descriptor: str, device: str, scratch: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    logging.getLogger("trainkit").addHandler(logging.StreamHandler())
    logging.getLogger("trainkit").setLevel(logging.INFO)
    os.set_inheritable(int(descriptor), False)
    supervisor = Connection(int(descriptor))
    bench = Bench(device, Path(scratch), "", supervisor.send)
    while True:
        request, *arguments = supervisor.recv()
        supervisor.send({"describe": describe, "list": list_cases, "run": run}[request](bench, *arguments))


def describe(bench: Bench) -> dict[str, Any]:
    gpus = [
        torch.cuda.get_device_properties(each) for each in range(bench.on_cuda * torch.cuda.device_count())
    ]
    described = {
        "python": platform.python_version(),
        "packages": {
            name: next((each.version for each in metadata.distributions(name=name)), None)
            for name in _PACKAGES
        },
        "cuda": torch.version.cuda,
        "gpus": [f"{each.name}, {each.total_memory / 2**30:.0f} GiB" for each in gpus],
        "threads": torch.get_num_threads(),
        "free_disk_bytes": shutil.disk_usage(bench.shared).free,
    }
    try:
        return described | ({"gpus": [str(chosen_adapter())]} if bench.device == "webgpu" else {})
    except UserError as error:
        return described | {"webgpu_fault": str(error)}


def list_cases(bench: Bench, sources: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {key: each for key, each in vars(case).items() if key != "run"} for case in _cases(bench, sources)
    ]


def run(bench: Bench, sources: Sequence[str], name: str) -> bool:
    """Returns whether this process can take another case. After a CUDA error, none would work in it."""
    [case] = (each for each in _cases(bench, sources) if each.name == name)
    try:
        with _own_folder_and_environment(bench):
            case.run(replace(bench, case=name))
    except Skipped as reason:
        bench.report(Row(name, str(reason), "", "skipped"))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        notes = traceback.format_exc().splitlines()
        bench.report(Row(name, f"{type(error).__name__}: {first_line}", "no error", "FAILED", notes=notes))
        return False
    bench.clear_device()
    return not bench.on_cuda or torch.cuda.memory_allocated() <= _MOST_LEFT_BYTES


def _cases(bench: Bench, sources: Sequence[str]) -> Iterator[Case]:
    for source in sources:
        module, function = source.split(":")
        yield from getattr(import_module(module, "gpu_checks"), function)(bench)


@contextmanager
def _own_folder_and_environment(bench: Bench) -> Iterator[None]:
    environment = dict(os.environ)
    shutil.rmtree(bench.folder, ignore_errors=True)
    bench.folder.mkdir()
    yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]


def _end_with(supervisor: int) -> None:
    """A supervisor that is killed must not leave the GPU in use."""
    while os.getppid() == supervisor:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
