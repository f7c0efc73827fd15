"""`export --push-to-hub`, against the stand-in for the hub."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import sentencepiece
from huggingface_hub import ModelCard

import trainkit
from tests.hub import TOKEN, serving
from tests.merging.support import edit_json, json_of
from tests.support import SUBWORDS
from tests.tokenizers import SENTENCES
from tests.tuning import IN_FULL, assert_same_logits, our_logits, their_logits, write_published
from trainkit.exporting import publishing
from trainkit.exporting.redaction import redacted

NAME = "me/tuned"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "home") as served:
        served.log_in()
        yield served


@pytest.fixture
def model(hub):
    write_published(Path("model"))


def assert_refused(message, action, *arguments, **options):
    with pytest.raises(trainkit.UserError, match=message):
        action(*arguments, **options)


def push(source="model", output="out", name=NAME, **options):
    return trainkit.export(source, output, push_to_hub=name, force=True, **options)


def publish_by_hand(hub, *names, private=True):
    for name in names:
        (Path("earlier") / name).parent.mkdir(parents=True, exist_ok=True)
        (Path("earlier") / name).write_text("model.safetensors")
    hub.add(NAME, "earlier")
    hub.private |= {NAME} if private else set()


def card_of(hub):
    return ModelCard(hub.files(NAME)["README.md"].decode())


def assert_nothing_private(hub):
    for name, content in hub.files(NAME).items():
        for private in (Path.cwd().name, "/tmp/", TOKEN, "train.jsonl"):
            assert private.encode() not in content, (name, private)


@pytest.mark.slow
def test_an_adapter_goes_up_privately_with_its_card_and_loads_as_that_says(hub, tuning):
    commit = hub.add("org/tiny", "base")
    Path("set").mkdir()
    shutil.copy("train.jsonl", "set/part.jsonl")
    hub.add("datasets/org/chats", "set")
    tuning.train("training.train_from=org/tiny", "data.main.path=hf://datasets/org/chats/part.jsonl")
    push("run", name="tuned", format="peft")
    card, (row,) = card_of(hub), tuning.rows("valid")
    assert hub.private == {NAME}
    assert (card.data.base_model, card.data.datasets) == ("org/tiny", ["org/chats"])
    for line in ("`lora_rank` | 4", "Validation data | local files", f"perplexity | {row['perplexity']:.5g}"):
        assert line in card.text
    assert "token accuracy" in card.text
    assert json.loads(hub.files(NAME)["adapter_config.json"])["revision"] == commit
    assert_nothing_private(hub)
    exec(re.search(r"```python(.*?)```", card.text, re.DOTALL)[1], names := {})
    assert_same_logits(our_logits("run"), their_logits(names["model"].eval()))
    assert_same_logits(our_logits("run"), our_logits(NAME))


@pytest.mark.slow
def test_no_format_names_a_local_base_or_local_data(hub, tuning):
    private = {"_name_or_path": "runs/train.jsonl", "teacher": "/tmp/a/b", "extra": {"hf_token": TOKEN}}
    edit_json("base/config.json", **private)
    tuning.train()
    for format in ("hf", "ctranslate2", "gguf", "gguf-lora", "peft"):
        push("run", format, format=format)
        assert_nothing_private(hub)
        local = {each.name for each in Path(format).glob("*")} or {f"{format}.gguf"}
        assert hub.files(NAME).keys() == {*local, "README.md", ".gitattributes"}
        assert card_of(hub).data.base_model is None
    assert json_of("peft/adapter_config.json")["base_model_name_or_path"] == str(tuning.base)
    assert_refused("name the base with --base", our_logits, NAME)
    assert_same_logits(our_logits("run"), our_logits(NAME, "base"))


@pytest.mark.slow
def test_the_card_follows_earlier_runs_and_has_the_figures_of_the_exported_step(hub, tuning):
    hub.add("org/tiny", "base")
    tuning.train(IN_FULL, "training.train_from=org/tiny", run="first")
    tuning.train("training={train_from: first, valid_steps: 2, save_checkpoint_steps: 2}")
    push("run/step_2")
    card, (early, late) = card_of(hub), tuning.rows("valid")
    assert (card.data.base_model, card.text.count("## Training, stage")) == ("org/tiny", 2)
    assert f"{early['perplexity']:.5g}" in card.text
    assert f"{late['perplexity']:.5g}" not in card.text
    assert_nothing_private(hub)


def test_a_translation_model_from_scratch(hub, project):
    project.train(*SUBWORDS, "training.train_steps=1")
    push("run", format="ctranslate2")
    assert "Trained from scratch" in card_of(hub).text
    assert "ctranslate2.Translator" in card_of(hub).text
    assert "python model/example.py" in card_of(hub).text and "example.py" in hub.files(NAME)
    assert_nothing_private(hub)


@pytest.mark.slow
def test_a_translation_model_from_scratch_has_a_card_that_names_its_repository(hub, project):
    project.train(*SUBWORDS, "training.train_steps=1")
    push("run")
    assert f'AutoModelForSeq2SeqLM.from_pretrained("{NAME}")' in card_of(hub).text
    assert_nothing_private(hub)


def test_a_sentencepiece_model_loses_its_paths_and_splits_the_same(tmp_path):
    (tmp_path / "text").write_text("\n".join(SENTENCES))
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(input=tmp_path / "text", model_prefix=tmp_path / "a", **options)
    before, after = (tmp_path / "a.model").read_bytes(), redacted(tmp_path / "a.model")
    assert (bytes(tmp_path) in before, bytes(tmp_path) in after) == (True, False)
    ids = [
        sentencepiece.SentencePieceProcessor(model_proto=each).encode(SENTENCES) for each in (before, after)
    ]
    assert ids[0] == ids[1]


def test_tokens_that_look_like_paths_stay(tmp_path):
    path = tmp_path / "tokenizer_config.json"
    path.write_text(
        json.dumps({"eos_token": "/a/b", "added_tokens_decoder": {"1": {"content": "/no/think"}}})
    )
    assert redacted(path) == path


@pytest.mark.parametrize("format", ["hf", "gguf"])
@pytest.mark.parametrize("secret", ["hf_" + "a" * 34, TOKEN, "{here}/notes.txt"], ids=["a", "ours", "path"])
def test_a_secret_in_the_chat_template_stops_the_upload(hub, model, format, secret):
    Path("model/chat_template.jinja").write_text(secret.format(here=Path.cwd()))
    assert_refused("nothing was uploaded", push, format=format)
    assert not hub.writes


def test_a_gguf_file_has_the_repository_s_name_and_not_the_folder_s(hub, model):
    assert gguf.GGUFReader(push(format="gguf")).fields["general.name"].contents() == "tuned"


def test_only_public_publishes(hub, model):
    assert_refused("only with --push-to-hub", trainkit.export, "model", "out", public=True)
    push(public=True)
    assert not hub.private
    hub.writes.clear()
    assert_refused("exists and is public", push, output="other")
    hub.private.add(NAME)
    assert_refused("is private", push, output="other", public=True)
    assert not hub.writes
    assert not Path("other").exists()


def test_a_repository_that_turns_public_during_the_export_gets_nothing(hub, model, monkeypatch):
    publish_by_hand(hub, "LICENSE")
    monkeypatch.setattr(publishing, "check_nothing_private", lambda *_: hub.private.clear())
    assert_refused("exists and is public", push)
    assert not hub.writes


def test_an_earlier_model_is_replaced_and_other_files_stay(hub, model, caplog):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json"]
    kept = ["LICENSE", "checkpoint-5/model.safetensors"]
    publish_by_hand(hub, *stale, *kept, "old.gguf", "additional_chat_templates/tools.jinja", "config.json")
    local = {each.name: each.read_bytes() for each in push().iterdir()}
    assert hub.files(NAME).keys() == {*local, *kept, "README.md"}
    assert hub.files(NAME)["model.safetensors"] == local["model.safetensors"]
    assert sum("/commit/" in each for each in hub.writes) == 1
    assert "such as checkpoint-5/model.safetensors" in caplog.text


def test_a_file_that_the_repository_ignores_is_an_error(hub, model):
    publish_by_hand(hub, ".gitignore")
    assert_refused("kept model.safetensors out", push)


def fine_grained(owner, *permissions):
    scope = {"entity": {"type": "user", "name": owner}, "permissions": permissions}
    return {"accessToken": {"role": "fineGrained", "fineGrained": {"scoped": [scope]}}}


@pytest.mark.parametrize(
    ("message", "name", "prepare"),
    [
        *(("not a repository's name", each, None) for each in ("", "a/b/c", "hf://me/x", "me/x@v1", "a b")),
        ("needs a token", NAME, lambda hub: hub.log_in("")),
        ("does not accept your token", NAME, lambda hub: hub.log_in("hf_other")),
        ("may not create", NAME, lambda hub: hub.account.update(auth={"accessToken": {"role": "read"}})),
        (
            "may not create",
            NAME,
            lambda hub: hub.account.update(auth=fine_grained("me", "repo.content.read")),
        ),
        ("may not create", NAME, lambda hub: hub.account.update(auth=fine_grained("org", "repo.write"))),
        ("logged in as me", "org/tuned", None),
        (
            "logged in as me",
            "org/x",
            lambda hub: hub.account["orgs"].append({"name": "org", "roleInOrg": "read"}),
        ),
        ("may not write", NAME, lambda hub: (publish_by_hand(hub, "LICENSE"), hub.read_only.add(NAME))),
        ("HF_HUB_OFFLINE", NAME, lambda hub: hub.go_offline()),
        ("cannot be reached", NAME, lambda hub: hub.stop()),
    ],
)
def test_the_name_token_and_permission_are_checked_before_the_model_is_opened(hub, message, name, prepare):
    if prepare:
        prepare(hub)
    assert_refused(message, push, "./no model", name=name)
    assert not hub.writes


def test_a_fine_grained_token_uploads_to_an_organization(hub, model):
    hub.account.update(auth=fine_grained("org", "repo.write"), orgs=[{"name": "org", "roleInOrg": "write"}])
    push(name="org/tuned")
    assert hub.private == {"org/tuned"}


@pytest.mark.parametrize("part", ["/create", "/large/", "/commit/"])
def test_a_failed_upload_keeps_the_export_and_its_retry_works(hub, model, part):
    hub.failing[part] = 413
    with pytest.raises(trainkit.RunError, match=r"status 413 \(Out of storage\)\n.*in out.*with --force"):
        push()
    assert_same_logits(our_logits("model"), our_logits("out"))
    hub.failing.clear()
    push()
    assert_same_logits(our_logits("model"), our_logits(NAME))


@pytest.mark.slow
def test_the_installed_command(hub, model):
    program = Path(sys.executable).with_name("trainkit")
    command = [program, "export", "model", "-o", "out", "--push-to-hub", "tuned", "--public"]
    hub.failing["/commit/"] = 403
    failed = subprocess.run(command, capture_output=True, text=True)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    hub.failing.clear()
    done = subprocess.run([*command, "--force"], capture_output=True, text=True, check=True)
    assert done.stdout == "out\n"
    assert f"{hub.url}/{NAME}, which is public" in done.stderr
    assert "model.safetensors" in hub.files(NAME)
    assert not hub.private
