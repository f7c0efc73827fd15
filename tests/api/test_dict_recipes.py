"""Recipes and overrides as dicts, against the same ones in YAML."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import trainkit
from trainkit import UserError


@pytest.fixture
def values(project):
    return yaml.safe_load(project.recipe_file.read_text())


def test_a_dict_is_the_recipe_that_its_yaml_is_and_is_left_alone(project, values):
    values["extends"] = []
    before = copy.deepcopy(values)
    loaded = trainkit.load_recipe(values)
    assert loaded == project.recipe() and values == before
    assert loaded.data["main"].path_src == [str(project.folder / "train.src")]


def test_extends_takes_files_and_fragments(project, monkeypatch):
    (project.folder / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    recipe = trainkit.load_recipe({"extends": Path("../recipe.yaml"), "training": {"model_path": "out"}})
    assert recipe.data["main"].path_src == [str(project.folder / "train.src")]
    assert recipe.training.model_path == str(project.folder / "elsewhere/out")
    with pytest.raises(UserError, match=r"recipe: extends: `lorra` is neither.*did you mean `lora`"):
        trainkit.load_recipe({"extends": ["../recipe.yaml", "lorra"]})


def test_overrides_as_a_dict_equal_those_as_text(project, monkeypatch):
    monkeypatch.setenv("STEPS", "9")
    given = {
        "training.model_path": Path("007"),
        "training": {"learning_rate": np.float64(1e-4), "dropout": (0.2,), "train_steps": "${STEPS}"},
        "seed": np.int64(3),
        "data": {"valid": None},
        "scoring_debug": False,
    }
    keys = "model_path: 007, learning_rate: 1e-4, dropout: [0.2], train_steps: 9"
    expected = project.recipe(f"training={{{keys}}}", "seed=3", "data.valid=", "scoring_debug=false")
    assert trainkit.load_recipe(project.recipe_file, given) == expected


def test_nested_keys_and_paths_are_taken_as_they_are(project, values):
    corpus = values["data"]["main"]
    recipe = trainkit.load_recipe(values, {"data": {"wmt.v2": corpus}, "log_file": Path("${UNSET}")})
    assert "wmt.v2" in recipe.data and recipe.log_file.endswith("${UNSET}")


def test_the_problems_are_those_of_the_yaml(project, values):
    values["training"] |= {"lr": 1, "train_steps": 1.5, "batch_size": True, "optim": "adamm"}
    values["data"]["main"]["path_src"] = "trian.src"
    project.recipe_file.write_text(yaml.safe_dump(values))
    messages = []
    for source in (project.recipe_file, values):
        with pytest.raises(UserError, match="5 problems") as error:
            trainkit.check(source)
        messages.append(sorted(re.sub(r"\S+recipe\.yaml:\d+", "recipe", str(error.value)).splitlines()))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.lr": 1}, "overrides: training.lr: unknown key; did you mean `learning_rate`"),
        ({"objective": {"type": "grpo", "rewards": [len]}}, r"rewards\[0\]: cannot be a .*FILE.py:NAME"),
        ({"transforms": {"a"}}, "transforms: cannot be a Python set"),
        ({"training..seed": 1}, "is not a key"),
        ({3: 1}, "3 is not a key"),
        ([{"seed": 1}], "`overrides` is a dict"),
        (None, "`overrides` is a dict"),
    ],
)
def test_bad_overrides(values, overrides, message):
    with pytest.raises(UserError, match=message):
        trainkit.load_recipe(values, overrides)


def test_a_dict_that_holds_itself(values):
    values["model"]["encoder"] = values
    with pytest.raises(UserError, match="holds itself"):
        trainkit.load_recipe(values)


@pytest.mark.slow
def test_each_function_takes_dicts(project, values):
    assert trainkit.check(values, {"seed": 2})["recipe"]["seed"] == 2
    assert trainkit.preview(values, {"seed": 2}) == trainkit.preview(project.recipe_file, ["seed=2"])
    assert trainkit.build_vocab(values, {"training.model_path": Path("vocab")})
    project.train()
    trainkit.train(values, {"training.model_path": "train"})
    with trainkit.Trainer(values, {"training": {"model_path": "loop"}}) as trainer:
        for batches in trainer.batches():
            trainer.step(batches)
    assert project.rows() == project.rows(run="train") == project.rows(run="loop")


def test_dotted_keys_merge_with_a_section_and_never_hide_a_value(values):
    training = trainkit.load_recipe(values | {"training.train_steps": 9}).training
    assert (training.train_steps, training.batch_size) == (9, 64)
    for key, clash in (("training.optim.name", "training.optim"), ("data.main", "data.main")):
        with pytest.raises(UserError, match=f"^recipe: {clash}: is given both as a value and as a section"):
            trainkit.load_recipe(values | {key: "sgd"})
    with pytest.raises(UserError, match=r"dotted keys work .* at the top of a Python dict"):
        trainkit.load_recipe(values, {"training": {"elastic.min_nodes": 1}})
