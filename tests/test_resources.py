"""Threads and memory follow a container's limits, and waiting follows the machine's load."""

import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from trainkit import resources

V2, V1 = "0::/job/step\n", "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:pids:/\n"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_MOUNT", tmp_path)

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
    assert resources.cpu_quota() == quota


def test_without_control_groups_nothing_is_limited(groups):
    assert (resources.cpu_quota(), *resources.memory_bytes()) == (math.inf,) * 3


def test_cached_files_count_as_free_memory(groups):
    statistics = "anon 300\nactive_file 100\ninactive_file 200\n"
    own = {"job/step/memory.max": "max\n", "job/step/memory.current": "5\n", "job/step/memory.stat": ""}
    groups(
        V2, own | {"job/memory.max": "1000\n", "job/memory.current": "600\n", "job/memory.stat": statistics}
    )
    assert resources.memory_bytes() == (1000, 700)
    statistics = "inactive_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n"
    files = {"limit_in_bytes": "500\n", "usage_in_bytes": "400\n", "stat": statistics}
    groups(V1, {f"memory/job/step/memory.{name}": text for name, text in files.items()})
    assert resources.memory_bytes() == (500, 130)


def test_threads_follow_the_quota_unless_the_user_has_set_them(groups, monkeypatch):
    groups(V2, {"cpu.max": "250000 100000\n"})
    counts = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    resources.limit_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    resources.limit_threads()
    assert counts == [3]


def test_free_cores_are_those_idle_or_working_for_this_process(tmp_path, monkeypatch):
    def write(idle, waiting):
        rows = (f"cpu{each} {idle} 0 7 {idle} {waiting} 0 0 0" for each in ("", 0, 1, 2))
        (tmp_path / "stat").write_text("\n".join([*rows, "intr 5"]))

    clocks = SimpleNamespace(
        monotonic=iter([10, 12]).__next__, process_time=iter([3, 4]).__next__, sleep=lambda _: write(140, 60)
    )
    write(100, 50)
    monkeypatch.setattr(resources, "_STATISTICS", tmp_path / "stat")
    monkeypatch.setattr(resources, "time", clocks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2}, raising=False)
    monkeypatch.setattr(os, "sysconf", lambda _: 100)
    assert resources._free_cores() == (2 * 0.5 + 1) / 2


SWITCHING = """
import os, queue, time, torch
from trainkit import resources
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
torch.set_num_threads(2)
asked, answers = queue.Queue(), queue.Queue()
resources._free_cores = lambda: asked.put(None) or answers.get()
values = torch.randn(2**20)
before = values.sum()
resources.adapt_spinning()
asked.get()
usual = len(os.listdir("/proc/self/task"))
for free in (2, 1.9, 1.4, 1):
    answers.put(free)
    asked.get()
    assert torch.get_num_threads() == 2 and values.sum() == before
    print(len(os.listdir("/proc/self/task")) - usual, flush=True)
answers.put(2)
asked.get()
while len(os.listdir("/proc/self/task")) > usual:
    time.sleep(0.01)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or resources.usable_cores() < 2, reason="needs Linux and two cores"
)
def test_openmp_has_more_threads_than_cores_just_while_the_cores_are_crowded():
    inherited = {name: text for name, text in os.environ.items() if "OMP_" not in name}
    done = subprocess.run(
        [sys.executable, "-c", SWITCHING],
        env=inherited | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    assert list(map(int, done.stdout.split())) == [0, 0, 2, 2]  # The holder, and its sleeper.


def test_the_users_own_way_of_waiting_holds(monkeypatch):
    followed = []
    monkeypatch.setattr(resources._WATCHER, "follow", followed.append)
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    resources.adapt_spinning()
    monkeypatch.delenv("OMP_WAIT_POLICY")
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    resources.adapt_spinning()
    assert followed == [torch.get_num_threads()]
