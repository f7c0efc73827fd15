import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.hub import TOKEN, forget_listings, serving
from trainkit.errors import UserError
from trainkit.hub import client
from trainkit.hub.models import fetch_model, is_hub_name

SMALL = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}
UNREAD = {"modeling.py", "onnx/config.json", "onnx/model.onnx", "consolidated.safetensors", "README.md"}
INDEX, SHARDS = "model.safetensors.index.json", {"a.safetensors", "b.safetensors"}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def publish(hub, tmp_path):
    def publish(files, revision="main", text="", shards=SHARDS):
        folder = tmp_path / "published"
        shutil.rmtree(folder, ignore_errors=True)
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            index = json.dumps({"weight_map": {shard: shard for shard in shards}})
            (folder / file).write_text(index if file.endswith("index.json") else file + text)
        return hub.add("org/model", folder, revision)

    return publish


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_names_are_told_by_their_spelling():
    names = ["gpt2", "org/Model-1.5B", "org/m@v1.0", "m@refs/pr/3", "org/m@" + "a" * 40]
    others = ["", "./m", "/m", "~/m", "a/b/c", "org/", "org/m@", "a b", "m@a/../b", "a--b", "m.git", "m\n"]
    assert [each for each in names + others if is_hub_name(each)] == names


@pytest.mark.parametrize(
    ("published", "index", "weights"),
    [
        ({"model.safetensors", "pytorch_model.bin", INDEX, *SHARDS}, set(), {"model.safetensors"}),
        ({INDEX, *SHARDS, "pytorch_model.bin"}, {INDEX}, SHARDS),
        ({"pytorch_model.bin"}, set(), {"pytorch_model.bin"}),
        ({"pytorch_model.bin.index.json", *SHARDS}, {"pytorch_model.bin.index.json"}, SHARDS),
    ],
)
def test_only_what_will_be_read_is_downloaded_and_once(hub, publish, published, index, weights, capfd):
    commit = publish(SMALL | UNREAD | published)
    model = fetch_model("org/model", weights=False)
    assert (model.repository, model.commit, files_in(model.folder)) == ("org/model", commit, SMALL | index)
    assert fetch_model(f"org/model@{commit}", weights=True) == model == fetch_model("org/model", weights=True)
    assert hub.downloads == dict.fromkeys(SMALL | index | weights, 1)
    assert capfd.readouterr() == ("", "")


def test_an_adapter_comes_with_its_weights(publish):
    publish({"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "training_args.bin"})
    folder = fetch_model("org/model", weights=True).folder
    assert files_in(folder) == {"adapter_config.json", "adapter_model.safetensors"}


def test_a_branch_follows_the_hub_and_a_commit_stays(hub, publish):
    first = publish(SMALL | {"model.safetensors"}, text="1")
    fetch_model("org/model", weights=True)
    second, tagged = publish(SMALL, text="2"), publish(SMALL, revision="refs/pr/1", text="3")
    assert fetch_model("org/model", weights=False).commit == second
    assert fetch_model("org/model@refs/pr/1", weights=False).commit == tagged
    hub.requests.clear()
    assert (
        fetch_model(f"org/model@{first}", weights=True).folder / "config.json"
    ).read_text() == "config.json1"
    assert not hub.requests


def test_ranks_that_fetch_at_once_download_once(hub, publish):
    publish(SMALL | {INDEX, *SHARDS})
    name = f"org/model@{fetch_model('org/model', weights=False).commit}"
    hub.delay = 0.4
    code = f"from trainkit.hub.models import fetch_model; fetch_model({name!r}, weights=True)"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code], env=os.environ | hub.environment) for _ in range(3)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert hub.downloads == dict.fromkeys(SMALL | {INDEX, *SHARDS}, 1)


@pytest.mark.parametrize("by_another_program", [False, True])
@pytest.mark.parametrize("cut", ["go_offline", "stop"])
def test_a_cached_model_needs_no_hub_and_half_of_one_is_refused(hub, publish, cut, by_another_program):
    publish(SMALL | {INDEX, *SHARDS})
    model = fetch_model("org/model", weights=True)
    if by_another_program:
        forget_listings(model.folder.parents[1])
    getattr(hub, cut)()
    assert (
        fetch_model("org/model", weights=True)
        == model
        == fetch_model(f"org/model@{model.commit}", weights=True)
    )
    (model.folder / "b.safetensors").unlink()
    assert fetch_model("org/model", weights=False) == model
    with pytest.raises(UserError, match=r"only partly in the hub cache \(it lacks b.safetensors\)"):
        fetch_model("org/model", weights=True)


def test_a_lost_small_file_is_not_taken_for_one_that_the_model_lacks(hub, publish):
    publish(SMALL)
    model = fetch_model("org/model", weights=False)
    (model.folder / "generation_config.json").unlink()
    hub.go_offline()
    for name in ("org/model", f"org/model@{model.commit}"):
        with pytest.raises(UserError, match=r"lacks generation_config.json.*HF_HUB_OFFLINE"):
            fetch_model(name, weights=False)


def test_a_silent_hub_does_not_hold_up_a_cached_model(hub, publish, monkeypatch, caplog):
    publish(SMALL)
    model = fetch_model("org/model", weights=False)
    monkeypatch.setattr(client, "TIMEOUT_IF_CACHED", 0.1)
    monkeypatch.setattr(hub, "answer", lambda *_: time.sleep(60))
    assert fetch_model("org/model", weights=False) == model
    assert "using the cached commit" in caplog.text


def test_a_gated_model_is_answered_with_the_steps(hub, publish, monkeypatch):
    commit = publish(SMALL)
    hub.gate("org/model")
    with pytest.raises(UserError, match=f"Accept its terms at {hub.url}/org/model.*hf auth login.*HF_TOKEN"):
        fetch_model("org/model", weights=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert fetch_model("org/model", weights=False).commit == commit


@pytest.mark.parametrize(
    ("name", "cut", "message"),
    [
        ("org/other", None, "no such model on the hub"),
        ("org/model@v9", None, "no revision `v9`"),
        ("org/model", "stop", "the hub cannot be reached"),
        ("org/model", "go_offline", "HF_HUB_OFFLINE"),
        ("a/b/c", None, "no hub name"),
    ],
)
def test_each_failure_has_its_own_message(hub, publish, name, cut, message):
    publish(SMALL)
    if cut:
        getattr(hub, cut)()
    with pytest.raises(UserError, match=f"no such folder.*{message}"):
        fetch_model(name, weights=False)


@pytest.mark.parametrize(
    ("files", "shards", "message"),
    [
        ({"model.gguf"}, (), "has no config.json"),
        (SMALL | UNREAD, (), "has no weights"),
        (SMALL | {INDEX}, SHARDS, "lists a.safetensors, which is not on the hub"),
        (SMALL | {INDEX}, ["../a.safetensors"], "points outside its folder"),
    ],
)
def test_a_repository_without_a_whole_model_is_refused(publish, files, shards, message):
    publish(files, shards=shards)
    with pytest.raises(UserError, match=message):
        fetch_model("org/model", weights=True)
