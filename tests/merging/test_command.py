"""The command: flags, extraction, search, and what keeps inputs and outputs safe."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trainkit
from tests.merging.support import (
    assert_close,
    assert_refused,
    edit_json,
    edit_tensors,
    merge_file,
    tensors_of,
    write_models,
)
from tests.tuning import IN_FULL, assert_same_logits, our_logits, their_logits
from trainkit.cli.main import run
from trainkit.formats.tensor_files import TensorFiles
from trainkit.merging import extraction
from trainkit.merging.methods import METHODS
from trainkit.merging.prepare import SearchVariable, search

UP = "model.layers.1.mlp.up_proj.weight"
UP_KEY = UP.replace(".", "__")


@pytest.fixture
def merge(capsys):
    def call(arguments):
        return run(["merge", *arguments.split()]), *capsys.readouterr()

    return call


def test_flags_say_the_usual_cases(models, merge):
    base, a, b = map(tensors_of, ("base", "a", "b"))
    assert merge("a b --method linear --weights 1,3 -o one")[:2] == (0, "one\n")
    assert_close(tensors_of("one")[UP], a[UP].lerp(b[UP], 0.75))
    merge("a b --method slerp --t 0 -o two")
    assert_close(tensors_of("two"), a)
    merge("base a b --base base --method task_arithmetic --weights 1,-1 -p lambda=2 --no-normalize -o three")
    assert_close(tensors_of("three")[UP], base[UP] + 2 * (a[UP] - b[UP]))


def test_a_dry_run_shows_each_tensor_and_writes_nothing(models, merge):
    status, shown, _ = merge("a b --base base --method ties --density 0.5,0.25 -o out --dry-run")
    heading = f"{UP} [128, 64] float32: ties, normalize true, lambda 1, rescale false"
    lines = "  base base\n  from a, weight 1, density 0.5\n  from b, weight 1, density 0.25\n"
    assert status == 0 and f"{heading}\n{lines}" in shown and not Path("out").exists()
    listed = json.loads(merge("a b --dry-run --json")[1])["tensors"]
    assert {each["name"] for each in listed} == set(tensors_of("a"))


SLIPS = {
    "-o out": "name the models",
    "a b": "--output",
    "a b -o out --weights 1,-1": "the weights 1, -1 sum to zero",
    "a b base -o out --weights 0.1,0.2,-0.3": "sum to zero",
    "a b -o out --base base --method ties --weights 1,-1": "sum to zero",
    "a b -o out --weights 1,2,3": "3 value(s) for 2 model(s)",
    "a b -o out --weights 1": "1 value(s) for 2 model(s)",
    "a b -o out --weights 1,x": "`x` is not a finite number",
    "a b -o out --density 0.5": "density has no effect in linear",
    "a b -o out --method karcher --weights 1,2": "weight has no effect in karcher",
    "a b -o out --seed 3": "the seed has no effect",
    "a b -o out --base base": "linear has no base",
    "a b -o out --method ties": "name it with --base",
    "a b -o out --method soup": "is not a merge method",
    "a b -o out -p lambda": "as in --parameter lambda=0.8",
    "a b -o out --dtype int4": "is not a dtype",
    "a b -o out --device tpu": "is not a device",
    "a b -o out --src x": "src has no effect without --search",
    "a b -o out --search": "needs validation data",
    "a b -o out --search --src x --method karcher": "--search needs a weight",
    "a -o out --last 2": "is not a run folder",
    "a -o out --extract-lora 4": "the --base that it was trained from",
    "a -o out --extract-lora 4 --base a": "there is no adapter",
    "a -o out --extract-lora 4 --base b --method ties": "method has no effect with --extract-lora",
    "a -c m.yaml -o out": "has no effect with -c",
    "-c m.yaml -o out": "m.yaml: cannot read",
    "a b -o out --method slerp --weights 1,2": "weight has no effect in slerp",
    "a b -o out --method karcher -p max_iter=2.5": "must be a whole number",
    "a b -o base --force --search --src base/valid.txt": "holds an input",
    "a b -o a --force": "holds an input",
    "a b -o a/out": "lies within them",
    "a b -o . --force": "holds an input",
    "a b -o base": "pass --force",
}


@pytest.mark.parametrize("arguments", SLIPS)
def test_a_slip_on_the_command_line_is_named(models, merge, arguments):
    before = sorted(Path().rglob("*"))
    status, _, errors = merge(arguments)
    assert status == 2 and SLIPS[arguments] in errors
    assert sorted(Path().rglob("*")) == before


FAULTS = {
    r"up_proj.weight is \[128, 64\] in a but \[5, 64\] in b": lambda: edit_tensors(
        "b", **{UP_KEY: torch.ones(5, 64)}
    ),
    "b has no tensor model.layers.1.mlp.up_proj": lambda: edit_tensors("b", **{UP_KEY: None}),
    "b has no tensor lm_head.weight": lambda: edit_tensors("b", lm_head__weight=None),
    "a has 3 and b has 2 layers": lambda: write_models("b"),
    "b is quantized": lambda: edit_json("b/config.json", quantization_config={"quant_method": "awq"}),
    "stored as torch.float8": lambda: edit_tensors(
        "b", **{UP_KEY: torch.ones(128, 64).to(torch.float8_e4m3fn)}
    ),
    "b: .*up_proj.weight holds NaN": lambda: edit_tensors("b", **{UP_KEY: torch.full((128, 64), torch.nan)}),
    "too large for float16": lambda: edit_tensors("b", **{UP_KEY: torch.full((128, 64), 1e6)}),
    "cannot read these weights": lambda: Path("b/model.safetensors").write_bytes(bytes(4)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_models_that_cannot_be_merged_are_refused_with_the_cause(models, message):
    FAULTS[message]()
    threads = threading.active_count()
    assert_refused(message, trainkit.merge, ["a", "b"], "out", dtype="fp16")
    assert threading.active_count() == threads


def test_too_little_disk_is_found_before_writing(models, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert_refused("not enough disk space: .* 1 MB are free", trainkit.merge, ["a", "b"], "out")


def test_force_replaces_a_whole_earlier_output_and_nothing_else(models):
    write_models("out", shard_size="100KB")
    for _ in range(2):
        trainkit.merge(["a", "b"], "out", force=True)
    assert [each.name for each in Path("out").glob("model*")] == ["model.safetensors"]
    with pytest.raises(trainkit.UserError, match="holds an input"):
        trainkit.merge(config="out/merge.yaml", output="out", force=True)
    for name in ("scores.json", "notes.txt", "notes.md", "data.bin"):
        Path("out", name).touch()
        with pytest.raises(trainkit.UserError, match=name):
            trainkit.merge(["a", "b"], "out", force=True)


KILLED = f"""
import os, sys
from trainkit.cli.main import main
from trainkit.formats.tensor_files import TensorFiles
mapped, number = TensorFiles.mapped, int(sys.argv.pop())
def fatal(self, name):
    if name == {UP!r} and "/a/" in str(self.path):
        os.kill(os.getpid(), number)
    return mapped(self, name)
