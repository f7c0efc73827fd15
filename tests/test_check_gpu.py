"""`scripts/check-gpu` on the CPU, where it runs the same code at tiny sizes."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# It runs in the worker, as the only source of a part.
TROUBLED_CASES = """
import os, signal, time
from gpu_checks.cases import Case
from gpu_checks.parity.training import FP32, case

def holds(bench):
    bench.check(True, "1", "1")

def crashes(bench):
    bench.measure("2", of="before")
    os.kill(os.getpid(), signal.SIGKILL)

def cases(bench):
    yield Case("crashes", crashes)
    yield Case("raises", lambda bench: 1 / 0)
    yield Case("overruns", lambda bench: time.sleep(60), seconds=2)
    yield Case("lacks", holds, needs=("pytest", "absent.module"))
    yield Case("is silent", lambda bench: None)
    yield Case("gives NaN", lambda bench: bench.check_errors({"loss": (float("nan"), 1)}))
    yield case("learns a little faster", "language", FP32, learning_rate=0.0031)
    yield Case("holds", holds)
"""


@pytest.fixture
def check_gpu(tmp_path):
    """Returns the finished process, and the rows of its JSON file."""

    def run(*arguments, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = [ROOT / "scripts" / "check-gpu", "--out", tmp_path / "out", *arguments]
        environment = os.environ | {"PATH": path} | variables
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        results = tmp_path / "out" / "results.json"
        return done, json.loads(results.read_text())["rows"] if results.exists() else []

    return run


@pytest.fixture
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, ROOT / "scripts", tmp_path))))


def verdicts(rows):
    return {row["case"]: row["verdict"] for row in rows}


def without(folder, module):
    """The variables of a Python that cannot find `module`."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules[{module!r}] = None\n")
    return {"PYTHONPATH": str(folder)}


def test_some_cases_pass_and_no_speed_counts_as_met(check_gpu, tmp_path):
    names = "language, fp16", "qlora, fp32", "decode llama, fp32", "merge, bf16", "eager", "nn.Transformer"
    only = (f"--only={each}" for each in names)
    done, rows = check_gpu("parity", "translate", "--device=cpu", *only, **without(tmp_path, "bitsandbytes"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert verdicts(rows) == {
        "qlora, fp32": "skipped",
        "language, fp16": "passed",
        "decode llama, fp32": "passed",
        "merge, bf16": "passed",
        "eager": "measured",
        "eager: check's memory": "n/a",
        "eager: kernels": "measured",
        "nn.Transformer": "measured",
        "nn.Transformer: trainkit's speed": "n/a",
        "nn.Transformer: kernels": "measured",
    }
    assert re.search(r"qlora, fp32 +needs bitsandbytes +skipped", done.stdout)
    assert {each.name for each in (tmp_path / "out").iterdir()} == {"log.txt", "report.txt", "results.json"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts", ["parity", "resume memory ranks", "pretrain lora qlora translate decode small", "tests"]
)
def test_each_case_runs_and_passes(check_gpu, parts):
    done, rows = check_gpu(*parts.split(), "--device=cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {row["part"] for row in rows if row["verdict"] != "skipped"} == set(parts.split())
    skipped = [row for row in rows if row["verdict"] == "skipped"]
    assert [row for row in skipped if not re.search("GPU|CUDA|cuda|cannot compile", row["measured"])] == []


def test_without_a_package_each_part_is_skipped_by_its_name(check_gpu, tmp_path):
    done, rows = check_gpu("--device=cpu", **without(tmp_path, "pydantic"))
    listed = re.findall(r"^  (\w+)  ", check_gpu("--help")[0].stdout.partition("\nparts")[2], re.MULTILINE)
    assert done.returncode == 0 and "Nothing was checked" in done.stdout
    assert [(row["part"], row["measured"]) for row in rows] == [(each, "needs pydantic") for each in listed]
    assert re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "gpu.md").read_text(), re.MULTILINE) == listed


@pytest.mark.parametrize(
    ("argument", "message"), [("parity", "finds no CUDA device"), ("speed", "`speed` is not a part")]
)
def test_what_cannot_run_is_refused(check_gpu, argument, message):
    done, rows = check_gpu(argument, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, rows) == (2, []) and message in done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("importable")
def test_a_case_in_trouble_fails_alone(tmp_path, monkeypatch):
    from gpu_checks.parts import PARTS, Part
    from gpu_checks.report import Report
    from gpu_checks.supervisor import Supervisor

    (tmp_path / "troubled.py").write_text(TROUBLED_CASES)
    monkeypatch.setitem(PARTS, "troubled", Part("", ("troubled:cases",)))
    supervisor, report = Supervisor("cpu", tmp_path, tmp_path / "log.txt"), Report(tmp_path, "cpu", {})
    try:
        for row in supervisor.run("troubled", []):
            report.add("troubled", row)
    finally:
        supervisor.end_worker()
    rows = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)["rows"]
    assert [(row["case"], row["verdict"]) for row in rows if row["verdict"] != "FAILED"] == [
        ("crashes: before", "measured"),
        ("lacks", "skipped"),
        ("holds", "passed"),
    ]
    assert [row["measured"] for row in rows[1:7]] == [
        "its process ended by SIGKILL",
        "ZeroDivisionError: division by zero",
        "stopped after 2 s",
        "needs absent.module",
        "it reported nothing",
        "loss nan",
    ]
    assert rows[7]["figures"]["errors"]["update"] == pytest.approx(1 / 30, rel=0.5)
    assert report.exit_status == 1


@pytest.mark.usefixtures("importable")
@pytest.mark.parametrize(
    ("gpu", "speed", "verdict", "status"),
    [("NVIDIA H100 80GB HBM3", 2.1, "met", 0), ("NVIDIA H200", 1.9, "MISSED", 3), ("Tesla T4", 1, "n/a", 0)],
)
def test_targets_are_judged_on_their_own_hardware(tmp_path, monkeypatch, gpu, speed, verdict, status):
    from gpu_checks.cases import Bench
    from gpu_checks.report import Report
    from gpu_checks.speed.workload import Figures, judge_speed

    monkeypatch.setattr("torch.cuda.get_device_name", lambda: gpu)
    report = Report(tmp_path, "cuda", {})
    bench = Bench("cuda", tmp_path, "peer", lambda row: report.add("part", row))
    judge_speed(bench, Figures(speed, 1, 1, 1, [], []), Figures(1, 1, 1, 1, [], []), least=2)
    assert report.text().endswith(f"1 {verdict}") and report.exit_status == status


@pytest.mark.usefixtures("importable")
def test_the_large_shapes_have_the_published_numbers_of_parameters():
    from gpu_checks.llamas import LLAMA_1B, LLAMA_8B

    counts = [
        sum(math.prod(shape) for shard in each.shards() for shape in shard.values())
        for each in (LLAMA_1B, LLAMA_8B)
    ]
    assert counts == [1_235_814_400, 8_030_261_248]
