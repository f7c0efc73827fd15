"""mergekit's YAML: parameters, slices and modules, and all that is refused in it."""

import shutil
from pathlib import Path

import pytest
import torch

import trainkit
from tests.hf_models import load_oracle
from tests.merging.support import assert_close, assert_refused, json_of, merge_file, tensors_of, write_models

UP, QUERY = "model.layers.{}.mlp.up_proj.weight", "model.layers.{}.self_attn.q_proj.weight"
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TWO = "models: [{model: a}, {model: b}]\n"
LINEAR = "merge_method: linear\n" + TWO + "parameters: {weight: 1}\n"
SLICED = "merge_method: passthrough\nslices: [sources: [{model: a, layer_range: %s}]]"


def ties(parameters, rest="base_model: base"):
    return f"merge_method: ties\n{TWO}parameters: {parameters}\n{rest}"


def test_filters_gradients_and_levels_give_each_tensor_its_weight(models):
    merge_file("""
merge_method: task_arithmetic
base_model: base
models:
  - model: a
    parameters:
      weight:
        - {filter: layers.2.mlp, value: 7}
        - {filter: mlp, value: [0, 1, 3, 4]}
  - model: b
parameters:
  weight: [2, 1e-1]
  lambda: [{filter: lm_head, value: 0.5}]
""")
    base, a, b, out = map(tensors_of, ("base", "a", "b", "out"))
    expected = {
        UP.format(0): (0, 2),
        UP.format(1): (2, 1.05),
        UP.format(2): (7, 0.1),
        QUERY.format(1): (1.05, 1.05),
        EMBEDDINGS: (2, 2),
        "model.norm.weight": (2, 2),
        HEAD: (1, 1),
    }
    for name, (one, other) in expected.items():
        assert_close(
            out[name], base[name] + one * (a[name] - base[name]) + other * (b[name] - base[name]), 1e-5
        )


def test_slices_are_stacked_and_renumbered_with_their_settings(here):
    kinds = ["full_attention", "sliding_attention"]
    write_models("a", "b", family="qwen2", layer_types=kinds, use_sliding_window=True, sliding_window=4)
    merge_file("""
merge_method: passthrough
slices:
  - sources: [{model: a, layer_range: [1, 2]}]
  - sources: [{model: a, layer_range: [0, 2], parameters: {scale: [{filter: layers.1.mlp, value: [0, 3]}]}}]
  - sources: [{model: b, layer_range: [0, 1]}]
""")
    a, b, out = map(tensors_of, ("a", "b", "out"))
    for layer, (model, own, scale) in enumerate([(a, 1, 1), (a, 0, 1), (a, 1, 3), (b, 0, 1)]):
        assert out[UP.format(layer)].equal(scale * model[UP.format(own)])
        assert out[QUERY.format(layer)].equal(model[QUERY.format(own)])
    assert out[EMBEDDINGS].equal(a[EMBEDDINGS]) and out[HEAD].equal(b[HEAD])
    assert load_oracle(Path("out")).config.layer_types == [kinds[1], kinds[0]] * 2


def test_each_slice_has_its_own_base_and_gradient(models):
    merge_file("""
merge_method: task_arithmetic
base_model: base
slices:
  - sources: [{model: base, layer_range: [0, 1]}]
  - sources: [{model: a, layer_range: [0, 2]}, {model: b, layer_range: [1, 3]}]
    base_model: b
    parameters: {weight: [0.25, 1]}
""")
    base, a, b, out = map(tensors_of, ("base", "a", "b", "out"))
    assert out[UP.format(0)].equal(base[UP.format(0)])
    assert_close(out[UP.format(1)], b[UP.format(1)].lerp(a[UP.format(0)], 0.25))
    assert_close(out[UP.format(2)], a[UP.format(1)])


def test_modules_give_each_tower_its_own_models(here):
    write_models("a", "b", family="m2m_100")
    encoder = "  encoder: {slices: [sources: [{model: b, layer_range: [1, 2]}]]}\n"
    recipe = "merge_method: passthrough\nmodules:\n  decoder: {models: [{model: a}]}\n"
    assert_refused("no module has model.encoder", merge_file, recipe)
    assert_refused("needs one stack of layers", merge_file, SLICED % [0, 1])
    assert_refused(
        "no tensor's name has `vision`", merge_file, recipe + encoder + "  vision: {models: [model: a]}"
    )
    merge_file(recipe + encoder)
    a, b, out = map(tensors_of, ("a", "b", "out"))
    assert out["model.encoder.layers.0.fc1.weight"].equal(b["model.encoder.layers.1.fc1.weight"])
    assert all(out[name].equal(a[name]) for name in a if "encoder." not in name)
    config = load_oracle(Path("out")).config
    assert (config.encoder_layers, config.decoder_layers) == (1, 2)


def test_the_saved_recipe_makes_the_same_model_from_anywhere_and_the_seed_counts(models, monkeypatch):
    flags = {"method": "dare_ties", "base": "base", "density": 0.5, "weights": [1, 2]}
    for name, seed in (("one", 5), ("other", 6)):
        trainkit.merge(["a", "b"], name, seed=seed, **flags)
    one, other = tensors_of("one"), tensors_of("other")
    monkeypatch.chdir("a")
    trainkit.merge(config="../one/merge.yaml", output="../again")
    assert Path("../again/model.safetensors").read_bytes() == Path("../one/model.safetensors").read_bytes()
    assert not any(one[name].equal(other[name]) for name in one)


def test_each_tensor_and_model_draws_its_own_mask(models):
    trainkit.merge(["a", "b"], "out", method="dare_linear", base="base", density=0.5)
    base, out = tensors_of("base"), tensors_of("out")
    dropped = [out[UP.format(layer)] == base[UP.format(layer)] for layer in (0, 1)]
    assert dropped[0].float().mean() == pytest.approx(0.25, abs=0.02)
    assert (dropped[0] & dropped[1]).float().mean() == pytest.approx(0.0625, abs=0.02)


