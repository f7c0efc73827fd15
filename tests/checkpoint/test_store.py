import errno
import json
import os
import subprocess
import sys

import pytest
import torch

import trainkit
from trainkit.checkpoint import tensors as module
from trainkit.errors import RunError, UserError
from trainkit.runs.metrics import append_row, truncate_metrics

OFTEN = "training={save_checkpoint_steps: 2, train_steps: 6}"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def state_file(step):
    return next((step / "state").glob("*.safetensors"))


def edit_the_cursor(step):
    manifest = json.loads((step / "manifest.json").read_text())
    manifest["progress"]["cursor"]["offset"] += 1
    (step / "manifest.json").write_text(json.dumps(manifest))


DAMAGES = {
    "truncated": lambda step: os.truncate(state_file(step), 100),
    "one bit": lambda step: flip_a_bit(state_file(step)),
    "no weights": lambda step: (step / "model" / "model.safetensors").unlink(),
    "no manifest": lambda step: (step / "manifest.json").unlink(),
    "torn manifest": lambda step: os.truncate(step / "manifest.json", 50),
    "edited manifest": edit_the_cursor,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_skipped_with_a_warning_and_kept_aside(project, caplog, damage):
    project.train(OFTEN, run="sound")
    project.train(OFTEN)
    DAMAGES[damage](project.run / "step_6")
    (project.run / ".step_6.tmp" / "model").mkdir(parents=True)
    project.train(OFTEN)
    assert f"Skipping the damaged checkpoint {project.run}/step_6" in caplog.text
    assert (project.run / "damaged_1_step_6").is_dir()
    project.assert_same_run("run", "sound")


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(project):
    project.train()
    flip_a_bit(state_file(project.run / "step_6"))
    with pytest.raises(UserError, match=r"every checkpoint in .* is damaged"):
        project.train()
    assert project.rows("train")


def test_predict_skips_a_damaged_latest_step_but_not_one_that_is_named(project, caplog):
    project.train(OFTEN)
    flip_a_bit(project.run / "step_6" / "model" / "model.safetensors")
    found, earlier = (
        list(trainkit.predict(each, ["dog"], with_score=True))
        for each in (project.run, project.run / "step_4")
    )
    assert found == earlier and "Skipping" in caplog.text
    with pytest.raises(UserError, match="step_6 is damaged"):
        trainkit.predict(project.run / "step_6", ["dog"])


def test_a_newer_format_is_refused_not_skipped(project):
    project.train(OFTEN)
    path = project.run / "step_6" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        project.train(OFTEN)


def test_a_full_disk_costs_no_checkpoint(project, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.train("training.keep_checkpoint=1")
    with monkeypatch.context() as patch:
        patch.setattr(module.checkpoint.HuggingFaceStorageWriter, "write_data", full)
        with pytest.raises(RunError, match="No space left"):
            project.train("training={keep_checkpoint: 1, train_steps: 8}")
    assert project.steps() == [6] and not any(project.run.glob(".*.tmp"))
    assert project.train("training={keep_checkpoint: 1, train_steps: 8}").step == 8


def test_metrics_lose_their_torn_and_later_rows(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"ste')
    assert truncate_metrics(path, last_step=2) == 3
    append_row(path, {"step": 3, "loss": float("nan")})
    with path.open("a") as file:
        file.write('{"step": 3')
    truncate_metrics(path, last_step=3)
    assert path.read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3, "loss": null}\n'


READ_ON_TWO_RANKS = """
import sys, torch
from torch import distributed
from torch.distributed import checkpoint, tensor

rank, store, folder, name, rows, columns, output = sys.argv[1:]
distributed.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
mesh = distributed.init_device_mesh("cpu", (2,))
state = {name: tensor.zeros(int(rows), int(columns), device_mesh=mesh, placements=[tensor.Shard(0)])}
checkpoint.load(state, storage_reader=checkpoint.HuggingFaceStorageReader(folder))
torch.save(state[name].to_local(), output)
distributed.destroy_process_group()
"""


def test_two_real_ranks_each_read_their_shard_of_the_state(project, monkeypatch):
    monkeypatch.setattr(module, "_LEAST_FILE_BYTES", 2**14)
    project.train()
    folder, name = project.run / "step_6" / "state", "optimizer.generator.weight.exp_avg"
    assert len(list(folder.iterdir())) > 2
    whole = project.tensors()[name]
    arguments = [project.folder / "store", folder, name, *map(str, whole.shape)]
    ranks = [
        subprocess.Popen([sys.executable, "-c", READ_ON_TWO_RANKS, rank, *arguments, f"{rank}.pt"])
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert torch.cat([torch.load(f"{rank}.pt", weights_only=True) for rank in "01"]).equal(whole)