TensorFiles.mapped = fatal
main()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_merge_killed_midway_leaves_nothing_that_opens(models, caplog, number):
    command = [sys.executable, "-c", KILLED, "merge", "a", "b", "-o", "out", str(int(number))]
    status, drafts = subprocess.run(command, capture_output=True).returncode, list(Path().glob(".out*"))
    assert (status, len(drafts)) == ((-9, 1) if number == signal.SIGKILL else (130, 0))
    assert not Path("out").exists()
    assert all([each.name for each in draft.iterdir()] == ["model.safetensors"] for draft in drafts)
    trainkit.merge(["a", "b"], "out")
    assert ("was killed" in caplog.text) == bool(drafts)


def test_only_a_few_tensors_are_held_at_a_time(models, monkeypatch):
    mapped, read, most = TensorFiles.mapped, [], []

    def watched(self, name):
        read.append(weakref.ref(tensor := mapped(self, name)))
        most.append(sum(each() is not None for each in read))
        return tensor

    monkeypatch.setattr(TensorFiles, "mapped", watched)
    trainkit.merge(["a", "b"], "out", method="ties", base="base", density=0.5)
    assert len(read) == 3 * 30 and max(most) <= 3 * 3


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_extracted_adapter_of_enough_rank_gives_the_model_in_peft(make_tuning, family):
    tuning = make_tuning(family)
    tuning.train("training.modules_to_save=[embed_tokens]", "added_tokens=[<tool>]")
    tuning.export("tuned")
    report = trainkit.merge("tuned", "out", base="base", extract_lora=4)
    assert report["layout"] == "peft" and report["kept"] == pytest.approx(1, abs=1e-5)
    assert_same_logits(their_logits(tuning.in_peft("out", tuning.tokens + 1)), our_logits("run"))
    assert_same_logits(our_logits("out"), our_logits("run"))


@pytest.mark.parametrize("exact_width", [1024, 0])
def test_a_lower_rank_is_the_nearest_one(tuning, monkeypatch, exact_width):
    monkeypatch.setattr(extraction, "_EXACT_WIDTH", exact_width)
    tuning.train(IN_FULL)
    tuning.export("tuned")
    kept = trainkit.merge("run", "out", base="base", extract_lora=3)["kept"]
    trainkit.export("out", "folded")
    base, tuned, folded = map(tensors_of, ("base", "tuned", "folded"))
    energies = [np.linalg.svd(tuned[name] - base[name]).S ** 2 for name in base if "_proj" in name]
    lost = sum(float((tuned[name] - folded[name]).square().sum()) for name in base)
    assert lost == pytest.approx(sum(each[3:].sum() for each in energies), rel=1e-3)
    assert kept == pytest.approx(1 - lost / sum(each.sum() for each in energies), abs=1e-3)


