"""Corpora at `hf://` addresses, from a stand-in for the hub."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

import trainkit
from tests.hub import TOKEN, forget_listings, serving
from tests.saving import PACKERS
from tests.support import sentence_pairs, write_lines
from trainkit.cli.predict import predict_files
from trainkit.config.loading.paths import files_named
from trainkit.data.corpus.sources import local_file, local_files
from trainkit.errors import UserError

SET = "hf://datasets/org/set"
REMOTE = (f"data.main.path_src={SET}/train.src", f"data.main.path_tgt={SET}/*.tgt.zst")
COLUMNS = ("data.main.path_src=hf://org/set{}/en", "data.main.path_tgt=hf://org/set{}/de")


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def publish(hub, tmp_path):
    def publish(files, revision="main"):
        folder = tmp_path / "published"
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return hub.add("datasets/org/set", folder, revision)

    return publish


def pair_files(project, stem="train"):
    source, target = ((project.folder / f"{stem}.{side}").read_bytes() for side in ("src", "tgt"))
    return {"train.src": source, "train.tgt.zst": PACKERS["zst"](target), "test.src": "unread"}


def contents(*addresses):
    return [path.read_text("utf-8") for path in local_files(addresses)]


@pytest.mark.parametrize(
    "pattern",
    ["a.txt", "*.txt", "d", "d/", "d/*", "d/**", "**/c*.txt", "d-2/?.txt", "é [1]", "é [1]/x y.txt"],
)
def test_an_address_names_the_files_that_the_same_path_does(hub, publish, tmp_path, pattern):
    names = ["a.txt", "b.txt", "d/c.txt", "d/e/c2.txt", "d/.hidden", "d-2/c.txt", "é [1]/x y.txt"]
    publish({name: name for name in names})
    expected = [path.read_text("utf-8") for path in files_named([f"{tmp_path}/published/{pattern}"])]
    assert contents(f"{SET}/{pattern}") == contents(f"{SET}/{pattern}") == expected
    assert hub.downloads == dict.fromkeys(expected, 1)


def test_revisions(hub, publish):
    revisions = {
        "main": "main",
        "v1.0": "v1.0",
        "refs/convert/parquet": "refs/convert/parquet",
        "a/b": "a%2Fb",
    }
    commits = {name: publish({"f": name}, name) for name in revisions}
    for name, written in revisions.items():
        assert contents(f"{SET}@{written}/f") == [name]
        asked = len(hub.requests)
        assert contents(f"{SET}@{commits[name]}/f", f"{SET}@{written}:{commits[name]}/*") == [name] * 2
        assert len(hub.requests) == asked


@pytest.mark.parametrize("cut", ["go_offline", "stop"])
def test_cached_files_need_no_hub_and_some_never_pass_for_all(hub, publish, cut):
    publish({"a1": "1", "a2": "2", "b": "3"})
    cached = local_files([f"{SET}/a*"])
    getattr(hub, cut)()
    assert local_files([f"{SET}/a*"]) == cached
    with pytest.raises(UserError, match="b is not in the hub cache"):
        local_files([f"{SET}/*"])
    forget_listings(hub.cache / "datasets--org--set")
    assert contents(f"{SET}/a1") == ["1"]
    with pytest.raises(UserError, match="not in the hub cache"):
        local_files([f"{SET}/*"])


def test_a_gated_data_set_is_answered_with_the_steps(hub, publish, monkeypatch):
    publish({"f": "text"})
    hub.gate("datasets/org/set")
    with pytest.raises(UserError, match=f"Accept its terms at {hub.url}/datasets/org/set.*hf auth login"):
        contents(f"{SET}/f")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert contents(f"{SET}/f") == ["text"]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/org/other/a", "no such data set"),
        (f"{SET}@v9/a", "no revision `v9`"),
        (f"{SET}/c", "matches no file; the data set has a, b"),
        (SET, "needs a file, a folder or a glob"),
        (f"{SET}/*", "matches 2 files"),
        ("hf://datasets/set", "write hf://datasets/ORG/NAME"),
        ("hf://org/set/a", "write hf://datasets/ORG/NAME"),
    ],
)
def test_each_failure_has_its_own_message(publish, address, message):
    publish({"a": "", "b": ""})
    with pytest.raises(UserError, match=message):
        local_file(address)


@pytest.mark.parametrize("revision", ["", pytest.param("v1", marks=pytest.mark.slow)])
def test_a_run_records_its_commit_and_keeps_it_when_the_data_set_moves_on(project, hub, publish, revision):
    remote = [each.replace(SET, f"{SET}@{revision}") for each in REMOTE] if revision else REMOTE
    commit = publish(pair_files(project), revision or "main")
    project.train(*remote, "training.train_steps=2")
    recorded = yaml.safe_load((project.run / "recipe.yaml").read_text())["data"]["main"]["path_src"]
    assert recorded == [f"{SET}@{revision}{':' * bool(revision)}{commit}/train.src"]
    publish(pair_files(project, "valid"), revision or "main")
    forget_listings(hub.cache / "datasets--org--set")
    shutil.rmtree(hub.cache)
    project.train(*remote)
    project.train("training.train_steps=2", run="local")
    project.train(run="local")
    project.assert_same_run("run", "local")
    fresh = trainkit.check(project.recipe_file, [*remote, "training.model_path=new"])
    assert fresh["corpora"]["main"]["lines"] == 20


def test_a_wrong_recipe_downloads_nothing(project, hub):
    with pytest.raises(UserError, match="seed"):
        project.train(*REMOTE, "seed=many")
    assert not hub.requests


def test_predict_and_evaluate(trained, publish, tmp_path):
    publish({name: (trained.folder / name).read_bytes() for name in ("valid.src", "valid.tgt")})
    scores = []
    for name, place in {"remote": SET, "local": trained.folder}.items():
        source, target = f"{place}/valid.src", f"{place}/valid.tgt"
        flags = {
            "model_path": str(trained.run),
            "src": source,
            "output": str(tmp_path / name),
            "beam_size": 1,
        }
        predict_files(None, [], flags, force=False)
        scores.append(trainkit.evaluate(trained.run, source, target, metrics=[]) | {"corpus": None})
    assert (tmp_path / "remote").read_text() == (tmp_path / "local").read_text()
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_processes_that_share_a_cache_download_each_file_once(hub, publish):
    publish({"a": "1", "b": "2"})
    hub.delay = 1.0
    code = f"from trainkit.data.corpus.sources import local_files; assert len(local_files(['{SET}/*'])) == 2"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [each.wait() for each in processes] == [0] * 3
    assert hub.downloads == {"a": 1, "b": 1}


@pytest.mark.slow
def test_two_ranks(project, hub, publish):
    publish(pair_files(project))
    project.train(*REMOTE, "training.world_size=2")
    assert hub.downloads == {"train.src": 1, "train.tgt.zst": 1}
    project.train("training.micro_batches_per_step=2", run="local")
    project.assert_same_curve("run", "local", tolerance=1e-4)


def with_card(*configs):
    rows = "\n".join(
        json.dumps({"de": target, "en": source}) for source, target in sentence_pairs(300, seed=1)
    )
    card = f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# A data set\n"
    return {"README.md": card, "data/train-0.jsonl": rows, "data/test-0.jsonl": '{"en": "a", "de": "b"}'}


SPLITS = [{"split": "test", "path": "data/test-*"}, {"split": "train", "path": "data/train-*"}]
OTHER = {"config_name": "other", "data_files": "data/test-0.jsonl"}


@pytest.mark.parametrize(
    ("config", "configs"),
    [
        ("", [{"config_name": "only", "data_files": SPLITS}]),
        ("", [OTHER, {"config_name": "default", "data_files": ["data/train-0.jsonl"]}]),
        ("/en-de", [OTHER | {"default": True}, {"config_name": "en-de", "data_files": SPLITS}]),
    ],
)
def test_eoles_columns_are_those_of_the_cards_training_split(project, publish, config, configs):
    publish(with_card(*configs))
    remote = trainkit.preview(project.recipe_file, [each.format(config) for each in COLUMNS])
    assert remote == trainkit.preview(project.recipe_file)


@pytest.mark.parametrize(
    "files",
    [{"train.jsonl": ""}, with_card(), with_card(OTHER, OTHER), with_card(OTHER | {"sep": "|"})],
    ids=["no card", "no configs", "no default", "options"],
)
def test_eoles_columns_without_such_a_card_get_the_mend(project, publish, files):
    publish(files)
    with pytest.raises(UserError, match=f"write `path: {SET}/FILES` with `fields: {{src: en, tgt: de}}`"):
        project.train(*(each.format("") for each in COLUMNS))


def test_a_blank_end_on_one_side_is_no_mismatch(project):
    expected, lines = trainkit.preview(project.recipe_file), project.lines("train.tgt")
    write_lines(project.folder / "train.tgt", [*lines, *[" "] * 300])
    assert trainkit.preview(project.recipe_file) == expected
    write_lines(project.folder / "train.tgt", [*lines[1:], "", ""])
    with pytest.raises(UserError, match=r"has 300 lines, but .* has 301"):
        trainkit.preview(project.recipe_file)
