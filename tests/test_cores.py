"""Threads and memory follow a container's limits."""

import math
import os
import subprocess
import sys

import pytest
import torch

from trainkit import container, cores

V2, V1 = "0::/job/step\n", "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:pids:/\n"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(container, "_MOUNT", tmp_path)

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def v1_quota(folder, quota):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_{key}_us": text
        for key, text in (("quota", quota), ("period", "100\n"))
    }


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        (V2, {"job/step/cpu.max": "max 100000\n"}, math.inf),
        (V2, {"job/step/cpu.max": "400000 100000\n", "job/cpu.max": "150000 100000\n"}, 1.5),
        (V2, {"cpu.max": "200000 100000\n"}, 2),
        (V1, v1_quota("job/step", "-1\n"), math.inf),
        (V1, v1_quota("job/step", "-1\n") | v1_quota(".", "50\n"), 0.5),
    ],
)
def test_the_quota_is_the_least_of_the_groups_above(groups, membership, files, quota):
    groups(membership, files)
    assert container.cpu_quota() == quota


def test_without_control_groups_nothing_is_limited(groups):
    assert (container.cpu_quota(), *container.memory_bytes()) == (math.inf,) * 3


def test_cached_files_count_as_free_memory(groups):
    statistics = "anon 300\nactive_file 100\ninactive_file 200\n"
    own = {"job/step/memory.max": "max\n", "job/step/memory.current": "5\n", "job/step/memory.stat": ""}
    groups(
        V2, own | {"job/memory.max": "1000\n", "job/memory.current": "600\n", "job/memory.stat": statistics}
    )
    assert container.memory_bytes() == (1000, 700)
    statistics = "inactive_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n"
    files = {"limit_in_bytes": "500\n", "usage_in_bytes": "400\n", "stat": statistics}
    groups(V1, {f"memory/job/step/memory.{name}": text for name, text in files.items()})
    assert container.memory_bytes() == (500, 130)


def test_threads_follow_the_quota_unless_the_user_has_set_them(groups, monkeypatch):
    groups(V2, {"cpu.max": "250000 100000\n"})
    counts = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    cores.limit_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    cores.limit_threads()
    assert counts == [3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
@pytest.mark.parametrize(
    ("variables", "spins"),
    [({}, cores._SPINS), pytest.param({"OMP_WAIT_POLICY": "PASSIVE"}, 0, marks=pytest.mark.slow)],
)
def test_openmp_takes_the_short_spin_unless_the_user_has_chosen(variables, spins):
    inherited = {name: text for name, text in os.environ.items() if "OMP_" not in name}
    done = subprocess.run(
        [sys.executable, "-c", "import trainkit, torch"],
        env=inherited | variables | {"OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
