"""Real launchers, real signals, and nodes that are separate agents."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil
import pytest

import trainkit
from tests.parallel.test_same_model import SGD, SHORT
from tests.ranks import free_port
from tests.support import SAMPLED_SUBWORDS, write_lines
from trainkit.errors import UserError

ROOT = Path(__file__).parents[2]
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2")
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")


class Job:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, folder, command):
        self._log = folder / f"job-{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern, times=1):
        while len(found := re.findall(pattern, self.log)) < times:
            assert self.process.poll() is None or len(re.findall(pattern, self.log)) >= times, self.log
            time.sleep(0.02)
        return found[-1]

    def family(self):
        with suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(self.process.pid)
            return [launcher, *launcher.children(recursive=True)]
        return []

    def ranks(self):
        return sorted(psutil.Process(self.process.pid).children(), key=lambda each: each.cmdline())

    def signal_all(self, number):
        for each in self.family():
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def ends_with(self, status):
        assert self.process.wait(240) == status, self.log
        return self.log


@pytest.fixture
def start(project):
    jobs = []

    def started(*overrides, before=(sys.executable, "-m"), command=None):
        training = [*before, "trainkit", "train", "-c", project.recipe_file, *overrides]
        jobs.append(Job(project.folder, command or training))
        return jobs[-1]

    yield started
    for job in jobs:
        job.signal_all(signal.SIGKILL)
        job.process.wait()


def assert_all_gone(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for _ in range(300):
        if not any(map(is_alive, processes)):
            return
        time.sleep(0.1)
    raise AssertionError(f"{list(filter(is_alive, processes))} stayed behind")


@pytest.mark.slow
def test_two_nodes_train_together_and_ctrl_c_on_either_saves(project, start):
    keys = (
        *SGD,
        "training={train_steps: 1000000, world_size: 2, zero_stage: 2}",
        f"training.master_port={free_port()}",
    )
    first, second = (start(*keys, f"training.gpu_ranks=[{rank}]") for rank in (0, 1))
    first.wait_for("Step 2/")
    family = first.family() + second.family()
    second.process.send_signal(signal.SIGINT)
    assert "Traceback" not in first.ends_with(143) + second.ends_with(130)
    assert_all_gone(family)
    (step,) = project.steps()
    project.train(*SGD, f"training.train_steps={step + 1}")
    project.train(*SGD, f"training.train_steps={step + 1}", run="alone")
    project.assert_same_curve("run", "alone")


def test_a_user_s_error_is_raised_once_and_not_retried(project, caplog):
    write_lines(project.folder / "train.tgt", ["one line"])
    with pytest.raises(UserError, match=r"train\.src has 300 lines, but .* has 1"):
        project.train("training={world_size: 2, elastic: {max_restarts: 3}}")
    assert "Restart" not in caplog.text
    assert not any("trainkit.launch.worker" in each.cmdline() for each in psutil.Process().children())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "fate"),
    [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "has been silent for 5 s")],
)
def test_a_dead_or_frozen_rank_ends_the_job_and_leaves_nothing_behind(start, number, fate):
    job = start("training={train_steps: 1000000, world_size: 2, num_workers: 1, timeout: 5}")
    job.wait_for("Step 2/")
    family = job.family()
    job.ranks()[1].send_signal(number)
    assert f"error: rank 1 on {os.uname().nodename} {fate}" in job.ends_with(1)
    assert_all_gone(family)


@pytest.mark.slow
def test_restarts_are_bounded(start):
    job = start("training={train_steps: 1000000, elastic: {max_restarts: 1}}")
    for attempt in (1, 2):
        job.wait_for("Training .* parameters", attempt)
        job.ranks()[0].kill()
    log = job.ends_with(1)
    assert log.count("Restart 1 of at most 1") == 1 and "Giving up after 1 restart" in log


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
def test_three_ranks_killed_at_random_moments_end_bit_for_bit_like_ones_left_alone(project, start, stage):
    keys = (
        *SAMPLED_SUBWORDS,
        f"training={{world_size: 3, zero_stage: {stage}, train_steps: 60, gradient_bucket_size_mb: 0.02}}",
        "training={num_workers: 1, average_decay: 0.05, bucket_size: 100, micro_batches_per_step: 4}",
        "training={valid_steps: 7, save_checkpoint_steps: 2, keep_checkpoint: 2}",
    )
    start(*keys, "training.model_path=alone").ends_with(0)
    random = Random(stage)
    for attempt in range(4):
        job = start(*keys)
        job.wait_for("Saved")
        time.sleep(random.uniform(0, 0.3))
        family = job.family()
        # The launcher alone, or one of its ranks.
        (random.choice(job.ranks()) if attempt % 2 else job.process).kill()
        assert_all_gone(family)
    assert "damaged" not in start(*keys).ends_with(0)
    project.assert_same_run("run", "alone")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_an_elastic_job_outlives_its_first_node_and_takes_in_a_new_one(project, start, number):
    server = start(command=[sys.executable, "-m", "trainkit", "rendezvous", "--port", "0"])
    endpoint = server.wait_for(r"endpoint=(\S+)\n")
    updates = (
        *SGD,
        "training={train_steps: 1000000, save_checkpoint_steps: 2, keep_checkpoint: 2}",
        "data.valid=",
        "valid_metrics=[]",
    )
    # So small a rate keeps rounding from growing, however many steps pass while nodes come and go.
    updates += ("training={learning_rate: 0.002, average_decay: 0}",)
    keys = (
        *updates,
        "training={world_size: 2, zero_stage: 3}",
        f"training.elastic={{max_nodes: 2, endpoint: '{endpoint}', heartbeat_timeout: 5}}",
    )
    nodes = [start(*keys)]
    nodes[0].wait_for("Saved")
    nodes.append(start(*keys))
    nodes.sort(key=lambda node: node.wait_for(r"Started rank\(s\) (\d) of 2"))
    first, survivor = nodes
    first.wait_for(r"on 2 cpu ranks(?s:.*)Saved")
    first.signal_all(number)
    survivor.wait_for(r"of 2(?s:.*)Started rank\(s\) 0 of 1(?s:.*)Resuming(?s:.*)Saved")
    survivor.process.terminate()
    survivor.ends_with(143)
    last = f"training.train_steps={project.steps()[-1] + 1}"
    project.train(*updates, last)
    project.train(*updates, last, run="alone")
    project.assert_same_curve("run", "alone")


@pytest.mark.slow
def test_a_spare_waits_in_peace_and_ranks_whose_launcher_is_lost_make_way(project, start):
    server = start(command=[sys.executable, "-m", "trainkit", "rendezvous", "--port", "0"])
    elastic = f"training.elastic={{endpoint: '{server.wait_for('endpoint=(.+)')}', heartbeat_timeout: 4}}"
    keys = (elastic, "training={train_steps: 1000000, save_checkpoint_steps: 50, keep_checkpoint: 2}")
    first = start(*keys)
    first.wait_for("Saved")
    spare = start(*keys)
    spare.wait_for("Waiting for the job's nodes")
    first.wait_for("Saved", first.log.count("Saved") + 3)
    assert "Started" not in spare.log and first.log.count("Started") == 1
    ranks = first.ranks()
    first.process.send_signal(signal.SIGSTOP)
    spare.wait_for(r"Resuming(?s:.*)Saved")
    assert_all_gone(ranks)
    spare.process.terminate()
    spare.ends_with(143)
    steps = [row["step"] for row in project.rows("train")]
    assert steps == list(range(2, steps[-1] + 1, 2))


@pytest.mark.slow
def test_a_spare_ends_well_with_the_job_and_the_endpoint_serves_the_next(project, start):
    server = start(command=[sys.executable, "-m", "trainkit", "rendezvous", "--port", "0"])
    elastic = f"training.elastic={{endpoint: '{server.wait_for('endpoint=(.+)')}', heartbeat_timeout: 60}}"
    first = start(elastic)
    first.wait_for("Started")
    (rank,) = first.ranks()
    rank.suspend()
    spare = start(elastic)
    spare.wait_for("this is a spare")
    rank.resume()
    first.ends_with(0)
    assert "Started" not in spare.ends_with(0)
    start(elastic, "training={model_path: next, train_steps: 2}").ends_with(0)
    assert (project.steps(), project.steps("next")) == ([6], [2])


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(
            (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
            marks=pytest.mark.slow,
        ),
        pytest.param((*MPIRUN, sys.executable), marks=[needs_mpi, pytest.mark.slow]),
    ],
    ids=["torchrun", "mpirun"],
)
def test_other_launchers_ranks_train_together(project, start, launcher):
    port = free_port()
    own_port = [f"--master-port={port}"] if "mpirun" not in launcher else []
    start(
        *SHORT, f"training={{zero_stage: 1, master_port: {port}}}", before=(*launcher, *own_port, "-m")
    ).ends_with(0)
    project.train(*SHORT, run="alone")
    project.assert_same_curve("run", "alone")
    assert len(project.rows("ranks")) == 2


@needs_mpi
@pytest.mark.slow
def test_the_example_runs_under_mpirun(project, start):
    command = [
        *MPIRUN,
        "-x",
        f"MASTER_PORT={free_port()}",
        sys.executable,
        ROOT / "examples" / "multi_node.py",
        "3",
        "saved",
    ]
    log = start(command=command).ends_with(0)
    assert float(re.search(r"loss (\S+)", log)[1]) < 1 and "'ranks': 2" in log
    assert (project.folder / "saved" / "manifest.json").exists()


STAND_IN_FOR_SRUN = """#!/usr/bin/env bash
export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST='127.0.0.[1-2]' SLURM_LOCALID=0
shift
for rank in 0 1; do SLURM_PROCID=$rank "$PYTHON" -m trainkit "$@" & last=$!; done
wait $last; status=$?; wait; exit $status
"""


@pytest.mark.slow
def test_the_slurm_template_saves_and_requeues(project, start, monkeypatch):
    for name, text in (("srun", STAND_IN_FOR_SRUN), ("scontrol", '#!/bin/sh\necho scontrol "$@"')):
        write_lines(project.folder / "bin" / name, [text]).chmod(0o755)
    variables = {
        "PATH": f"{project.folder}/bin:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "SLURM_JOB_ID": "77",
        "MASTER_PORT": str(free_port()),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job = start(command=["bash", trainkit.init("slurm"), project.recipe_file, "training.train_steps=1000000"])
    job.wait_for("Step 2/")
    for task in job.ranks()[0].children():
        task.terminate()
    assert "scontrol requeue 77" in job.ends_with(143)
    assert len(project.steps()) == 1 and len(project.rows("ranks")) == 2
