"""`report_to`, against real local stores: MLflow's and Trackio's SQLite files, and W&B's offline folders."""

import json
import os
import signal
import socket
import sqlite3
import struct
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from shutil import copytree

import psutil
import pytest

import trainkit
from trainkit import UserError
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import append_row
from trainkit.training.metrics.trackers import client
from trainkit.training.metrics.trackers.backends import TrackedRun, WandB
from trainkit.training.metrics.trackers.payload import Point, point_of, without_secrets

TRACKERS = ("wandb", "mlflow", "trackio")


@pytest.fixture(autouse=True)
def local_stores(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "TRACKIO_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


def query(path, sql):
    with (
        suppress(sqlite3.OperationalError),  # The store is not there yet.
        closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as store,
    ):
        return store.execute(sql).fetchall()
    return []


def in_mlflow(key):
    return sorted(query("mlflow.db", f"SELECT step, value FROM metrics WHERE key = '{key}'"))


def in_trackio(key):
    rows = query("trackio/trainkit.db", "SELECT step, metrics FROM metrics")
    return sorted((step, json.loads(text)[key]) for step, text in rows if key in json.loads(text))


def wandb_records(folder):
    """The records of an offline run, which is a LevelDB log: blocks of 32 KiB, cut into fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def in_wandb(key):
    newest = max(Path("wandb").glob("offline-run-*"))
    rows = (
        {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in record.history.item}
        for record in wandb_records(newest)
    )
    return [(row["step"], row[key]) for row in rows if key in row]


def recorded(project, event, key):
    return [(row["step"], row[key]) for row in project.rows(event)]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, Path("errors").read_text()
        time.sleep(0.01)


def pause_past_a_checkpoint(project, process):
    """Stops the process where it has rows that no checkpoint covers. Returns the last step with one."""
    while True:
        wait_for(project.steps, process)
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, process)
        if (steps := [row["step"] for row in project.rows("train")])[-2] > project.steps()[-1]:
            return steps[-2]  # The very last may not have left the process.
        process.send_signal(signal.SIGCONT)
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kills_senders", [False, True])
def test_a_killed_and_resumed_run_shows_each_step_once(project, monkeypatch, kills_senders):
    monkeypatch.setenv("MY_API_KEY", "correct-horse")
    command = [Path(sys.executable).with_name("trainkit"), "train", "-c", "recipe.yaml", "report_every=1"]
    command += ["report_to=[wandb, mlflow, trackio]", "log_file=${MY_API_KEY}.log"]
    command += ["training={valid_steps: 10, save_checkpoint_steps: 10}"]
    with Path("errors").open("w") as errors:
        process = subprocess.Popen([*command, "training.train_steps=100000"], stderr=errors)
    try:
        step = pause_past_a_checkpoint(project, process)
        wait_for(lambda: all(step in dict(read("train/loss")) for read in (in_mlflow, in_trackio)), process)
        for child in psutil.Process(process.pid).children(recursive=True) if kills_senders else ():
            child.kill()
    finally:
        process.kill()
        process.wait()
    done = subprocess.run([*command, f"training.train_steps={step + 15}"], capture_output=True, text=True)
    assert done.returncode == 0 and "Resuming from" in done.stderr and not done.stdout
    assert "failed" not in done.stderr and "another loss" not in done.stderr, done.stderr

    assert [step for step, _ in recorded(project, "train", "loss")] == list(range(1, step + 16))
    for read in (in_mlflow, in_trackio, in_wandb):
        assert read("train/loss") == recorded(project, "train", "loss")
        assert read("valid/perplexity") == recorded(project, "valid", "perplexity")
    assert query("mlflow.db", "SELECT status FROM runs") == [("FINISHED",)]
    assert len(query("trackio/trainkit.db", "SELECT DISTINCT run_id FROM metrics")) == 1
    offline = sorted(Path("wandb").glob("offline-run-*"))
    assert len({each.name.rpartition("-")[2] for each in offline}) == 1

    params, tags = (dict(query("mlflow.db", f"SELECT key, value FROM {each}")) for each in ("params", "tags"))
    assert params["model.hidden_size"] == "32" and params["log_file"].endswith("[hidden].log")
    assert tags.keys() == {"mlflow.runName", "trainkit.id", "changed.training.train_steps"}
    ((config,),) = query("trackio/trainkit.db", "SELECT config FROM configs")
    config = json.loads(config)
    assert config["training"]["train_steps"] == step + 15
    assert {key for key, value in config.items() if key.startswith("_") and value} == {"_Created"}
    assert not query("trackio/trainkit.db", "SELECT * FROM system_metrics")
    records = list(wandb_records(offline[-1]))
    assert not {each.WhichOneof("record_type") for each in records} & {"stats", "output_raw", "files"}
    sent = "".join(map(str, records)) + json.dumps([params, tags, config])
    assert "hidden_size" in str(records) and "correct-horse" not in sent and sys.executable not in sent
    assert "resume: true" not in str(records)
    assert socket.gethostname() not in {each.run.host for each in records}


@pytest.mark.slow
def test_two_ranks_report_once_and_a_tracker_added_later_gets_the_history(project, caplog):
    recipe = {"extends": "recipe.yaml", "training": {"model_path": Path("run"), "world_size": 2}}
    trainkit.train(recipe, {"report_to": "trackio"})
    assert in_trackio("train/loss") == recorded(project, "train", "loss")
    assert not Path("mlflow.db").exists() and not Path("wandb").exists()
    project.train("report_to=mlflow", "training.train_steps=8")
    assert in_mlflow("train/loss") == recorded(project, "train", "loss")
    assert len(in_trackio("train/loss")) == 3
    child = project.recipe("training={train_from: run, model_path: child, reset_optim: all}")
    assert child.report_to == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("raise OSError('no way to https://me:swordfish@host')", "no way to https://[hidden]@host"),
        ("import os; os._exit(9)", "ended with status 9"),
        ("import time; time.sleep(3600)", "no answer within 1 seconds"),
    ],
)
def test_a_tracker_that_fails_or_hangs_gets_one_warning(project, monkeypatch, caplog, code, reason):
    (project.folder / "broken").mkdir()
    (project.folder / "broken/mlflow.py").write_text(code)
    monkeypatch.syspath_prepend(project.folder / "broken")
    monkeypatch.setattr(client, "GRACE_SECONDS", 1 if "sleep" in code else 60)
    assert project.train("report_to=mlflow").step == 6
    (warning,) = (each.message for each in caplog.records if "Reporting to mlflow" in each.message)
    assert reason in warning and "swordfish" not in (project.run / "trackers/mlflow.log").read_text()


@pytest.mark.parametrize("name", TRACKERS)
def test_a_missing_package_is_an_error_before_training(project, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    for function in (trainkit.check, trainkit.train):
        with pytest.raises(UserError, match=rf"`{name}` extra \(`pip install {name}"):
            function(project.recipe_file, {"report_to": name})
    assert not project.steps()


def identity(folder, recipe, *, resumes):
    folder.mkdir(exist_ok=True)
    client.Trackers([], RunFolder(folder), recipe, resumes=resumes).start(0)
    return json.loads((folder / "trackers/run.json").read_text())["id"]


def test_which_starts_are_the_same_run(tmp_path):
    first = identity(tmp_path / "a", {"seed": 1}, resumes=False)
    assert identity(tmp_path / "a", {"seed": 1, "report_to": ["wandb"]}, resumes=False) == first
    second = identity(tmp_path / "a", {"seed": 2}, resumes=False)
    assert first != second == identity(tmp_path / "a", {"seed": 3}, resumes=True)
    assert identity(copytree(tmp_path / "a", tmp_path / "copy"), {}, resumes=True) != second
    assert identity((tmp_path / "a").rename(tmp_path / "moved"), {}, resumes=True) == second


def test_steps_that_come_out_differently_get_one_warning(tmp_path, caplog):
    identity(tmp_path, {}, resumes=False)
    for step in (1, 2, 3, 4):
        append_row(tmp_path / "metrics.jsonl", {"event": "train", "step": step, "loss": 2.0})
    trackers = client.Trackers([], RunFolder(tmp_path), {}, resumes=True)
    trackers.start(1)
    for step, loss in ((2, 2.0), (3, 1.0), (4, 1.0)):
        trackers.append({"event": "train", "step": step, "loss": loss})
    (warning,) = caplog.messages
    assert "Step 3 has another loss" in warning and "up to step 4" in warning


def test_wandb_online_is_sent_only_the_rows_that_its_server_lacks(tmp_path, monkeypatch):
    from unittest.mock import MagicMock

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    points = [Point(step, section, {section: 1}) for step in (1, 2) for section in ("train", "valid")]
    for on_server in (0, 3):
        run = wandb.init.return_value = MagicMock(step=on_server)
        WandB(TrackedRun("id", "name", {}, str(tmp_path))).log(points)
        assert wandb.init.call_args.kwargs["resume"] == "allow"
        expected = [{"step": each.step, **each.values} for each in points[on_server:]]
        assert [call.args[0] for call in run.log.call_args_list] == expected


def test_only_finite_numbers_of_train_and_valid_rows_are_sent():
    row = {"event": "valid", "step": 3, "corpus": "valid_b", "bleu": 1.5, "ter": float("nan"), "note": "text"}
    assert point_of(row) == (3, "valid/valid_b", {"valid/valid_b/bleu": 1.5})
    assert point_of({"event": "samples", "step": 3, "samples": []}) is None


def test_secrets_are_hidden_and_nothing_else(project, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "correct-horse")
    given = {"api_key": "x", "urls": ["https://a:b@host/v1?sig=c"], "note": f"correct-horse hf_{'a' * 34}"}
    assert without_secrets({"objective": given})["objective"] == {
        "api_key": "[hidden]",
        "urls": ["https://[hidden]@host/v1?[hidden]"],
        "note": "[hidden] [hidden]",
    }
    plain = project.recipe().model_dump(mode="json") | {"path": "hf://datasets/a/b@main/train.jsonl"}
    assert without_secrets(plain) == plain
