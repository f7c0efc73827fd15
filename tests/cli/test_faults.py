"""Faults of the machine, through the command line: a message with a mend, and no checkpoint lost."""

import ctypes
import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import SUBWORDS
from trainkit.cli.main import run
from trainkit.models.transformer import Stack
from trainkit.parallel.group.failure import Failure
from trainkit.training.engine import Engine

TRAIN = ("train", "-c", "recipe.yaml", "training={keep_checkpoint: 1, save_checkpoint_steps: 2}")
ON = "training.train_steps=8"
FULL = Path("/dev/full")
needs_full_device = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


@pytest.fixture
def cli(capsys):
    """Returns the status and the errors. A traceback would leave as an exception, or be among them."""

    def call(*arguments):
        status, errors = run([str(each) for each in arguments]), capsys.readouterr().err
        assert "Traceback" not in errors
        return status, errors

    return call


def in_process(*arguments, prepare=None, stdout=subprocess.DEVNULL):
    command = [sys.executable, "-m", "trainkit", *map(str, arguments)]
    done = subprocess.run(command, preexec_fn=prepare, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr, done.stderr
    return done.returncode, done.stderr


def assert_goes_on_unharmed(project, *overrides):
    project.train(*overrides, run="unharmed")
    project.train(*overrides, ON, run="unharmed")
    project.train(*overrides, ON)
    assert not any(project.run.glob("damaged*"))
    project.assert_same_run("run", "unharmed")


_DISK = {}


def _refuse_writes(event, arguments):
    """An audit hook sees every open, mkdir and rename, whichever library makes it."""
    if not _DISK or event not in ("open", "os.mkdir", "os.rename", "os.symlink"):
        return
    path = arguments[1 if event == "os.symlink" else 0]
    if isinstance(path, int) or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    if (
        Path(os.fsdecode(path)).absolute().is_relative_to(_DISK["folder"])
        and not Path(os.fsdecode(path)).is_dir()
    ):
        _DISK["left"] -= 1
        if _DISK["left"] < 0:
            raise OSError(_DISK["code"], os.strerror(_DISK["code"]), os.fsdecode(path))


@pytest.fixture(scope="session")
def failing_disk():
    """Within it, every write under `folder` fails but the first few. Yields a test of whether any has."""
    sys.addaudithook(_refuse_writes)

    @contextmanager
    def failing(folder, code, after):
        _DISK.update(folder=folder, code=code, left=after)
        try:
            yield lambda: _DISK["left"] < 0
        finally:
            _DISK.clear()

    return failing


MENDS = {errno.ENOSPC: ("room",), errno.EROFS: ("writable", "permissions")}


@pytest.mark.slow
@pytest.mark.parametrize("code", MENDS)
def test_a_disk_that_fails_at_any_write_of_a_run_costs_no_checkpoint(project, cli, failing_disk, code):
    train = (*TRAIN, "cache_dir=cache", "log_file=log", "inference.max_length=2", "scoring_debug=true")
    assert cli(*train)[0] == 0
    start = shutil.copytree(project.run, project.folder / "start", symlinks=True)
    assert cli(*train, ON)[0] == 0
    project.run.rename(project.folder / "unharmed")
    for after in count():
        shutil.rmtree(project.run, ignore_errors=True)
        shutil.rmtree(project.folder / "cache")
        shutil.copytree(start, project.run, symlinks=True)
        with failing_disk(project.folder, code, after) as has_failed:
            status, errors = cli(*train, ON)
            if not has_failed():
                break
        assert project.steps()[-1] >= 6
        if status:
            last = errors.splitlines()[-1]
            assert os.strerror(code) in last and any(each in last for each in MENDS[code]), last
        assert cli(*train, ON)[0] == 0 and not any(project.run.glob("damaged*"))
        project.assert_same_run("run", "unharmed")
    assert after > 20


@pytest.mark.parametrize("code", MENDS)
@pytest.mark.parametrize(
    "command",
    [
        "predict base --src question --output out/answer --max-length 2 --force",
        "export base --output out/model --force",
        "init quickstart out --force",
    ],
)
def test_a_disk_that_fails_under_an_output_spares_the_earlier_one(tuning, cli, failing_disk, command, code):
    (tuning.folder / "question").write_text("red dog\n")
    assert cli(*command.split())[0] == 0

    def files():
        paths = (each for each in (tuning.folder / "out").rglob("*") if each.is_file())
        return {each: each.read_bytes() for each in paths}

    before = files()
    for after in count():
        with failing_disk(tuning.folder / "out", code, after) as has_failed:
            status, errors = cli(*command.split())
            if not has_failed():
                break
        assert status == (1 if code == errno.ENOSPC else 2)
        assert os.strerror(code) in errors and any(each in errors for each in MENDS[code]), errors
        assert files() == before
    assert after


@pytest.mark.parametrize(("limit", "place"), [(100, "run/recipe.yaml"), (50_000, "run/step_8")])
def test_a_write_that_really_stops_midway_is_named(project, cli, limit, place):
    project.train()
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, earlier[1]))
    try:
        status, errors = cli(*TRAIN, ON)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
    assert status == 1 and f"{place}: File too large; make room" in errors
    assert_goes_on_unharmed(project)


