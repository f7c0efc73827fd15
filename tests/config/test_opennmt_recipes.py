"""`check` converts OpenNMT-py's recipes. The expected values are those of OpenNMT-py 3.5.1's source."""

import json
import pickle

import pytest
import yaml

import trainkit
from trainkit.cli.main import run
from trainkit.config.loading import opennmt_keys
from trainkit.errors import UserError

DATA = """
save_data: samples/example
src_vocab: vocab.src
tgt_vocab: vocab.tgt
overwrite: False
data:
  corpus_1: {path_src: train.src, path_tgt: train.tgt}
  valid: {path_src: valid.src, path_tgt: valid.tgt}
save_model: runs/model
world_size: 1
gpu_ranks: [0]
train_steps: 2
"""
TRANSFORMER = f"""{DATA}
transforms: [filtertoolong]
src_seq_length: 150
model_dtype: "fp32"
optim: "adam"
learning_rate: 2
decay_method: "noam"
adam_beta2: 0.998
label_smoothing: 0.1
param_init: 0
param_init_glorot: true
batch_type: "tokens"
batch_size: 256
num_workers: 0
accum_count: [2]
encoder_type: transformer
decoder_type: transformer
position_encoding: true
enc_layers: 2
dec_layers: 1
heads: 2
hidden_size: 16
word_vec_size: 16
transformer_ff: 32
dropout: [0.1]
"""


def conversion(text=TRANSFORMER, overrides=(), **keys):
    recipe = {key: value for key, value in (yaml.safe_load(text) | keys).items() if value is not None}
    with pytest.raises(UserError, match="is an OpenNMT-py recipe") as caught:
        trainkit.load_recipe(recipe, overrides)
    return caught.value.conversion


