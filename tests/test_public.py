"""What is public: its list, its types and its documentation."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import trainkit
from scripts.public_list import COMMAND, listed, public

ROOT = Path(trainkit.__file__).parents[1]
USERS_SCRIPT = """
from pathlib import Path

import trainkit
from trainkit import Batch, Plan, RunError, StepResult, Trainer, TrainResult

plan: Plan = trainkit.check(trainkit.load_recipe("recipe.yaml"))
sender: int = plan["ring_schedule"][0][0]["sender"]
ids: list[int] = trainkit.preview(Path("recipe.yaml"))["examples"][0]["input_ids"]
try:
    result: TrainResult = trainkit.train("recipe.yaml", ["seed=1"])
except (trainkit.UserError, RunError, trainkit.errors.Interrupted):
    raise
lines: list[str] = list(trainkit.predict(result.model_path, ["a"], beam_size=2))
bleu: float = trainkit.evaluate("run", "a", "b")["bleu"]
page: Path = trainkit.report([trainkit.export("run", "out")])
with Trainer("recipe.yaml") as trainer:
    step: StepResult = trainer.step(Batch.of([ids], [ids]))
config = trainkit.MultiNodeConfig(zero_stage=2)
split = trainkit.SequenceParallelism(trainkit.SequenceParallelConfig(), 0, 1)

# --strict reports each of these comments if its line is no error.
trainkit.trian("recipe.yaml")  # type: ignore[attr-defined]
plan["rings"]  # type: ignore[typeddict-item]
trainkit.quantize("run", "small", method=4)  # type: ignore[arg-type]
"""


def test_nothing_public_is_gone():
    gone = "\n".join(sorted(listed() - public()))
    assert not gone, f"Users rely on these. Bring them back, as aliases if they were renamed:\n{gone}"


def test_nothing_is_public_by_accident():
    new = "\n".join(sorted(public() - listed()))
    assert not new, f"These would have to keep working. Make them private, or run `{COMMAND}`:\n{new}"


def test_type_checkers_and_dir_see_the_names_that_load():
    imports = (
        node for node in ast.walk(ast.parse(inspect.getsource(trainkit))) if type(node) is ast.ImportFrom
    )
    homes = {each.asname: node.module for node in imports for each in node.names if node.module != "trainkit"}
    assert homes == {name: getattr(trainkit, name).__module__ for name in trainkit.__all__}
    assert [name for name in dir(trainkit) if not name.startswith("__")] == trainkit.__all__


def test_each_name_has_a_docstring_and_a_place_in_the_manual():
    page = (ROOT / "docs" / "python.md").read_text("utf-8")
    assert [name for name in trainkit.__all__ if not getattr(trainkit, name).__doc__] == []
    assert [name for name in trainkit.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.slow
def test_a_users_script_passes_strict_type_checks(tmp_path):
    (script := tmp_path / "script.py").write_text(USERS_SCRIPT)
    # As for an installed package: no plugin, and nothing said of its insides.
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "--follow-imports=silent", script]
    checked = subprocess.run([*command, "--cache-dir", tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