@needs_full_device
def test_full_metrics_stop_the_run_and_a_full_log_does_not(project, cli, monkeypatch):
    status, errors = cli(*TRAIN, f"log_file={FULL}")
    assert status == 0 and errors.count(f"{FULL}: No space left") == 1
    metrics, apply = project.run / "metrics.jsonl", Engine.apply

    def fill_the_disk(*arguments):
        if not metrics.is_symlink():
            metrics.rename("kept")
            metrics.symlink_to(FULL)
        return apply(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "apply", fill_the_disk)
        status, errors = cli(*TRAIN, ON)
    assert status == 1 and "metrics.jsonl: No space left on device; make room" in errors
    Path("kept").replace(metrics)
    assert_goes_on_unharmed(project)


def test_tensorboard_on_a_full_disk(project, cli, monkeypatch):
    writer = pytest.importorskip("tensorboard.summary.writer.record_writer").RecordWriter
    apply, failures = Engine.apply, []

    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_the_disk(*arguments):
        monkeypatch.setattr(writer, "write", refuse)
        return apply(*arguments)

    monkeypatch.setattr(Engine, "apply", fill_the_disk)
    monkeypatch.setattr("threading.excepthook", failures.append)
    status, errors = cli(*TRAIN, "tensorboard=true")
    assert status == 1 and re.search(r"tensorboard: No space left on device; make room", errors)


@needs_full_device
def test_a_full_output_is_named(trained, cli):
    status, errors = cli("predict", trained.run, "--src", trained.folder / "valid.src", "--output", FULL)
    assert status == 1 and f"{FULL}: No space left on device; make room" in errors
    with FULL.open("w") as full:
        status, errors = in_process("init", stdout=full)
    assert status == 1 and "standard output: No space left on device; make room" in errors


def obey_permissions():
    """Root ignores them by one capability, which a process may give up for the programs that it runs."""
    if os.geteuid() == 0:
        drop_from_bounding_set, override_permissions = 24, 1
        ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's capabilities")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train -c recipe.yaml training.model_path=shut/run", "choose another training.model_path"),
        ("train -c recipe.yaml cache_dir=shut/cache", "set cache_dir to a writable folder"),
        ("build-vocab -c recipe.yaml src_vocab=shut/counts", "shut/counts: Permission denied; change"),
        ("predict {run} --src valid.src --output shut/out", "shut/out: Permission denied; change"),
    ],
)
def test_a_folder_that_really_is_read_only(project, trained, command, message):
    (project.folder / "shut").mkdir(mode=0o555)
    if not subprocess.run(["touch", "shut/x"], preexec_fn=obey_permissions, capture_output=True).returncode:
        pytest.skip("permissions do not bind this user")
    status, errors = in_process(*command.format(run=trained.run).split(), prepare=obey_permissions)
    assert status == 2 and message in errors


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")


def in_a_pipeline():
    try:
        on_a_gpu()
    except RuntimeError as error:
        raise RuntimeError("\n[Stage 1] failed to run forward") from error


SHORTAGES = {
    "torch": lambda: torch.empty(2**60, dtype=torch.uint8),
    "Python": lambda: bytearray(2**60),
    "GPU": on_a_gpu,
    "pipeline": in_a_pipeline,
}