def loaded(project, converted):
    (project.folder / "new.yaml").write_text(converted.text, "utf-8")
    return trainkit.load_recipe("new.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("text", [TRANSFORMER, DATA], ids=["transformer", "rnn"])
def test_what_check_prints_passes_check(project, capfd, text):
    (project.folder / "old.yaml").write_text(text)
    assert run(["check", "-c", "old.yaml"]) == 2
    printed = capfd.readouterr()
    assert ("no equivalent: `encoder_type: rnn` (the default)" in printed.err) == (text == DATA)
    (project.folder / "new.yaml").write_text(printed.out, "utf-8")
    assert run(["check", "-c", "new.yaml"]) == 0 and "has no effect" not in capfd.readouterr().err
    assert text == DATA or trainkit.train("new.yaml").step == 2


def test_other_commands_point_to_check_and_json_has_the_notes(project, capfd):
    (project.folder / "old.yaml").write_text(f"{TRANSFORMER}copy_attn: true\nheads: 4\n")
    assert run(["train", "-c", "old.yaml"]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert "`trainkit check -c old.yaml > " in line
    assert run(["check", "-c", "old.yaml", "--json", "-seed", "3", "training.device=cpu"]) == 2
    found = json.loads(capfd.readouterr().out)
    assert found["notes"]["no_equivalent"] == ["`copy_attn: true`: trainkit has no copy attention."]
    assert "heads: of two values, the last one counts." in found["notes"]["differences"]
    recipe = found["recipe"]
    assert (recipe["seed"], recipe["training"]["device"], recipe["model"]["heads"]) == ("3", "cpu", "4")
    with pytest.raises(UserError) as caught:
        trainkit.check("old.yaml")
    assert pickle.loads(pickle.dumps(caught.value)).conversion == caught.value.conversion


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        (
            {},
            {
                "model.norm_eps": 1e-6,
                "model.encoder.layers": 2,
                "model.layers": 1,
                "training.param_init_method": "xavier_uniform",
                "training.model_path": "runs/model",
                "training.context_length": None,
                "transforms_configs.filtertoolong.src_seq_length": 150,
                "transforms_configs.filtertoolong.tgt_seq_length": 190,
            },
        ),
        ({"layers": 3}, {"model.layers": 3, "model.encoder.layers": None}),
        ({"hidden_size": None, "word_vec_size": None}, {"model.hidden_size": 500}),
        ({"hidden_size": None, "rnn_size": 16}, {"model.hidden_size": 16}),
        ({"add_qkvbias": True}, {"model.add_final_linear_bias": True}),
        ({"pos_ffn_activation_fn": "silu"}, {"model.mlp_activation_fn": "gated-silu"}),
        ({"multiquery": True, "sliding_window": 4}, {"model.heads_kv": 1, "model.decoder.sliding_window": 5}),
        ({"num_experts": 4}, {"model.decoder.num_experts": 4, "training.router_aux_loss_coef": 0}),
        (
            {"position_encoding": False, "max_relative_positions": -1},
            {"model.position_encoding_type": "Rotary", "model.rope_config.rotary_interleave": False},
        ),
        (
            {"position_encoding": None},
            {"model.encoder.nope_layers": [0, 1], "model.decoder.nope_layers": [0]},
        ),
        ({"param_init": None}, {"training.param_init_method": "uniform", "training.param_init": 0.1}),
        (
            {"optim": "fusedadam", "model_dtype": "fp16"},
            {"training.optim": "adam", "training.compute_dtype": "fp16"},
        ),
        ({"optim": "adamw8bit"}, {"training.weight_decay": 0.01}),
        (
            {"transforms": ["clean"]},
            {"transforms_configs.clean.avg_tok_max": 20, "training.context_length": 5000},
        ),
        ({"src_seq_length": 1024}, {"training.context_length": 1026}),
        ({"valid_metrics": ["BLEU"]}, {"inference.beam_size": 1}),
        ({"early_stopping_criteria": ["accuracy"]}, {"training.early_stopping_criteria": "accuracy"}),
        (
            {"transforms": ["onmt_tokenize"], "src_onmttok_kwargs": "{'mode': 'aggressive'}"},
            {
                "transforms_configs.onmt_tokenize.src_onmttok_kwargs.mode": "aggressive",
                "transforms_configs.onmt_tokenize.tgt_onmttok_kwargs.mode": "none",
            },
        ),
        (
            {"model_task": "lm", "data": {"valid_too": {"path_src": "train.src", "src_prefix": "007"}}},
            {"model.architecture": "transformer_lm", "data.train_valid_too.src_prefix": "007"},
        ),
    ],
)
def test_opennmts_meanings_and_defaults_are_spelt_out(project, keys, wanted):
    converted = conversion(**keys)
    recipe = loaded(project, converted)
    values = recipe.model_dump()
    values["model"]["encoder"] = recipe.model.encoder.model_dump(exclude_unset=True)
    values["training"]["model_path"] = recipe.training.model_path.removeprefix(f"{project.folder}/")
    for key, value in wanted.items():
        found = values
        for part in key.split("."):
            found = found.get(part)
        assert found == value, key
    assert converted.notes["no_equivalent"] == []


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (
            {"encoder_type": "brnn", "rnn_type": "GRU"},
            ["`encoder_type: brnn`", "`rnn_type: GRU`", "`heads: 2`"],
        ),
        ({"position_encoding": False, "max_relative_positions": 20}, ["`max_relative_positions: 20`"]),
        ({"train_from": "a.pt", "lora_layers": ["w_1"]}, ["`train_from: a.pt`", "`lora_layers: [w_1]`"]),
        ({"transforms": ["inferfeats"], "n_src_feats": 1}, ["`inferfeats`", "`n_src_feats: 1`"]),
        ({"word_vec_size": 8, "self_attn_type": "average"}, ["`word_vec_size: 8`", "average attention"]),
        ({"parallel_residual": True, "shared_layer_norm": True}, ["the shared norm layers"]),
        ({"exp": "two\nlines\x07"}, ["`exp: two\\nlines"]),
        (
            {"data": {"a": {"path_src": "train.src", "path_tgt": "train.tgt", "path_align": "x"}}},
            ["`data.a.path_align: x`"],
        ),
    ],
)
def test_what_has_no_equivalent_is_named_and_the_rest_loads(project, keys, named):
    converted = conversion(**keys)
    assert [each for each in named if each not in " ".join(converted.notes["no_equivalent"])] == []
    assert loaded(project, converted).training.train_steps == 2


@pytest.mark.slow
def test_no_key_is_dropped_silently():
    plain, ignored = conversion(), []
    for key in sorted(opennmt_keys.ALL - yaml.safe_load(TRANSFORMER).keys()):
        converted = conversion(**{key: "1"})
        if converted == plain:
            ignored.append(key)
    # Any task but `lm` is translation.
    assert ignored == ["model_task"]
    assert "(did you mean `warmup_steps`?)" in " ".join(conversion(warmup_step=5).notes["no_effect"])


def test_a_value_that_cannot_be_converted_is_refused_with_its_line(project, capfd):
    (project.folder / "old.yaml").write_text(f"layers: six\n{TRANSFORMER}")
    assert run(["check", "-c", "old.yaml"]) == 2
    assert capfd.readouterr() == ("", "error: old.yaml:1: layers: must be a whole number, not `six`\n")


@pytest.mark.parametrize(
    "keys", [{"save_model": "a", "heads": 2, "training": {"seed": 1}}, {"heads": 2, "optim": "adam"}]
)
def test_misplaced_keys_of_a_trainkit_recipe_get_their_own_errors(project, keys):
    with pytest.raises(UserError, match="heads: is in the wrong section"):
        trainkit.load_recipe({"data": yaml.safe_load(DATA)["data"], **keys})
