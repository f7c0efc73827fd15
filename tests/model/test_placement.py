"""Choosing a device and its settings, on machines that are mocked."""

import os

import pytest
import torch

from trainkit.model.placement import pick_device, repeatable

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
        with pytest.raises(KeyError), repeatable(CUDA):
            assert settings() == (True, False, False)
            raise KeyError
        assert settings() == before
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("device", "deterministic"), [(CUDA, False), (torch.device("cpu"), True)])
def test_otherwise_it_changes_nothing(device, deterministic):
    with repeatable(device, deterministic):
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
