"""The shipped recipes and fragments."""

import gzip
import json
import runpy
import subprocess
from pathlib import Path

import pytest

import trainkit
from tests.marks import quick_or_slow
from tests.support import LANGUAGE_MODEL, sentence_pairs, write_lines
from tests.tuning import write_published, write_rows
from trainkit.api.init import numbers_corpus, spell, templates
from trainkit.config.loading.compose import shipped_fragments

ROOT = Path(__file__).parent.parent
SHORTENED = [
    "training={train_steps: 2, num_workers: 0, device: cpu}",
    "model.layers=1",
    "inference.max_length=5",
]


@pytest.fixture
def publisher(tmp_path):
    """Stands in for the publishers, with made-up text under their file names."""
    folder, pairs = tmp_path / "publisher", sentence_pairs(60, seed=1)
    write_lines(folder / "input.txt", [source for source, _ in pairs])
    write_lines(folder / "genome", [">made up", *["GATTACA" * 10] * 3])
    for part in ("train", "test"):
        rows = ({"question": ask, "answer": f"{say} 12345"} for ask, say in pairs * 2)
        write_rows(folder / f"{part}.jsonl", rows)
    for part in ("train", "val", "test_2016_flickr"):
        for side, language in ((0, "en"), (1, "de"), (1, "fr")):
            text = "".join(f"{pair[side]}\n" for pair in pairs)
            (folder / f"{part}.{language}.gz").write_bytes(gzip.compress(text.encode()))
    return folder


def fine_tune_each(folder):
    """A tiny model stands in for the published one."""
    write_published(folder / "base", max_position_embeddings=1024)
    keys = ["training={train_from: base, train_steps: 1, device: cpu}"]
    pairs = runpy.run_path("pairs.py")["main"]
    pairs.__globals__.update(LONGEST=3, QUESTIONS={"train": 8, "test": 4})
    pairs("base")
    for recipe in folder.glob("*.yaml"):
        assert trainkit.check(recipe, keys)["parameters"] > 0
        assert len(trainkit.preview(recipe, keys, count=1)["examples"]) == 1
        run = trainkit.train(recipe, keys).model_path
        assert len(list(trainkit.predict(run, ["red dog", "12"], max_length=5))) == 2
        fields = {"prompt": "question", "response": "answer"} if recipe.stem == "dpo" else None
        assert trainkit.evaluate(run, "data/gsm8k/test.jsonl", fields=fields)["perplexity"] > 1
        assert (trainkit.export(run, recipe.stem) / "model.safetensors").exists()


def reward_and_score(folder, capsys):
    write_published(folder / "base", max_position_embeddings=1024)
    keys = ["training={train_from: base, train_steps: 1, device: cpu}", "objective.max_completion_length=3"]
    run, score = trainkit.train("recipe.yaml", keys).model_path, runpy.run_path("score.py")["main"]
    score.__globals__.update(LONGEST=3)
    score(str(run))
    assert " of 200 replies" in capsys.readouterr().out


def post_train_the_translator():
    for recipe in ("student.yaml", "distill.yaml"):
        assert trainkit.train(recipe, SHORTENED).step == 2
    keys = [SHORTENED[0], SHORTENED[2], "objective.max_completion_length=5"]
    assert trainkit.train("grpo.yaml", keys).step == 2


def fine_tune_and_merge(text):
    for language in ("german", "french"):
        trainkit.train(f"{language}.yaml", SHORTENED)
    merged = trainkit.merge(config="merge.yaml", output="runs/merged")["output"]
    assert trainkit.evaluate(merged, text, text, src_prefix="<2fr>", max_length=5)["perplexity"] > 1


@pytest.mark.parametrize(
    "name",
    quick_or_slow(zip(sorted(set(templates()) - {"slurm"})), ("multi30k",), ("gsm8k",), ("shakespeare",)),
)
def test_each_shipped_recipe_works_through_each_command(
    tmp_path, monkeypatch, publisher, caplog, capsys, name
):
    recipe = trainkit.init(name, tmp_path / "my copy")
    monkeypatch.chdir(recipe.parent)
    monkeypatch.delenv("TRAINKIT_DATA", raising=False)
    if Path("fetch.py").exists():
        fetch = runpy.run_path("fetch.py")["main"]
        fetch.__globals__.update(SOURCE=publisher.as_uri(), REQUEST="genome")
        fetch()
    if name == "gsm8k":
        fine_tune_each(recipe.parent)
        return
    if name == "largest-number":
        reward_and_score(recipe.parent, capsys)
        return
    assert trainkit.check(recipe)["parameters"] > 0
    assert len(trainkit.preview(recipe, count=1)["examples"]) == 1
    assert trainkit.build_vocab(recipe)
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == []
    run = trainkit.train(recipe, SHORTENED).model_path
    tag = {"src_prefix": "<2de>"} if name == "two-languages" else {}
    assert len(list(trainkit.predict(run, ["red dog", "12"], **tag))) == 2
    text = write_lines(tmp_path / "text", ["red dog"])
    target = None if name in ("shakespeare", "genome") else text
    assert trainkit.evaluate(run, text, target, **tag)["perplexity"] > 1
    if name == "two-languages":
        fine_tune_and_merge(text)
    if name == "multi30k":
        post_train_the_translator()


@pytest.mark.parametrize("name", shipped_fragments())
def test_each_fragment_can_be_extended(project, caplog, name):
    write_lines(
        project.recipe_file,
        [f"extends: {name}", "data:", "  main: {path_src: train.src, path_tgt: train.tgt}"],
    )
    kind = shipped_fragments()[name].parent.name
    keys = ["training.world_size=64", "model.layers=4"] if kind == "layouts" else []
    if kind == "fine-tuning":
        write_published(project.folder / "base")
        keys = ["training.train_from=base", "data.main.valid_fraction=0.1"]
    if kind == "post-training":
        write_published(project.folder / "base")
        keys = [
            "training={train_from: base, learning_rate: 0.1, optim: sgd}",
            "data=",
            "data.main.path=train.src",
        ]
        keys += ["objective.rewards=chrf"] * (name == "grpo")
        keys += ["objective.teacher_model_name_or_path=base"] * name.startswith("distill")
    assert project.recipe(*keys, *(LANGUAGE_MODEL[1:2] if name.startswith("lm-") else ())).data
    assert caplog.records == []


def test_numbers_are_spelt_right_and_validation_is_unseen():
    spelt = ["zero", "nineteen", "forty", "one hundred one", "nine hundred thousand seventy three"]
    assert [spell(number) for number in (0, 19, 40, 101, 900073)] == spelt
    files = numbers_corpus()
    assert not set(files["valid.digits"].split()) & set(files["train.digits"].split())


@pytest.mark.slow
def test_the_quickstart_learns_its_task(tmp_path):
    shown = subprocess.run(
        [ROOT / "scripts" / "quickstart", tmp_path], check=True, capture_output=True, text=True
    )
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [row["accuracy"] for row in rows if row["event"] == "valid"][-1] >= 95
    found, wanted = (
        (tmp_path / name).read_text().splitlines() for name in ("valid.predicted", "valid.words")
    )
    exact = sum(one == other for one, other in zip(found, wanted, strict=True))
    assert exact >= 0.95 * len(wanted)
    assert f"{exact} of {len(wanted)} lines are exact" in shown.stdout
