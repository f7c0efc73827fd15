import json
import shutil

import pytest
import torch
import yaml

import trainkit
from tests.hub import serving
from tests.ranks import train_on
from tests.support import SUBWORDS
from tests.tuning import IN_FULL, QLORA, our_logits, write_published
from trainkit.errors import UserError
from trainkit.runs.manifest import Manifest, describe_files


@pytest.fixture
def hub(tuning):
    with serving(tuning.folder / "home") as hub:
        yield hub


def test_a_run_records_its_commit_and_keeps_to_it(tuning, hub):
    commit, named = hub.add("org/tiny", tuning.base), "training.train_from=org/tiny"
    tuning.train(named, "training.train_steps=2")
    recorded = yaml.safe_load((tuning.run / "recipe.yaml").read_text())
    assert recorded["training"]["train_from"] == f"org/tiny@{commit}"
    write_published(tuning.folder / "newer", seed=1)
    hub.add("org/tiny", tuning.folder / "newer")
    tuning.train(named)
    hub.stop()
    tuning.train(run="local")
    assert our_logits(tuning.run).equal(our_logits("local"))
    config = json.loads((tuning.export("adapter", format="peft") / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/tiny", commit)


def test_check_fetches_no_weights_and_counts_the_packed_base(tuning, hub):
    hub.add("org/tiny", tuning.base)
    plain, packed = (
        trainkit.check(tuning.recipe_file, ["training.train_from=org/tiny", *each]) for each in ([], [QLORA])
    )
    assert "model.safetensors" not in hub.downloads
    adapters = 2 * 4 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))
    assert plain["trained_parameters"] == packed["trained_parameters"] == adapters
    assert plain["memory_bytes"]["weights"] == 4 * adapters
    assert (
        plain["memory_bytes"]["base"]
        == 4 * (plain["parameters"] - adapters)
        > 1.5 * packed["memory_bytes"]["base"]
    )


@pytest.mark.slow
def test_ranks_download_once(tuning, hub):
    hub.add("org/tiny", tuning.base)
    train_on(2, tuning, "training.train_from=org/tiny")
    assert hub.downloads["model.safetensors"] == 1


@pytest.mark.parametrize("method", [[], [QLORA]])
@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(tuning, method):
    keys = [*method, "training={train_steps: 36, epochs: 3, save_checkpoint_steps: 3, lora_dropout: 0.1}"]
    tuning.train(*keys, run="alone")
    with tuning.start(*keys) as process:
        assert any("Saved" in line for line in process.stderr)
        process.kill()
    assert tuning.steps()[-1] < 36
    tuning.train(*keys)
    tuning.assert_same_run("run", "alone")


def test_a_full_run_resumes_without_its_source_and_keeps_that_models_dropout(tuning):
    tuning.train(IN_FULL, run="alone")
    tuning.train(IN_FULL, "training.train_steps=2")
    shutil.rmtree(tuning.base)
    tuning.train(IN_FULL)
    assert our_logits(tuning.run).equal(our_logits("alone"))
    assert yaml.safe_load((tuning.run / "recipe.yaml").read_text())["training"]["dropout"] == [0]


def test_a_published_model_needs_an_optimizer(tuning):
    tuning.recipe_file.write_text("data: {main: {path: train.jsonl}}\ntraining: {train_from: base}")
    with pytest.raises(UserError, match=r"needs optim and learning_rate.*`lora`"):
        tuning.recipe()


def test_reset_optim_none_goes_on_as_the_run_itself_would(project, caplog):
    project.train(*SUBWORDS, run="alone")
    project.train(*SUBWORDS, "training.train_steps=2", run="first")
    project.train("model=", "training={train_from: first, learning_rate: 0.5}")
    assert "decides learning_rate" in caplog.text
    torch.testing.assert_close(project.tensors(), project.tensors(run="alone"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("mode", "last_step", "keeps_moments", "rate"),
    [("states", 3, False, 0.003), ("keep_states", 1, True, 0.001), ("all", 1, False, 0.001)],
)
def test_reset_optim_says_what_is_kept(project, mode, last_step, keeps_moments, rate):
    project.train("training.train_steps=2", run="first")
    project.train(
        f"training={{train_from: first, reset_optim: {mode}, train_steps: {last_step}, learning_rate: 0.001}}"
    )
    assert project.steps() == [last_step]
    before, after = (project.tensors(run=each, part="model")["generator.bias"] for each in ("first", "run"))
    # With fresh moments, Adam moves every weight by the learning rate.
    assert torch.allclose((after - before).abs(), torch.tensor(rate), rtol=0.01) != keeps_moments
    assert project.rows("train")[-1]["learning_rate"] == rate


def test_lora_on_a_model_from_scratch(project):
    project.train(run="first")
    project.train("training={train_from: first, reset_optim: all, lora_layers: all-linear}")
    row = trainkit.evaluate(project.run, "valid.src", "valid.tgt", metrics=[])
    assert row["nll"] == pytest.approx(project.rows("valid")[-1]["nll"])
    assert row["nll"] < project.rows("valid", "first")[-1]["nll"]


def test_a_run_of_format_1_opens_and_resumes(project, caplog):
    project.train(run="alone")
    project.train("training.train_steps=2")
    step = project.run / "step_2"
    config, manifest = json.loads((step / "model/config.json").read_text()), Manifest.read(step)
    for key in ("dropout", "reading", "lineage", "adapter"):
        del config[key]
    (step / "model/config.json").write_text(json.dumps(config | {"format_version": 1}))
    manifest.files.update(describe_files(step, [step / "model/config.json"]))
    del manifest.recipe["added_tokens"], manifest.recipe["data"]["main"]["fields"]
    for key in ("lora_plus_ratio", "lora_rank_stabilized", "modules_to_save", "double_quantize"):
        del manifest.recipe["training"][key]
    manifest.write(step)
    assert len(list(trainkit.predict(step, ["red dog"]))) == 1
    project.train()
    assert [each.getMessage() for each in caplog.records if each.levelname == "WARNING"] == [
        "Changed since step 2: training.train_steps: 2 -> 6"
    ]
    torch.testing.assert_close(project.tensors(), project.tensors(run="alone"), atol=0, rtol=0)


def test_train_from_is_idle_once_a_run_has_begun(project, caplog):
    project.train(run="alone")
    project.train("seed=8", "training.train_steps=1", run="other")
    project.train("training.train_steps=2")
    for steps in (4, 6):
        project.train(f"training={{train_from: other, train_steps: {steps}}}")
    assert "train_from has no effect" in caplog.text
    torch.testing.assert_close(project.tensors(), project.tensors(run="alone"), atol=0, rtol=0)
