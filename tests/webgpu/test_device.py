"""Choosing the device, its memory, and its failures."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import trainkit
from tests.webgpu.support import gpu, webgpu
from trainkit.cli.rendering import plan_lines
from trainkit.errors import UserError
from trainkit.kernels.device import pick_device, training_device
from trainkit.kernels.webgpu import adapter

ON_WEBGPU = "training.device=webgpu"

# It loses the device in its third update.
LOSING = """
import sys
from trainkit.cli.main import run
from trainkit.training.engine import Engine

def apply(engine, step, scale, apply=Engine.apply):
    if step == 3:
        from trainkit.kernels.webgpu.gpu import gpu
        gpu().device.destroy()
    return apply(engine, step, scale)

Engine.apply = apply
sys.exit(run(sys.argv[1:]))
"""


def with_adapters(*kinds):
    real = adapter.chosen_adapter()
    return patch.object(adapter, "adapters", lambda: [replace(real, kind=each) for each in kinds])


def test_auto_takes_a_gpu_but_never_software(project):
    def chosen(*keys):
        return training_device(project.recipe("training.device=auto", *keys).training).type

    webgpu()
    for kinds in ([], ["software"], ["other"]):
        with with_adapters(*kinds):
            assert chosen() == "cpu"
    with with_adapters("integrated", "software"):
        assert chosen() == "webgpu"
        assert chosen("training.world_size=2") == chosen("training.optim=adamw8bit") == "cpu"


def test_what_it_cannot_do_is_refused_before_any_work(project):
    for key, what in (
        ("world_size=2", "a job of several ranks"),
        ("optim=sparseadam", "training.optim: sparseadam"),
    ):
        for command in (trainkit.check, trainkit.train):
            with pytest.raises(UserError, match=f"the webgpu device cannot run {what}; training.device=cpu"):
                command(project.recipe_file, [ON_WEBGPU, f"training.{key}"])
    assert not project.run.exists()


def test_a_missing_adapter_is_named_with_its_fix():
    with with_adapters(), pytest.raises(UserError, match=r"finds no adapter: .*Vulkan driver.*--device cpu"):
        webgpu()
    with patch.object(adapter, "find_spec", lambda _: None), pytest.raises(UserError, match="`webgpu` extra"):
        webgpu()
    for name in ("webgpu", "auto"):
        misnamed = patch.dict(os.environ, TRAINKIT_WEBGPU_ADAPTER="Voodoo")
        with misnamed, pytest.raises(UserError, match="`Voodoo`, which is part of no adapter's name here: "):
            pick_device(name)


def test_check_names_the_adapter_and_counts_its_memory(project):
    plan, pool = trainkit.check(project.recipe_file, [ON_WEBGPU]), gpu().pool
    assert gpu().adapter.name in next(line for line in plan_lines(plan) if "GPU adapter" in line)
    assert plan["fit"]["limit_bytes"] == pytest.approx(pool.capacity, rel=0.01)
    too_small = patch.object(pool, "capacity", pool.allocated + 2**20)
    with too_small, pytest.raises(UserError, match="memory"):
        project.train(ON_WEBGPU)


def test_vulkan_tells_an_adapters_memory():
    chosen = adapter.chosen_adapter()
    heap = adapter.vulkan_heap_bytes(chosen.handle.info["vendor_id"], chosen.handle.info["device_id"])
    assert chosen.backend != "Vulkan" or 2**28 <= heap < 2**41
    assert adapter.vulkan_heap_bytes(1, 2) is None


def test_memory_that_runs_out_is_torchs_error_and_can_be_used_again():
    device, pool = webgpu(), gpu().pool
    with patch.object(pool, "capacity", pool.allocated + 2**22):
        for size in range(3 * 2**18, 2**20, 2**16):
            values = torch.ones(size, device=device)
            with pytest.raises(torch.OutOfMemoryError, match="cannot allocate"):
                values + 1
            assert values[-1].item() == 1
            del values


def test_an_upload_does_not_overtake_work_on_the_buffer_that_it_takes():
    device = webgpu()
    for size in (8, 2**20):
        doubled = torch.ones(size).to(device) * 2
        later = torch.zeros(size).to(device)
        assert doubled.cpu().eq(2).all() and not later.cpu().any()


@pytest.mark.slow
def test_a_lost_device_is_an_error_and_the_run_resumes(project):
    keys = ON_WEBGPU, "training.save_checkpoint_steps=2"
    command = [sys.executable, "-c", LOSING, "train", "-c", project.recipe_file, *keys]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "error: the WebGPU device was lost" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and project.steps() == [2]
    project.train(*keys)
    project.train(*keys, run="alone")
    project.assert_same_run("run", "alone")