def test_between_two_steps_of_a_run_the_adapter_is_trainkit_s(project):
    project.train("training.save_checkpoint_steps=3")
    assert trainkit.merge("run", "out", base="run/step_3", extract_lora=99)["layout"] == "trainkit"
    assert_same_logits(our_logits("out"), our_logits("run"))


def test_the_search_nears_a_known_minimum_within_its_budget_and_bounds():
    variables = [SearchVariable((), "weight", 1, -9, 9), SearchVariable((), "density", 1, 0, 1)]

    def loss_of(point):
        return None if point[1] < 0.3 else (point[0] - 1.7) ** 2 + (point[1] - 0.45) ** 2

    assert len(search(variables, loss_of, 5)) == 5
    losses = search(variables, loss_of, 60)
    assert min(losses, key=losses.get) == pytest.approx((1.7, 0.45), abs=0.03)
    assert all(0.3 <= density <= 1 for _, density in losses)


def test_the_search_writes_the_merge_of_least_validation_loss(trained, here):
    trained.train("training.train_steps=1", run=Path("untrained").absolute())
    data = {"src": trained.folder / "valid.src", "tgt": trained.folder / "valid.tgt"}
    trials = trainkit.merge([trained.run, "untrained"], "out", search=True, budget=5, **data)["trials"]
    best = min(trials, key=lambda each: each["loss"])
    assert len(trials) == 5 and best["loss"] < trials[0]["loss"]
    assert trainkit.evaluate("out", **data, metrics=[])["nll"] == pytest.approx(best["loss"])
    trainkit.merge(config="out/merge.yaml", output="again")
    assert_close(tensors_of("again"), tensors_of("out"), 0)
    assert not list(Path().glob(".out*"))


@pytest.mark.parametrize(
    ("flags", "moves"),
    [
        ("a --base base --method ties", False),
        ("a --method linear", False),
        ("a --base base --method ties --no-normalize", True),
        ("a --base base --method task_arithmetic", True),
        ("a b --method linear", True),
    ],
)
def test_the_search_spends_no_trial_on_a_weight_that_divides_itself(models, merge, flags, moves):
    Path("text").write_text("a few words\n")
    trials = json.loads(merge(f"{flags} --search --src text --budget 3 --json -o out")[1])["trials"]
    assert (len({each["weight of a"] for each in trials}) > 1) == moves
    assert len({each["loss"] for each in trials}) == len(trials)


def test_the_help_names_every_method(merge):
    assert METHODS.keys() <= set(re.findall(r"\w+", merge("--help")[1]))


@pytest.mark.parametrize(
    "command", ["predict a --src", "evaluate a --src", "quantize a --method rtn -o x --eval"]
)
def test_a_command_suggests_the_flag_for_columns_and_not_the_recipes_key(models, capsys, command):
    Path("rows.csv").write_text("the question,answer\nsome,words\n")
    assert run([*command.split(), "rows.csv"]) == 2
    suggested = capsys.readouterr().err.split("`")[-2]
    assert suggested == '--fields prompt="the question",response=answer'
    assert run([*command.split(), "rows.csv", *shlex.split(suggested)]) == 0


def test_the_base_takes_no_weight_however_its_folder_is_spelt(models, merge):
    assert merge("./base/ a b --base base --method task_arithmetic --weights 1,0 -o out")[0] == 0
    assert_close(tensors_of("out"), tensors_of("a"))


@pytest.mark.parametrize("arguments", ["links b", "links --base base --extract-lora 2"])
def test_force_spares_the_files_that_an_input_links_to(models, merge, arguments):
    Path("links").mkdir()
    for file in Path("a").iterdir():
        Path("links", file.name).symlink_to(file.resolve())
    assert "holds an input" in merge(f"{arguments} -o a --force")[2]


def test_an_extraction_needs_room(models, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda place: SimpleNamespace(free=1000))
    assert_refused("not enough disk space", trainkit.merge, "a", "out", base="base", extract_lora=2)


MEAN = "merge_method: linear\nmodels: [{model: a}, {model: b}]\n"


@pytest.mark.parametrize("weight", ["1,5", "[{filter: mlp, value: 1,5}, {value: 1}]"])
def test_a_decimal_comma_is_not_read_as_a_whole_number(models, weight):
    assert_refused("recipe.yml:3.*with a point", merge_file, MEAN + f"parameters: {{weight: {weight}}}")


def test_a_filter_behind_a_wider_rule_gets_a_notice(models, merge):
    Path("m.yml").write_text(MEAN + "parameters: {weight: [{value: 1}, {filter: mlp, value: 2}]}")
    assert "`mlp` has no effect" in merge("-c m.yml --dry-run")[2]


def test_the_tokenizer_flag_keeps_the_rest_of_the_files_section(models):
    text = MEAN + "parameters: {weight: 1}\ntokenizer: {source: a, pad_to_multiple_of: 64}"
    recipe = merge_file(text, tokenizer="union", dry_run=True)["recipe"]
    assert recipe["tokenizer"] == {"source": "union", "pad_to_multiple_of": 64}