@pytest.mark.parametrize("shortage", SHORTAGES)
def test_memory_running_out_names_the_keys_to_lower(project, cli, monkeypatch, shortage):
    project.train()
    with monkeypatch.context() as patch:
        patch.setattr(Stack, "embed", lambda *_: SHORTAGES[shortage]())
        status, errors = cli(*TRAIN, ON)
        assert status == 1 and "memory ran out" in errors and "set training.memory_limit" in errors
        status, errors = cli("predict", "run", "--src", "valid.src")
        assert status == 1 and "memory ran out" in errors and "lower --batch-size" in errors
    assert_goes_on_unharmed(project)
    with pytest.raises((MemoryError, RuntimeError)) as raised:
        SHORTAGES[shortage]()
    of_a_rank = Failure.of(raised.value, 1, "host").message
    assert of_a_rank.startswith("rank 1 on host: memory ran out") and "\n" not in of_a_rank


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_really_runs_out(project, cli):
    status, errors = cli(*TRAIN, "training.device=cuda", f"model.transformer_ff={2**31}")
    assert status == 1 and "memory ran out (Tried to allocate" in errors


def test_a_bug_keeps_its_traceback(project, cli, monkeypatch):
    monkeypatch.setattr(Stack, "embed", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        cli(*TRAIN)


@pytest.mark.slow
def test_after_a_kill_the_next_start_says_what_to_do(project, cli):
    process = project.start("training={train_steps: 100000, save_checkpoint_steps: 2}")
    next(line for line in process.stderr if line.startswith("Saved"))
    process.kill()
    process.communicate()
    again = *TRAIN, f"training.train_steps={project.steps()[-1] + 1}"
    status, errors = cli(*again)
    assert (
        status == 0
        and "killed outright, as happens when memory runs out; if so, set training.memory_limit" in errors
    )
    assert "killed" not in cli(*again)[1]


def test_a_dead_data_worker(project, cli, monkeypatch):
    project.train(*SUBWORDS)
    apply, others = Engine.apply, psutil.Process().children()

    def kill_the_workers(*arguments):
        for child in psutil.Process().children():
            if child not in others:
                child.send_signal(signal.SIGKILL)
        return apply(*arguments)

    monkeypatch.setattr(Engine, "apply", kill_the_workers)
    keys = "training={num_workers: 1, prefetch_factor: 1, train_steps: 1000}"
    status, errors = cli(*TRAIN, *SUBWORDS, keys)
    assert status == 1 and "a data worker died (killed by SIGKILL); if memory ran out" in errors
    assert project.steps()[-1] >= 6


def test_a_loss_that_is_not_finite(project, cli):
    project.train()
    status, errors = cli(*TRAIN, "training={learning_rate: 1e30, train_steps: 30}")
    assert status == 1 and "not finite" in errors and "lower the learning rate" in errors
    assert "move any checkpoint from step_7 on aside" in errors
    for step in (each for each in project.steps() if each >= 7):
        (project.run / f"step_{step}").rename(f"aside_{step}")
    assert_goes_on_unharmed(project)


def test_a_corpus_that_changed_since_the_checkpoint(project, cli):
    project.train()
    text = Path("train.tgt").read_text("utf-8")
    Path("train.tgt").write_text(text.replace("Hund", "Haus", 1), "utf-8")
    status, errors = cli(*TRAIN, ON)
    assert status == 2 and "train.tgt changed since" in errors and "put the text back" in errors
    Path("train.tgt").write_text(text, "utf-8")
    assert_goes_on_unharmed(project)


@pytest.mark.parametrize(
    ("file", "command", "status", "message"),
    [
        ("state/*", "train -c recipe.yaml", 0, "Skipping the damaged checkpoint"),
        ("state/*", "train -c recipe.yaml training={{model_path:new,train_from:run}}", 2, "reset_optim: all"),
        ("model/*.safetensors", "predict run/step_6 --src valid.src", 2, "or name an earlier step"),
        ("model/*.safetensors", "predict run/step_6/model --src valid.src", 2, "copy the file again"),
        ("model/vocab.json", "predict run/step_6/model --src valid.src", 2, "copy the file again"),
        ("manifest.json", "predict run/step_6 --src valid.src", 2, "or name an earlier step"),
    ],
)
def test_a_truncated_checkpoint(project, cli, file, command, status, message):
    project.train("training.save_checkpoint_steps=4")
    path = next(project.run.glob(f"step_6/{file}"))
    os.truncate(path, path.stat().st_size // 2)
    arguments = [each.format().replace(":", ": ") for each in command.split()]
    found, errors = cli(*arguments, *["training.train_steps=7"] * (arguments[0] == "train"))
    assert found == status and message in errors
    assert 4 in project.steps()
