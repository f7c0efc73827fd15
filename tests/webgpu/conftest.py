"""Runs these tests in other processes: once torch has the device, it takes it for its only accelerator.

A test's arguments must pickle. With the mark `small_bindings`, one binding holds 4 KiB.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path

import pytest

from tests.webgpu.support import run_test, why_no_adapter

_processes = {}


def _in_process(limit, function, *arguments):
    if limit not in _processes:
        _processes[limit] = ProcessPoolExecutor(1, get_context("spawn"))
    try:
        return _processes[limit].submit(function, *arguments).result()
    except (BrokenProcessPool, pytest.fail.Exception):
        for process in _processes.pop(limit)._processes.values():
            process.kill()
        raise


@pytest.fixture(autouse=True, scope="session")
def _end_processes():
    yield
    while _processes:
        _processes.popitem()[1].shutdown()


def pytest_pyfunc_call(pyfuncitem):
    limit = "4KiB" if pyfuncitem.get_closest_marker("small_bindings") else ""
    variables = {**os.environ, "TRAINKIT_WEBGPU_BINDING_LIMIT": limit}
    if variables["TRAINKIT_WEBGPU_ADAPTER"] == "none":
        del variables["TRAINKIT_WEBGPU_ADAPTER"]
    if reason := _in_process(limit, why_no_adapter, variables):
        pytest.skip(f"needs a WebGPU adapter: {reason}")
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    test = pyfuncitem.module.__name__, pyfuncitem.originalname
    if failure := _in_process(limit, run_test, *test, arguments, Path.cwd()):
        raise AssertionError(failure)
    return True
