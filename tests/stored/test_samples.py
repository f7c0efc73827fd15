"""What earlier releases wrote still opens and resumes, and what a later one may write is refused.

`scripts/stored_samples.py` made each folder beside this file, and `scripts/stored_midway.py` its `midway`.
"""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import trainkit
from tests.ranks import on_ranks
from trainkit.cli.main import run
from trainkit.runs.manifest import Manifest, describe_files

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
MIDWAY = [
    pytest.param(path.parent, name, id=f"{path.parts[-3]}-{name}")
    for path in sorted(Path(__file__).parent.glob("*/midway/expected.json"))
    for name in json.loads(path.read_bytes())
]
RUNS = ("run", "sharded", "adapter")
LORA = "training={reset_optim: all, lora_layers: all-linear, lora_rank: 2, train_steps: 20, model_path: new}"


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """The working directory is a copy of the samples, which is not where they were made."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "samples"))
    return json.loads(Path("expected.json").read_text("utf-8"))


def assert_gives(model, results):
    base = {"base": "run"} if model == "adapter" else {}
    assert list(trainkit.predict(model, results["inputs"], device="cpu", **base)) == results["predictions"]
    scores = trainkit.evaluate(model, "valid.src", results["targets"], device="cpu", **base)
    assert scores["nll"] == pytest.approx(results["nll"], abs=1e-5)


@pytest.mark.parametrize("model", [*RUNS, "quantized"])
def test_a_sample_gives_its_predictions_and_score(expected, model):
    assert_gives(model, expected[model])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_as_it_did_in_its_own_release(expected, name, caplog):
    further, before = expected[name]["further_on"], Path(name, "metrics.jsonl").read_text()
    trainkit.train(f"{name}.yaml", [f"training.train_steps={further['step']}"])
    assert_gives(name, further)
    assert Path(name, "metrics.jsonl").read_text().startswith(before)
    assert "afresh" not in caplog.text
    assert not re.search(r"Changed since.*(objective|sentencepiece)", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero_stage: 3", "tensor_parallel_size: 2"])
def test_the_sharded_run_resumes_on_ranks_too(expected, layout):
    further = expected["sharded"]["further_on"]
    on_ranks(2, trainkit.train, "sharded.yaml", [f"training={{train_steps: {further['step']}, {layout}}}"])
    assert_gives("sharded", further)


def test_an_adapter_trains_on_the_quantized_model(expected):
    def nll(model):
        return trainkit.evaluate(model, "train.src", device="cpu")["nll"]

    trainkit.train(
        "sharded.yaml", ["model=", "training={train_from: quantized, param_init_method: null}", LORA]
    )
    assert nll("new") < nll("quantized")


def files():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


def make_newer(model, file):
    """As a later release would write it: with a key unknown here, and with a manifest that vouches for it."""
    (path,) = Path(model).rglob(file)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": 99, "architecture": "new"}))
    if file == "config.json" and path.parent.name == "model":
        step = path.parents[1]
        manifest = Manifest.read(step)
        replace(manifest, files=describe_files(step, [step / name for name in manifest.files])).write(step)


def commands_that_read(model, file):
    base = " --base run" if model == "adapter" else ""
    yield f"predict {model} --src valid.src{base}"
    yield f"evaluate {model} --src valid.src --tgt valid.tgt{base}"
    yield f"export {model} --format hf -o out{base}"
    yield f"quantize {model} --method nf4 -o out{base}"
    yield f"merge {model} {model} --method linear -o out"
    for command in ("check", "train"):
        yield f"{command} -c adapter.yaml training.train_from={model} training.model_path=out"
        if model in RUNS:
            yield f"{command} -c {model}.yaml training.train_steps=999"
    if file == "manifest.json":
        yield f"report {model} -o out.html"
    if model == "run":
        yield "predict adapter --src valid.src --base run"
        if file == "manifest.json":
            yield f"predict {next(Path(model).glob('step_*'))} --src valid.src"


@pytest.mark.parametrize(
    ("model", "file"),
    [
        *((name, file) for name in RUNS for file in ("manifest.json", "config.json")),
        ("quantized", "config.json"),
    ],
)
def test_every_command_refuses_a_newer_version_and_changes_nothing(expected, model, file, capsys):
    make_newer(model, file)
    before, answers = files(), {}
    for command in commands_that_read(model, file):
        status, errors = run(command.split()), " ".join(capsys.readouterr().err.split())
        if not (status == 2 and "format version 99" in errors and "upgrade trainkit" in errors):
            answers[command] = status, errors
    assert answers == {}
    assert files() == before


def test_an_index_that_cannot_be_read_is_built_again(expected):
    keys = ["cache_dir=cache"]
    plan = trainkit.check("run.yaml", keys)
    entries = {path: path.read_bytes() for path in Path("cache").rglob("index.json")}
    for path in entries:
        path.write_text(json.dumps({"format_version": 99, "blocks": []}))
    assert trainkit.check("run.yaml", keys)["batches"] == plan["batches"]
    assert entries and entries == {path: path.read_bytes() for path in entries}


@pytest.mark.parametrize(("folder", "name"), MIDWAY)
def test_a_run_stopped_midway_ends_on_the_course_that_it_began(folder, name, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "samples"))
    wanted = json.loads(Path("expected.json").read_text("utf-8"))[name]
    metrics = Path(name, "metrics.jsonl")
    known = len(metrics.read_text().splitlines())
    result = trainkit.train(f"{name}.yaml")
    rows = map(json.loads, metrics.read_text().splitlines()[known + 1 :])  # One marks the resume.
    for row, figures in zip(rows, wanted["rows"], strict=True):
        assert {key: row[key] for key in figures} == pytest.approx(figures, abs=1e-4)
    assert result.best_step == wanted["best_step"] and "anew" not in caplog.text
    assert "current bucket" not in caplog.text
    predictions = trainkit.predict(
        f"{name}/step_{result.step}", wanted["inputs"], device="cpu", max_length=12
    )
    assert list(predictions) == wanted["predictions"]
