import pytest
import torch
from pydantic import ValidationError

import trainkit
from trainkit import TrainingConfig
from trainkit.config.sections.transforms import BUILT_IN
from trainkit.data.transforms.pipeline import AFFIXES, TRANSFORMS
from trainkit.data.transforms.tokenizers import TOKENIZERS


def test_every_field_has_a_description():
    schema = trainkit.schema()
    sections = {"Recipe": schema, **schema["$defs"]}
    fields = [
        (name, key, field)
        for name, section in sections.items()
        for key, field in section["properties"].items()
    ]
    assert [(name, key) for name, key, field in fields if not field.get("description")] == []
    assert schema["$defs"]["TrainingConfig"]["properties"]["dropout"]["default"] == [0.3]


def test_each_transform_has_a_name_options_and_an_implementation():
    assert set(BUILT_IN) == {*TRANSFORMS, *AFFIXES, *TOKENIZERS, "bart"}


def test_a_config_built_in_python_is_checked_across_fields():
    with pytest.raises(ValidationError, match="accum_count: has 2 value"):
        TrainingConfig(accum_count=[1, 2])


def test_storage_type_and_model_path():
    assert TrainingConfig(compute_dtype="bf16").storage_dtype == torch.float32
    assert TrainingConfig(compute_dtype="bf16", use_amp=False).storage_dtype == torch.bfloat16
    assert TrainingConfig(model_path="new").get_model_path() == "new"
    assert TrainingConfig(model_path="new", train_from="old").get_model_path() == "old"


def test_a_bad_key_of_a_mapping_is_named(project):
    with pytest.raises(trainkit.UserError, match=r"data.more.fields.q: `q` is not a choice"):
        trainkit.load_recipe(project.recipe_file, ["data.more={path: rows.csv, fields: {q: prompt}}"])
