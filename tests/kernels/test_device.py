"""Choosing a device and its settings, on machines that are mocked."""

import ctypes
import os
from types import SimpleNamespace

import pytest
import torch

from trainkit import UserError, resources
from trainkit.kernels import device as device_module
from trainkit.kernels.device import deterministic_kernels, pick_device

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "CUBLAS_"))}
    monkeypatch.setattr(os, "environ", kept)


def show_gpus(monkeypatch, count):
    accelerator = torch.device("cuda") if count else None
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: accelerator)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)


def settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
    )


@pytest.mark.parametrize("before", [(False, False, True), (True, True, True), (True, False, False)])
def test_a_repeatable_block_is_strict_fills_nothing_and_restores_the_settings(monkeypatch, before):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", before[2])
    torch.use_deterministic_algorithms(before[0], warn_only=before[1])
    try:
        with pytest.raises(KeyError), deterministic_kernels(CUDA):
            assert settings() == (True, False, False)
            raise KeyError
        assert settings() == before
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("device", "deterministic"), [(CUDA, False), (torch.device("cpu"), True)])
def test_otherwise_it_changes_nothing(device, deterministic):
    with deterministic_kernels(device, deterministic):
        assert settings() == (False, False, True)


def test_the_cublas_workspace_is_set_before_any_product_unless_the_user_set_it(monkeypatch):
    show_gpus(monkeypatch, 1)
    pick_device("cpu")
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ
    assert pick_device("auto") == CUDA
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
    pick_device("cuda")
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":16:8"


@pytest.mark.parametrize(("shown", "indices"), [(1, [0, 0, 0, 0]), (2, [0, 1, 0, 1]), (4, [0, 1, 2, 3])])
def test_a_rank_takes_one_of_the_devices_that_it_is_shown(monkeypatch, shown, indices):
    show_gpus(monkeypatch, shown)
    assert [pick_device("cuda", index=rank).index for rank in range(4)] == indices


def test_picking_a_device_keeps_the_threads_within_the_quota(monkeypatch):
    counts = [64]
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(resources, "cpu_quota", lambda: 1.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    pick_device("cpu")
    assert counts == [64, 1]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets one up on which torch finds no GPU. `status` is what the driver starts with, if there is one."""

    def forget():
        device_module.why_gpu_is_unusable.cache_clear()
        device_module._warn_once.cache_clear()

    def set_up(build, status=0, cuda=12040, gpus=1):
        def answering(number):
            return lambda pointer: pointer.__setitem__(0, number) or 0

        def load(_name):
            if status is None:
                raise OSError("no such library")
            return SimpleNamespace(
                cuInit=lambda _: status, cuDeviceGetCount=answering(gpus), cuDriverGetVersion=answering(cuda)
            )

        show_gpus(monkeypatch, 0)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(ctypes, "CDLL", load)

    module = tmp_path / "version"
    module.write_text(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024\nGCC 12.3.0\n"
    )
    monkeypatch.setattr(device_module, "_KERNEL_MODULE", module)
    forget()
    yield set_up
    forget()


@pytest.mark.parametrize(
    ("build", "status", "words"),
    [
        ("13.0", 0, ["too old", "built for CUDA 13.0", "driver to 580 or newer", "a build for CUDA 12"]),
        (None, 0, ["built without CUDA", "install a build for CUDA 12"]),
        ("12.8", 803, ["CUDA error 803", "reboot"]),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_with_its_driver(machine, caplog, build, status, words):
    machine(build, status)
    assert pick_device("cpu").type == "cpu" and not caplog.records
    assert pick_device("auto").type == pick_device("auto").type == "cpu"
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and "on the CPU" in warning.message
    for asked in (("cuda",), ("auto", [0])):
        with pytest.raises(UserError) as error:
            pick_device(*asked)
        for each in ["NVIDIA driver 550.54.15 (CUDA 12.4)", *words]:
            assert each in warning.message and each in str(error.value)


@pytest.mark.parametrize("build", ["13.0", None])
@pytest.mark.parametrize(
    "state",
    [{"status": None}, {"status": 100}, {"status": 34}, {"gpus": 0}],
    ids=["no driver", "hidden", "stub library", "no device"],
)
def test_without_a_visible_gpu_nothing_is_said(machine, caplog, build, state):
    machine(build, **state)
    assert pick_device("auto").type == "cpu" and not caplog.records
    with pytest.raises(UserError, match="this machine has none"):
        pick_device("cuda")
