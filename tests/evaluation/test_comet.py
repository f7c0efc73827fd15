"""COMET and corpus functions in `score`, `evaluate` and validation, with a stand-in for `comet-score`."""

import json
import sys
from pathlib import Path
from statistics import fmean

import pytest
import sacrebleu

import trainkit
from tests.ranks import train_on
from tests.support import LANGUAGE_MODEL, sentence_pairs, write_lines
from trainkit.cli.main import run
from trainkit.config.sections.metrics import Comet
from trainkit.errors import RewardError, UserError
from trainkit.scorers.comet import segment_scores

# It has the flags and the JSON of unbabel-comet 2.2.7.
STAND_IN = """
import argparse, json, os, signal, sys

parser = argparse.ArgumentParser()
for flag in ("-s", "-r", "--model", "--batch_size", "--gpus", "--to_json"):
    parser.add_argument(flag)
parser.add_argument("-t", nargs="+")
parser.add_argument("--quiet", action="store_true")
parser.add_argument("--only_system", action="store_true")
flags = parser.parse_args()
read = lambda name: [line.strip() for line in open(name, encoding="utf-8")]
with open("calls.jsonl", "a") as file:
    print(json.dumps(vars(flags) | {"rank": os.environ.get("RANK")}), file=file)
if flags.model == "a/gated" or (os.path.exists("broken") and len(read(flags.s)) > 1):
    sys.exit(f"Traceback\\nKeyError: Model '{flags.model}' not supported by COMET.")
if flags.model == "a/endless":
    signal.pause()
others = read(flags.r or flags.s)
scale = float("nan") if flags.model == "a/overflowing" else 1
scores = {
    name: [{"COMET": scale * len(a) / (1 + len(b))} for a, b in zip(read(name), others)] for name in flags.t
}
json.dump(scores, open(flags.to_json, "w"))
"""
FUNCTIONS = """
import sacrebleu

whole = lambda hypotheses, references: sacrebleu.corpus_chrf(hypotheses, [references]).score
total = lambda hypotheses, sources: sum(lines(hypotheses, sources)) / len(sources)
lines = lambda hypotheses, sources: [len(a) / (1 + len(b)) for a, b in zip(hypotheses, sources)]
short = lambda hypotheses: [1.0]
greedy = lambda hypotheses, refs: 1
fails = lambda hypotheses: 1 / 0
"""
SOURCES, REFERENCES = map(list, zip(*sentence_pairs(20, seed=2), strict=True))
HALVES = [each[: len(each) // 2] for each in REFERENCES]


@pytest.fixture(autouse=True)
def files(project, monkeypatch):
    program = write_lines(project.folder / "bin" / "comet-score", [f"#!{sys.executable} -S", STAND_IN])
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    write_lines(project.folder / "halves", HALVES)
    write_lines(project.folder / "mine.py", [FUNCTIONS])


def calls():
    return [json.loads(each) for each in Path("calls.jsonl").read_text().splitlines()]


def ratio(outputs, others):
    return pytest.approx(fmean(len(a.strip()) / (1 + len(b)) for a, b in zip(outputs, others, strict=True)))


def test_one_start_scores_all_systems_and_they_are_tested_by_their_lines(capfd, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    command = (
        "score --src valid.src --ref valid.tgt --hyp halves --hyp halves --hyp valid.tgt --metrics COMET"
    )
    assert run([*command.split(), "--json", "--comet-batch-size", "4", "--comet-device", "cuda"]) == 0
    found = json.loads(capfd.readouterr().out)
    first, same, better = (each["comet"] for each in found["systems"])
    assert first["score"] == ratio(HALVES, REFERENCES) and better["score"] == ratio(REFERENCES, REFERENCES)
    assert same["p_value"] == 1 and better["p_value"] < 0.01 and 0 < first["ci"] < 0.1
    assert found["signatures"] == {"comet": "nrefs:1|bs:1000|seed:12345|model:Unbabel/wmt22-comet-da"}
    [call] = calls()
    assert (call["batch_size"], call["gpus"], call["rank"]) == ("4", "1", None)


def test_a_reference_free_model_in_a_folder_needs_no_references_and_a_cr_ends_no_line(project, capfd):
    checkpoint = write_lines(project.folder / "qe" / "checkpoints" / "model.ckpt", [])
    write_lines(project.folder / "own", outputs := ["a\rb", "", *HALVES[2:]])
    command = "score --src valid.src --hyp own --metrics comet-kiwi --comet-model qe"
    assert run(command.split()) == 0
    assert f" {ratio(outputs, SOURCES).expected:.4f}\n" in capfd.readouterr().out
    assert [(each["r"], each["model"], each["gpus"]) for each in calls()] == [(None, str(checkpoint), "0")]


def test_a_program_in_the_working_directory_runs_only_if_its_path_is_given():
    Path("bin/comet-score").rename("comet-score")
    files = {"ref": "valid.tgt", "hyp": "halves", "src": "valid.src", "metrics": ["comet"]}
    assert trainkit.score(**files, comet_program="./comet-score")["lines"] == 20
    with pytest.raises(UserError, match="pip install unbabel-comet"):
        trainkit.score(**files)


def test_a_function_of_the_corpus_is_resampled_as_the_mean_of_its_lines_is():
    metrics = ["mine.py:total", "mine.py:lines"]
    for system in trainkit.score(None, ["halves", "valid.tgt"], src="valid.src", metrics=metrics)["systems"]:
        assert system["total"] == pytest.approx(system["lines"]) and system["total"]["ci"] > 0
    [system] = trainkit.score("valid.tgt", "halves", metrics=["mine.py:whole", "chrf"])["systems"]
    assert system["whole"] == system["chrf"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"comet_program": "absent"}, UserError, "pip install unbabel-comet"),
        ({"comet_model": "absent.ckpt"}, UserError, "no COMET checkpoint"),
        ({"comet_model": "a/gated"}, RewardError, "status 1.*not supported by COMET.*HF_TOKEN"),
        ({"comet_model": "a/overflowing"}, RewardError, "did not give each line a finite score"),
        ({"comet_model": "a/b", "metrics": ["comet", "xcomet"]}, UserError, "two metrics"),
        ({"comet_device": "tpu"}, UserError, "cpu or cuda"),
        ({"comet_batch_size": 8, "metrics": ["bleu"]}, UserError, "--comet-batch-size has no effect"),
        ({"src": None}, UserError, "name them with --src"),
        ({"ref": None}, UserError, "name them with --ref"),
        ({"ref": ["valid.tgt", "halves"]}, UserError, "takes one reference"),
        ({"metrics": ["mine.py:greedy"]}, UserError, "takes `refs`, but gets only"),
        ({"metrics": ["mine.py:short"]}, RewardError, "one for each of the 20 lines"),
        ({"metrics": ["mine.py:fails"]}, RewardError, r"ZeroDivisionError.*\(line 9\)"),
    ],
)
def test_what_cannot_be_scored_is_explained(options, error, message):
    given = {"ref": "valid.tgt", "hyp": "halves", "src": "valid.src", "metrics": ["comet"]}
    with pytest.raises(error, match=message):
        trainkit.score(**given | options)


