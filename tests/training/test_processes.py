"""Real processes, and real signals."""

import os
import signal
import time
from random import Random

import psutil
import pytest

from tests.support import SAMPLED_SUBWORDS

EVERYTHING_ON = (
    *SAMPLED_SUBWORDS,
    "training={num_workers: 2, average_decay: 0.05, bucket_size: 100, accum_count: 2, valid_steps: 7}",
    "training={save_checkpoint_steps: 2, keep_checkpoint: 2, attention_dropout: 0.1}",
    "report_every=3",
)


def wait_for(process, text):
    assert any(text in line for line in process.stderr), f"the run ended without saying {text!r}"


def wait_for_a_save_to_begin(process, run):
    while process.poll() is None and not any(run.glob(".step_*.tmp/state")):
        time.sleep(0.0005)


@pytest.mark.parametrize("kills", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_bit_for_bit_like_one_left_alone(project, kills):
    overrides, random = (*EVERYTHING_ON, f"training.train_steps={15 * kills}"), Random(kills)
    project.train(*overrides, run="alone")
    torn_saves = 0
    for attempt in range(kills):
        with project.start(*overrides) as process:
            if attempt % 5 == 4:
                time.sleep(random.uniform(0, 3))  # Somewhere in the start-up.
            else:
                wait_for(process, "Saved")
                time.sleep(random.uniform(0, 0.1))
            if attempt % 2:
                wait_for_a_save_to_begin(process, project.run)
            workers = psutil.Process(process.pid).children()
            process.kill()
            process.communicate()  # Returns once the workers too have let go of the pipe.
        torn_saves += any(project.run.glob(".step_*.tmp"))
        psutil.wait_procs(workers, timeout=0.5)
        assert [each for each in workers if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    with project.start(*overrides) as process:
        log = process.communicate()[1]
    assert process.returncode == 0, log
    assert torn_saves and "Resuming" in log and "damaged" not in log
    project.assert_same_run("run", "alone")
    assert project.steps() == project.steps("alone")
    assert not any(project.run.glob(".*.tmp"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_a_second_process_is_refused(project, number):
    overrides = "training={train_steps: 1000000, num_workers: 1, save_checkpoint_steps: 0}", "report_every=50"
    with project.start(*overrides) as process:
        try:
            wait_for(process, "Step 50")
            with project.start(*overrides) as second:
                assert "in use by another training process" in second.communicate()[1]
            for worker in psutil.Process(process.pid).children():
                worker.send_signal(number)  # As a scheduler does.
            os.killpg(process.pid, number)
            log = process.communicate()[1]
        finally:
            process.kill()
    assert (second.returncode, process.returncode) == (2, 128 + number)
    assert "Traceback" not in log
    (step,) = project.steps()
    assert project.train(f"training.train_steps={step + 1}").step == step + 1


def test_ctrl_c_saves_though_it_has_closed_the_log_s_pipe(project):
    with project.start("training={train_steps: 1000000, save_checkpoint_steps: 0}") as process:
        wait_for(process, "Step 2")
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert (process.returncode, len(project.steps())) == (130, 1)
