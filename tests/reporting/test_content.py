"""What a report says, of real runs and of damaged ones."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import trainkit
from tests.reporting.support import figures_in, rank_row, train_row, valid_row, write_run
from tests.support import sentence_pairs, write_lines
from trainkit.errors import UserError
from trainkit.reporting import page as page_module
from trainkit.reporting.run import BUCKETS, Best, Series, open_runs


def opened(folder):
    return open_runs([folder])[0]


def tables_of(folder):
    return {table.title: table.rows for table in page_module.details(opened(folder))}


def test_a_resumed_run_is_told_as_it_was_trained(project):
    project.write_pairs("more", [*sentence_pairs(9, seed=3), ("red " * 30, "rot")])
    keys = (
        "data.more={path_src: more.src, path_tgt: more.tgt, weight: 3}",
        "training={valid_steps: 2, context_length: 12, bucket_size: 40, early_stopping_criteria: accuracy}",
        "inference={max_length: 3, beam_size: 1}",
    )
    project.train(*keys, "training.train_steps=2")
    result = project.train(*keys)
    plotted = figures_in(trainkit.report(project.run))
    for event, key in (("train", "loss"), ("train", "grad_norm"), ("valid", "perplexity")):
        assert plotted[key][0]["x"] == [2, 4, 6]
        assert plotted[key][0]["y"] == pytest.approx([row[key] for row in project.rows(event)], rel=1e-5)
    assert plotted["accuracy"][-1]["x"] == [result.best_step] and "bleu" not in plotted

    shown = tables_of(project.run)
    dropped = json.loads((project.run / "step_6" / "manifest.json").read_text())["progress"]["dropped"]
    assert shown["Data mix"][0] == ["main", "training", "1", "25.0%", "300", "none"]
    assert shown["Data mix"][2][2:] == ["3", "75.0%", "10", f"overlong {dropped['more']['overlong']}"]
    assert [row[1:] for row in shown["Restarts"]] == [["2", "2"]]
    latest = project.rows("samples")[-1]["samples"]
    assert shown["Samples of valid, at step 6"] == [list(each.values()) for each in latest]

    from_the_manifest = opened(project.run).best()
    for step in project.steps():
        shutil.rmtree(project.run / f"step_{step}")
    assert opened(project.run).best() == from_the_manifest


@pytest.mark.parametrize(("criterion", "best"), [("ter", Best(2, "ter", 10)), ("bleu", Best(1, "bleu", 30))])
def test_without_a_checkpoint_the_judging_set_gives_the_best_step(tmp_path, criterion, best):
    rows = [
        *(valid_row(1, ter=30, bleu=30), valid_row(1, "valid_b", ter=1, bleu=1)),
        *(valid_row(2, ter=10, bleu=None), valid_row(2, "valid_b", ter=2, bleu=99)),
        valid_row(3, ter=10, bleu=30),
    ]
    assert opened(write_run(tmp_path, rows, training={"early_stopping_criteria": criterion})).best() == best


def test_speed_is_all_tokens_over_all_time(tmp_path):
    rows = [train_row(1, tokens_per_second=100), train_row(2, tokens_per_second=25), train_row(3, tokens=0)]
    summary = page_module.summary(opened(write_run(tmp_path, rows)))
    figures = [summary[key] for key in ("Tokens", "Time in steps", "Tokens per second")]
    assert figures == ["200", "5.0 s", "40"]


def test_a_run_that_is_still_going_is_read_and_left_as_it_is(tmp_path, caplog):
    run = write_run(
        tmp_path / "run", [train_row(1), {"event": "of a later version", "step": 9}, train_row(2)]
    )
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"event": "train", "step": 3, "loss": 1.')
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert figures_in(trainkit.report(run, tmp_path / "page.html"))["loss"][0]["x"] == [1, 2]
    assert opened(run).last_step == 2 and caplog.records == []
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_run_that_has_no_rows_yet_has_a_page(project):
    project.train("training.train_steps=1", "data.valid=")
    shutil.rmtree(project.run / "step_1")
    (project.run / "metrics.jsonl").unlink()
    text = trainkit.report("run").read_text("utf-8")
    assert "nothing to plot yet" in text and "hidden_size: 32" in text


def test_figures_that_are_not_finite_are_marked(tmp_path):
    losses = [2.0, None, float("nan"), 90.0, float("inf")]
    run = write_run(tmp_path, [train_row(step, loss=each) for step, each in enumerate(losses, start=1)])
    line, crosses = figures_in(trainkit.report(run, tmp_path / "page.html"))["loss"]
    assert (line["x"], line["y"], crosses["x"]) == ([1, 4], [2, 90], [2, 3, 5])
    assert page_module.summary(opened(run))["Last loss"] == "not finite"


@pytest.mark.parametrize(
    "line",
    [
        "\0\0\0",
        "[1]",
        '{"step": 2}',
        json.dumps(train_row(2, loss="1,5")),
        json.dumps(train_row(2) | {"step": None}),
        json.dumps(train_row(2, tokens=10**400)),
        json.dumps(valid_row(2, corpus=7)),
        '{"event": "samples", "step": 2, "corpus": "valid", "samples": 3}',
    ],
    ids=range(8),
)
def test_a_damaged_line_is_left_out_and_named(tmp_path, caplog, line):
    run = write_run(tmp_path, [])
    write_lines(run / "metrics.jsonl", [json.dumps(train_row(1)), line, json.dumps(train_row(3))])
    page = trainkit.report(run, tmp_path / "page.html")
    assert figures_in(page)["loss"][0]["x"] == [1, 3]
    assert "metrics.jsonl:2: damaged" in caplog.text and "The first is line 2." in page.read_text("utf-8")


def test_metrics_that_an_editor_has_saved_are_read_or_refused(tmp_path):
    metrics, text = write_run(tmp_path, []) / "metrics.jsonl", json.dumps(train_row(1)) + "\r\n\r\n"
    metrics.write_bytes(text.encode("utf-8-sig"))
    assert len(opened(tmp_path).history.training) == 1
    for content in (text.encode("utf-16"), 2 * text.replace("\n", "").encode()):
        metrics.write_bytes(content)
        with pytest.raises(UserError, match="one JSON object per line, in UTF-8"):
            opened(tmp_path)


def test_the_tables_of_ranks_are_of_the_last_job(tmp_path):
    rows = [*(rank_row(4, rank) for rank in range(3)), rank_row(8, 1, "b"), rank_row(8, 0, "a")]
    rows += [
        {"event": "profile", "step": 8, "rank": 0, "steps": 4, "seconds": {"forward": 0.5, "backward": 1}}
    ]
    shown = tables_of(write_run(tmp_path, rows))
    assert [row[:3] for row in shown["Ranks, at step 8"]] == [["0", "a", "3.0 MiB"], ["1", "b", "3.0 MiB"]]
    assert shown["A step's time by phase, at step 8"] == [["0", "125.0 ms", "250.0 ms"]]


def test_runs_are_named_apart_and_their_recipes_compared(tmp_path):
    recipes = {"a": {"seed": 1, "dropout": [0.1]}, "b": {"seed": 1}, "c": {"seed": 2, "dropout": [0.1]}}
    folders = [
        write_run(
            tmp_path / name / "run", [train_row(1)], training={"model_path": name, "optim": "sgd", **own}
        )
        for name, own in recipes.items()
    ]
    table = page_module.differences(open_runs(folders))
    assert table.columns == ["Key", "a/run", "b/run", "c/run"]
    assert table.rows == [["training.seed", "1", "1", "2"], ["training.dropout", "[0.1]", "(unset)", "[0.1]"]]


def test_thinning_keeps_each_lone_spike_and_dip():
    steps, values = np.arange(1e6), np.random.default_rng(0).uniform(1, 2, 10**6)
    odd = np.arange(17, 10**6, 3331)
    values[odd] = np.where(odd % 2, 50 + odd, -odd)
    values[odd + 1] = values[500_000:510_000:2] = np.nan
    series = Series(steps, values)
    kept = series.finite().extremes()
    assert len(kept) <= 2 * BUCKETS + 2 and (np.diff(kept.steps) > 0).all()
    assert {0, 10**6 - 1, *odd[np.isfinite(values[odd])]} <= set(kept.steps)
    assert np.array_equal(kept.values, values[kept.steps.astype(int)])
    assert np.abs(series.finite().medians().values - 1.5).max() < 0.1
    assert len(series.failures()) <= BUCKETS and {18, odd[-1] + 1} <= set(series.failures().steps)


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_a_long_run_gives_a_small_page_with_its_spike(tmp_path, count):
    rows = (train_row(step, grad_norm=400.0 if step == 12_345 else 1.0) for step in range(1, count + 1))
    plotted = figures_in(trainkit.report(write_run(tmp_path, rows), tmp_path / "page.html"))
    assert max(len(trace["x"]) for traces in plotted.values() for trace in traces) <= 2 * BUCKETS + 2
    extremes = plotted["grad_norm"][0]
    assert extremes["y"][extremes["x"].index(12_345)] == 400


@pytest.mark.parametrize(
    ("runs", "output", "message"),
    [
        ([], "page.html", "no run is named"),
        (["absent"], "page.html", "absent does not exist"),
        (["."], "page.html", "holds no metrics.jsonl; name a run folder, such as run"),
        (["run/metrics.jsonl"], "page.html", "is a file; name a run folder, such as run"),
        (["run", "run/../run"], "page.html", "named twice"),
        (["run"], "run/metrics.jsonl", "ends in .html"),
    ],
)
def test_wrong_arguments_are_refused_even_with_force(tmp_path, monkeypatch, runs, output, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", [train_row(1)])
    with pytest.raises(UserError, match=message):
        trainkit.report(runs, output, force=True)
    assert not (tmp_path / "page.html").exists()


def test_the_command_needs_no_torch_and_replaces_a_page_only_with_force(tmp_path):
    def report(*flags):
        command = [sys.executable, "-X", "importtime", "-m", "trainkit", "report", "run", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    write_run(tmp_path / "run", [train_row(1)])
    page = write_lines(tmp_path / "report.html", ["mine"])
    assert report().returncode == 2 and page.read_text() == "mine\n"
    done = report("--force")
    assert (done.returncode, done.stdout) == (0, "report.html\n") and "torch" not in done.stderr
    assert figures_in(page)["loss"][0]["y"] == [2]


def test_the_experts_loads_are_drawn_against_an_even_share(tmp_path):
    layers = ["decoder.layers.0", "decoder.layers.2"]
    loads = {"event": "experts", "layers": layers, "shares": [[0.5, 0.25, 0.25, 0.0], [0.25] * 4]}
    rows = [train_row(1, aux_loss=2.5, max_expert_load=2.0), loads | {"step": 1}]
    broken = loads | {"step": 2, "shares": [[]]}
    runs = [write_run(tmp_path / "dense", [train_row(1)]), write_run(tmp_path / "sparse", [*rows, broken])]
    plotted = figures_in(trainkit.report(runs, tmp_path / "report.html"))
    assert [each["y"] for each in plotted["aux_loss"]] == [[2.5]] and "experts-1" not in plotted
    (heat_map,) = plotted["experts-2"]
    assert heat_map["y"] == ["decoder 0", "decoder 2"] and heat_map["customdata"] == [[2, 1, 1, 0], [1] * 4]