def test_models_are_found_beside_the_recipe_and_in_mergekit_s_long_form(models):
    Path("merges").mkdir()
    shutil.move("b", "merges/c++")
    long_form = "models: [{model: {model: {path: a}, lora: null}}, {model: c++}]"
    Path("merges/m.yml").write_text(f"merge_method: karcher\n{long_form}\nparameters:\nname: mine")
    report = trainkit.merge(config="merges/m.yml", dry_run=True)
    assert [each["model"] for each in report["tensors"][0]["models"]] == ["a", "merges/c++"]


def test_arithmetic_is_in_fp32_whatever_is_stored_or_written(here):
    write_models("a", "b", dtype=torch.bfloat16)
    a, b = tensors_of("a"), tensors_of("b")
    for keys, dtype in (
        ("", "bfloat16"),
        ("dtype: half", "float16"),
        ("dtype: bf16\nout_dtype: fp32", "float32"),
    ):
        merge_file(f"{LINEAR}{keys}", dtype)
        exact = {name: ((a[name].float() + b[name].float()) / 2).to(getattr(torch, dtype)) for name in a}
        assert_close(tensors_of(dtype), exact, 0)
        assert json_of(f"{dtype}/config.json")["dtype"] == dtype


def test_under_linear_a_base_with_no_weight_is_not_merged(models):
    report = merge_file(
        "merge_method: linear\nbase_model: base\nmodels: [{model: a, parameters: {weight: 2}}]"
    )
    assert_close(tensors_of(report["output"]), tensors_of("a"))


def test_what_a_method_does_not_use_gets_a_notice(models, caplog):
    own = "models: [{model: a, parameters: {lambda: 2}}, {model: base, parameters: {weight: 3}}]"
    shared = "parameters: {weight: 1, density: 0.5, int8_mask: true}"
    merge_file(f"merge_method: task_arithmetic\nbase_model: base\n{own}\n{shared}\nseed: 1")
    for notice in (
        "yml:4: parameters.density",
        "lambda has no effect under a model",
        "on the base",
        "the seed",
    ):
        assert notice in caplog.text
    assert "int8_mask" not in caplog.text


REFUSALS = {
    "merge_method: ties": "exactly one of models, slices and modules",
    TWO: "merge_method: is required",
    "merge_method: tie\n" + TWO: r"yml:1: merge_method: .* did you mean `ties`",
    LINEAR + "base_modle: a": r"yml:4: base_modle: unknown key; did you mean `base_model`",
    "merge_method: linear\nmodels: [{model: a, weight: 1}]": r"weight: unknown key; choose from param",
    "merge_method: linear\nmodels: [a, b]": "must be a section",
    "merge_method: karcher\nmodels: [{model: a}, {model: ./a}]": "named twice",
    "merge_method: karcher\nmodels: [{model: a}, {model: ./c}]": r"models\[1\].model: c does not exist",
    "merge_method: linear\n" + TWO: "needs the parameter weight",
    "merge_method: slerp\nbase_model: base\nparameters: {t: 1}\n"
    + TWO: "exactly 1 model.* besides the base, not 2",
    "merge_method: nuslerp\n" + TWO + "parameters: {weight: 1, nuslerp_row_wise: true}": "acts only when",
    "merge_method: della\nbase_model: base\n" + TWO + "parameters: {weight: 1, density: 0.9}": "epsilon 0.15",
    LINEAR + "dtype: int8": "dtype: `int8` is not a choice",
    LINEAR + "chat_template: chatlm": "neither Jinja text nor one of auto",
    LINEAR + "chat_template: '{% if %}'": "not valid Jinja",
    LINEAR + "tokenizer_source: base": "there is no base",
    LINEAR + "tokenizer_source: union\ntokenizer: {source: a}": "keep one of the two",
    LINEAR + "tokenizer: {tokens: {strange: {source: a}}}": "a has no token 'strange'",
    ties("{weight: 1}", ""): "ties needs a base",
    ties("{weight: heavy}"): "parameters.weight: `heavy` is not a finite number",
    ties("{weight: .nan}"): "not a finite number",
    ties("{weight: []}"): "a gradient is a list of numbers",
    ties("{weight: true}"): "must be a number",
    ties("{weight: 0}"): "all weights are zero",
    ties("{weight: 1, normalize: 3}"): "must be true or false",
    ties("{weight: 1, density: [0.5, 40]}"): "density must be at most 1, not 40",
    ties("{weight: 1, density: 0}"): "keeps none of",
    ties("{weight: [{filter: mlp}]}"): "each rule has a `value`",
    ties("{weight: [{filter: mlp, value: 1}]}"): "no filter matches .*; end the list",
    ties("{weight: [{filter: self_atn, value: 1}, {value: 2}]}"): "`self_atn`.* mean `self_attn`",
    SLICED % [1, 9]: r"layer_range: \[1, 9\] is not a valid range of layers: a has 3",
    SLICED % [2, 2]: r"\[2, 2\] is not a valid range",
    SLICED % [1]: r"must be \[first, end\]",
    SLICED % "[0, 1]}, {model: b, layer_range: [0, 2]": "equally long",
    SLICED.replace("passthrough", "ram") % [0, 1] + "\nbase_model: base": "must be among the sources",
}


@pytest.mark.parametrize("recipe", REFUSALS, ids=REFUSALS.values())
def test_a_wrong_recipe_is_refused_by_its_line(models, recipe):
    assert_refused(REFUSALS[recipe], merge_file, recipe)
