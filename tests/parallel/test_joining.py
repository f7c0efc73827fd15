"""What ranks settle as they join: their GPUs, their network interface and their share of the cores."""

import math
import os
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from tests.marks import slow
from tests.ranks import answers_of, on_ranks, start_ranks
from trainkit import UserError, resources
from trainkit.config.launcher import rank_env
from trainkit.config.sections.distributed import RendezvousConfig
from trainkit.parallel.group import init as init_module
from trainkit.parallel.group import store as store_module


def member(host="a", address="127.0.0.1", own_cores=range(64)):
    return store_module.Member(host, address, 0, [], list(own_cores), "")


def join_with_gpus(shown, variable=None):
    """`shown` are the GPUs that each rank sees. They are mocked, and the ranks talk through gloo."""
    place, start = rank_env(), init_module._init_default_group
    own = shown[place.rank]
    if variable:
        os.environ["CUDA_VISIBLE_DEVICES"] = variable.format(place.rank)
    real = torch.accelerator.current_accelerator
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.device_count = lambda: len(own)
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=own[device.index])

    def start_on_cpu(store, place, config, device):
        torch.accelerator.current_accelerator = real
        start(store, place, config, torch.device("cpu"))

    init_module._init_default_group, init_module.time_on = start_on_cpu, lambda *_: None
    init_module.init_distributed(place, RendezvousConfig(), init_module.JoinOptions(60))
    distributed.barrier()
    return os.environ["NCCL_SOCKET_IFNAME"]


@pytest.mark.parametrize(
    ("shown", "variable"),
    [slow(["xy", "xy"], None), (["x", "y"], None), slow(["xy", "zw"], None), slow(["x", "x"], "MIG-{}")],
)
def test_ranks_with_a_gpu_each_join_and_keep_nccl_on_loopback(monkeypatch, shown, variable):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert set(on_ranks(2, join_with_gpus, shown, variable)) <= {"=lo", "=lo0"}


@pytest.mark.parametrize(("shown", "gpus"), [(["x", "x"], 1), slow(["xy"] * 3, 2)])
def test_more_ranks_than_gpus_end_every_rank(shown, gpus):
    answers = answers_of(start_ranks(len(shown), join_with_gpus, shown))
    assert all(isinstance(each, UserError | SystemExit) for each in answers)
    message = str(next(each for each in answers if isinstance(each, UserError)))
    assert (
        f"would share one GPU: torchrun started {len(shown)} ranks there, and they have {gpus} GPU" in message
    )


@pytest.mark.parametrize(
    ("members", "given", "expected"),
    [
        ([member(address="10.0.0.1")] * 2, {}, "=lo"),
        ([member()] * 2, {"NCCL_SOCKET_IFNAME": "ib0"}, "ib0"),
        ([member(), member("b", "10.0.0.2")], {}, None),
        ([member(address="10.0.0.1"), member(address="10.0.0.2")], {}, None),
    ],
)
def test_nccl_is_kept_on_loopback_only_on_one_node(monkeypatch, members, given, expected):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(store_module, "route_to", lambda _: "10.0.0.1")
    monkeypatch.setattr(store_module, "interface_with", {"127.0.0.1": "lo", "10.0.0.1": "eth0"}.get)
    init_module._choose_interfaces(0, members)
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected


@pytest.mark.parametrize("limited_first", [False, True])
@pytest.mark.parametrize(
    ("members", "quota", "threads"),
    [
        ([member()] * 4, math.inf, 8),
        ([member()] * 4, 8, 2),
        ([member()] * 4, 7.5, 1),
        ([member()] * 4, 0.5, 1),
        ([member(), member(), member("b")], 8, 4),
        ([member(), member(own_cores=range(64, 128))], math.inf, 32),
        ([member(), member(own_cores=range(64, 128))], 8, 4),
    ],
)
def test_a_node_s_ranks_divide_its_cores_and_its_quota(monkeypatch, limited_first, members, quota, threads):
    counts = [32]
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    for module in (resources, init_module):
        monkeypatch.setattr(module, "cpu_quota", lambda: quota)
    if limited_first:
        resources.limit_threads()
    init_module._share_cores(0, members)
    resources.limit_threads()
    assert counts[-1] == threads