def test_a_request_to_stop_ends_the_program():
    with pytest.raises(RewardError, match="status -9"):
        segment_scores(Comet("comet", "a/endless"), ["a"], [["b"]], ["c"], Path("calls.jsonl").exists)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), LANGUAGE_MODEL[:1]], ids=["translation", "language model"])
def test_validation_and_evaluate_score_the_outputs_and_a_model_names_no_program(project, keys):
    own = Path("bin/comet-score").rename("bin/own")
    metrics = ["comet", "comet-kiwi", "mine.py:whole"]
    keys = (*keys, f"valid_metrics={metrics}", f"comet_program={own}", "scoring_debug=true")
    project.train(*keys, "inference={max_length: 6, min_length: 2}")
    [row], outputs = project.rows("valid"), project.lines("run/validation/step_6/valid.pred")
    assert row["comet"] == ratio(outputs, REFERENCES) and row["comet-kiwi"] == ratio(outputs, SOURCES)
    assert row["whole"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [REFERENCES]).score)
    found = trainkit.evaluate("run", "valid.src", "valid.tgt", metrics=metrics, comet_program=own)
    assert [found[key] for key in ("comet", "whole")] == pytest.approx([row["comet"], row["whole"]])
    alone = trainkit.evaluate("run", "valid.src", metrics=["comet-kiwi"], comet_program=own)
    assert alone["comet-kiwi"] == pytest.approx(row["comet-kiwi"])
    with pytest.raises(UserError, match=r"against references|needs an answer"):
        trainkit.evaluate("run", "valid.src", metrics=["comet"], comet_program=own)
    with pytest.raises(UserError, match="`comet-score` is not one that can be found"):
        trainkit.evaluate("run", "valid.src", "valid.tgt", metrics=["comet"])


@pytest.mark.slow
def test_a_run_does_not_start_without_comet_and_is_saved_if_it_fails_later(project):
    keys = "training={early_stopping_criteria: COMET, valid_steps: 3}", "inference.max_length=6"
    with pytest.raises(UserError, match="pip install unbabel-comet"):
        trainkit.check(project.recipe_file, [*keys, "comet_program=absent"])
    with pytest.raises(UserError, match="could not download"):
        project.train(*keys, "comet_model=a/gated")
    assert project.steps() == []
    Path("broken").touch()
    with pytest.raises(RewardError, match="The run is saved at step 3"):
        project.train(*keys)
    Path("broken").unlink()
    project.train(*keys)
    project.train(*keys, run="unbroken")
    project.assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_only_one_of_the_ranks_runs_comet(project):
    train_on(2, project, "valid_metrics=COMET", "scoring_debug=true", "inference.max_length=6")
    [row], outputs = project.rows("valid"), project.lines("run/validation/step_6/valid.pred")
    assert row["comet"] == ratio(outputs, REFERENCES)
    assert len(calls()) == 2  # The trial, and the validation.


def test_a_recipes_comet_keys_are_checked(project, caplog):
    project.recipe("comet_device=cuda")
    assert "comet_device: has no effect" in caplog.text
    with pytest.raises(UserError, match="comet_model: is one model"):
        project.recipe("valid_metrics=[COMET, COMET-KIWI]", "comet_model=a/b")
    recipe = project.recipe("valid_metrics=mine.py:comet", "training.early_stopping_criteria=comet")
    assert recipe.metrics == {"comet": f"{project.folder}/mine.py:comet"}
