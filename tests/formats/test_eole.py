"""Folders in eole's layout, each against the trainkit run that it was rewritten from."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import trainkit
from tests.eole_folders import edit_json, edit_weights, eole_name, write_eole_run
from tests.ranks import train_on
from tests.support import LANGUAGE_MODEL, SUBWORDS, Project, write_lines
from trainkit.errors import UserError
from trainkit.formats.opening import open_model

SIZES = {"layers": 2, "hidden_size": 32, "heads": 2, "transformer_ff": 48}
TRANSLATION = {"architecture": "transformer", **SIZES}
LM = {"architecture": "transformer_lm", **SIZES}
ROTARY = {"embeddings": {"position_encoding_type": "Rotary"}}
LINES = ["red dog runs", "cat", "small green house under garden", "zebra"]


def train_both(project, model, *overrides, **config):
    data = LANGUAGE_MODEL if model["architecture"] == "transformer_lm" else ()
    project.train(*data, f"model={json.dumps(model)}", "training.train_steps=2", *overrides)
    return write_eole_run(project, model, **config)


def outputs(model, **decoding):
    return list(trainkit.predict(model, LINES, with_score=True, max_length=6, **decoding))


def assert_go_on_alike(project, *overrides):
    for parent in ("run", "eole"):
        keys = f"training={{train_from: {parent}, reset_optim: keep_states, train_steps: 1}}"
        project.train(*overrides, "model=", keys, run=f"after {parent}")
    project.assert_same_run("after run", "after eole")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("original"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        train_both(project, TRANSLATION)
    return project


@pytest.fixture
def eole(original, project):
    """A copy to edit, in the working directory."""
    return shutil.copytree(original.folder / "eole", project.folder / "eole", symlinks=True)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        (TRANSLATION, SUBWORDS),
        (
            TRANSLATION
            | {"share_embeddings": True, "share_decoder_embeddings": True, "generator_bias": False},
            (*SUBWORDS, "share_vocab=true", "decoder_start_token=</s>"),
        ),
        (
            TRANSLATION | {"embeddings": {"position_encoding_type": "Learned", "n_positions": 20}},
            ("bos_token=<go>", "unk_token=<what>"),
        ),
        (TRANSLATION | {"decoder": {"layers": 1}, "position_encoding_type": "SinusoidalConcat"}, ()),
        (TRANSLATION | {"add_qkvbias": True, "add_final_linear_bias": True, "add_ffnbias": True}, ()),
        (LM | ROTARY | {"mlp_activation_fn": "gated-silu", "layer_norm": "rms", "heads_kv": 1}, ()),
        (LM | ROTARY | {"rope_config": {"rotary_interleave": False, "rotary_theta": 50}}, SUBWORDS),
        (
            LM | {"head_dim": 8, "query_norm": True, "key_norm": True, "sliding_window": 3},
            ("decoder_start_token=''",),
        ),
    ],
)
def test_it_predicts_and_goes_on_as_the_run_that_it_was_rewritten_from(project, model, overrides):
    folder = train_both(project, model, *overrides)
    assert outputs(folder) == outputs(project.run)
    assert_go_on_alike(project, *(LANGUAGE_MODEL[1:] if model["architecture"] == "transformer_lm" else ()))


ONMT = {"src_subword_type": "bpe", "src_onmttok_kwargs": {"mode": "aggressive", "joiner_annotate": True}}


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (
            ["bpe", "prefix", "tokendrop"],
            {"bpe": {}, "prefix": {"src_prefix": "<2de>", "tgt_prefix": "<de>"}},
        ),
        (
            ["onmt_tokenize", "filtertoolong"],
            {"onmt_tokenize": ONMT, "filtertoolong": {"src_seq_length": 12}},
        ),
    ],
)
def test_its_transforms_act_in_prediction_and_in_further_training(project, names, options):
    if "onmt_tokenize" in names:
        pytest.importorskip("pyonmttok")
    write_lines(project.folder / "codes", ["#version: 0.2", "d o", "do g</w>", "r e", "a t</w>", "e n</w>"])

    def with_codes(path):
        return options | {names[0]: options[names[0]] | {"src_subword_model": path}}

    keys = f"transforms={json.dumps(names)}", f"transforms_configs={json.dumps(with_codes('codes'))}"
    configs = with_codes("${MODEL_PATH}/codes")
    configs[names[0]] |= {"tgt_subword_model": "unread", "src_subword_vocab": "", "src_vocab_threshold": 0}
    folder = train_both(project, TRANSLATION, *keys, "share_vocab=true", transforms_configs=configs)
    shutil.copy("codes", folder / "step_2")
    assert outputs(folder) == outputs(project.run)
    assert_go_on_alike(project)


def test_a_tokenizer_that_only_the_corpora_list_is_applied(project):
    data = {"main": {"transforms": ["sentencepiece", "filtertoolong"]}}
    folder = train_both(project, TRANSLATION, *SUBWORDS, transforms=[], data=data)
    assert outputs(folder) == outputs(project.run)


def test_a_run_a_step_and_a_copy_without_links_are_one_model(original, eole, tmp_path):
    expected = outputs(original.run)
    plain = shutil.copytree(eole / "step_2", tmp_path / "plain")
    unfinished = shutil.copytree(plain, eole / "step_10")
    (unfinished / "config.json").unlink()
    assert outputs(eole) == outputs(eole / "step_2") == outputs(plain) == expected
    assert open_model(eole).name == str(eole / "step_2")
    for link in [each for each in eole.iterdir() if each.is_symlink()]:
        link.unlink()
    assert outputs(eole) == expected
    files = original.folder / "valid.src", original.folder / "valid.tgt"
    assert trainkit.evaluate(eole, *files, metrics=[]) == trainkit.evaluate(original.run, *files, metrics=[])


def test_weights_may_be_in_shards_and_16_bits(original, eole):
    weights = load_file(eole / "model.00.safetensors")
    later = {name: weights.pop(name).bfloat16() for name in list(weights)[::2]}
    save_file(
        {name: each.clone() for name, each in weights.items()}, eole / "step_2" / "model.00.safetensors"
    )
    save_file(later, eole / "step_2" / "model.01.safetensors")
    read = open_model(eole).weights()
    for name, each in original.tensors(part="model").items():
        assert read.read(name).equal(each.bfloat16() if eole_name(name) in later else each)


def test_keys_mean_what_they_mean_to_eole(eole):
    def architecture(**keys):
        edit_json(eole / "config.json", lambda config: config.update(model=TRANSLATION | keys))
        return open_model(eole).description.architecture

    windowed = architecture(sliding_window=4)
    assert (windowed.encoder.sliding_window, windowed.decoder.sliding_window) == (0, 4)
    assert architecture(embeddings={"position_shift": 2, "n_positions": 9}) == architecture()
    assert architecture(**ROTARY, rope_config={"scaling_type": "linear"}) == architecture(**ROTARY)
    own = architecture(**ROTARY, rope_config={"rotary_theta": 7}, decoder={"rope_config": {"rotary_dim": 4}})
    assert (own.encoder.rope_config.rotary_theta, own.decoder.rope_config.rotary_theta) == (7, 10000)


def test_the_weights_tell_which_output_biases_add_qkvbias_has_implied(project):
    model = TRANSLATION | {"add_qkvbias": True, "decoder": {"add_final_linear_bias": True}}
    folder = train_both(project, model)
    edit_json(
        folder / "config.json", lambda config: config["model"].update(decoder={}, add_final_linear_bias=True)
    )
    assert outputs(folder) == outputs(project.run)


def test_shifted_learned_positions_lose_their_unused_rows(project):
    model = LM | {"embeddings": {"position_encoding_type": "Learned", "n_positions": 20}}
    folder, name = train_both(project, model), "tgt_emb.pe.weight"
    edit_weights(
        folder, lambda weights: weights.update({name: torch.cat([torch.ones(2, 32), weights[name]])})
    )
    edit_json(
        folder / "config.json", lambda c: c["model"]["embeddings"].update(n_positions=22, position_shift=2)
    )
    assert outputs(folder) == outputs(project.run)


def test_its_decoding_defaults_hold_and_those_that_trainkit_lacks_are_named(original, eole, caplog):
    inference = {"beam_size": 2, "n_best": 2, "temperature": 0.5, "estim_only": True, "gpu_ranks": [0]}
    inference |= {"coverage_penalty": "wu", "beta": -0.0}
    edit_json(eole / "config.json", lambda config: config.update(inference=inference))
    assert outputs(eole) == outputs(original.run, beam_size=2, n_best=2)
    assert "generation settings of the model: estim_only\n" in caplog.text


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model": {"architecture": "rnn"}}, 'model.architecture: "rnn" is not implemented'),
        ({"model": {"decoder": {"decoder_type": "cnn"}}}, "model.decoder.decoder_type"),
        ({"model": TRANSLATION | {"parallel_residual": True}}, "model.parallel_residual: true asks for"),
        ({"model": TRANSLATION | {"decoder": {"num_experts": 4}}}, "model.decoder.num_experts: 4 asks for"),
        ({"model": TRANSLATION | {"embeddings": {"position_encoding_type": "Alibi"}}}, '"Alibi" is not'),
        ({"model": TRANSLATION | {"layer_norm": "gemma-rms"}}, 'layer_norm: "gemma-rms" is not'),
        ({"model": TRANSLATION | {"attn_scaling": 4}}, "attn_scaling: 4 asks for"),
        ({"model": TRANSLATION | ROTARY | {"rope_config": {"scaling_type": "dynamic"}}}, "scaling_type"),
        ({"model": TRANSLATION | {"newer_feature": 1}}, "model.newer_feature: 1 is not a transformer key"),
        ({"model": TRANSLATION | {"heads": "two"}}, "heads"),
        ({"training": {"quant_type": "awq_gemm"}}, "training.quant_type"),
        ({"training": {"dropout": "much"}}, "training.dropout"),
        ({"transforms": ["terminology"]}, "terminology.termbase_path of its config.json is missing"),
        ({"transforms": ["their_own"]}, "lists their_own, which trainkit does not offer"),
        ({"transforms": ["sentencepiece"]}, "src_subword_model"),
        (
            {
                "transforms": ["sentencepiece"],
                "transforms_configs": {"sentencepiece": {"src_vocab_threshold": 5}},
            },
            "src_vocab_threshold: 5 asks for",
        ),
        ({"inference": {"beam_size": 0}}, "beam_size"),
        ({"model": TRANSLATION | {"layers": 1}}, "transformer_layers.1.* is surplus"),
        ({"model": TRANSLATION | {"add_ffnbias": True}}, "gate_up_proj.bias is missing"),
        (
            {"model": TRANSLATION | {"transformer_ff": 40}},
            r"gate_up_proj.weight is \[48, 32\], not \[40, 32\]",
        ),
        (
            {"model": TRANSLATION | {"share_decoder_embeddings": True}},
            "generator.weight differs from tgt_emb",
        ),
    ],
)
def test_what_is_not_implemented_or_does_not_add_up_is_refused_by_name(eole, keys, named):
    edit_json(eole / "config.json", lambda config: config.update(keys))
    with pytest.raises(UserError, match=named):
        outputs(eole)


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "model.00.safetensors"])
def test_a_file_that_was_cut_short_is_named(eole, name):
    (eole / name).write_bytes((eole / name).read_bytes()[:100])
    with pytest.raises(UserError, match=name):
        outputs(eole)


def test_a_model_that_diverged_is_refused(eole):
    edit_weights(eole, lambda weights: weights["generator.bias"][5:6].fill_(torch.nan))
    with pytest.raises(UserError, match=r"generator\.bias holds NaN"):
        outputs(eole)


def test_eoles_lora_is_refused(eole):
    save_file(
        {"decoder.transformer_layers.0.mlp.up_proj.lora_A": torch.ones(2)},
        eole / "step_2" / "model.00.safetensors",
    )
    with pytest.raises(UserError, match="LoRA adapter of eole"):
        outputs(eole)


def test_its_run_folder_is_never_trained_in(project, eole):
    with pytest.raises(UserError, match=r"holds an eole model.*train_from"):
        project.train("training.train_from=eole", run="eole")
    assert project.train("model=", "training.train_from=eole", run="eole/more").step == 6
    assert open_model(eole).name == str(eole / "step_2")


@pytest.mark.parametrize(
    ("reset", "first_step", "updates", "rate"),
    [("none", 3, 4, 0.003), ("states", 3, 2, 0.003), ("keep_states", 1, 6, 0.01), ("all", 1, 4, 0.01)],
)
def test_reset_optim_says_what_is_kept(project, eole, reset, first_step, updates, rate):
    keys = f"training={{train_from: eole, reset_optim: {reset}, train_steps: 4, learning_rate: 0.01}}"
    project.train("model=", "report_every=1", keys)
    rows = project.rows("train")
    assert (rows[0]["step"], rows[0]["learning_rate"]) == (first_step, rate)
    assert project.tensors()["optimizer.generator.weight.step"] == updates
    assert not any(project.run.glob(".*.tmp"))


def test_a_run_goes_on_without_the_folder_that_it_began_from(project, eole):
    project.train("model=", "training.train_from=eole", run="whole")
    project.train("model=", "training={train_from: eole, train_steps: 4}")
    shutil.rmtree(eole)
    project.train("model=", "training.train_from=eole")
    ours, whole = project.tensors(), project.tensors(run="whole")
    assert all(ours[name].equal(each) for name, each in whole.items())


class Unsafe:
    pass


def other_library(content):
    for own in content["optimizer"]["state"].values():
        own["kahan_comp"] = None


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content.update(extra=Unsafe()),
        lambda content: content["optimizer"]["param_groups"][0]["params"].pop(),
        other_library,
    ],
)
def test_moments_that_cannot_be_used_are_said_to_be_left_out(project, eole, caplog, change):
    content = torch.load(eole / "optimizer.pt")
    change(content)
    torch.save(content, eole / "optimizer.pt")
    project.train("model=", "training={train_from: eole, train_steps: 3}")
    assert "optimizer.pt are not carried over" in caplog.text
    assert project.tensors()["optimizer.generator.weight.step"] == 1


def test_without_its_optimizer_it_starts_at_step_1_and_takes_an_adapter(project, eole):
    (eole / "step_2" / "optimizer.pt").unlink()
    project.train("model=", "training={train_from: eole, train_steps: 1, lora_layers: linear_query}")
    assert project.steps() == [1] and outputs(project.run) != outputs(eole)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero_stage: 3", "tensor_parallel_size: 2"])
def test_ranks_take_their_shares_of_its_state(project, eole, layout):
    keys = (
        "model=",
        "training={train_from: eole, micro_batches_per_step: 2, dropout: 0, attention_dropout: 0}",
    )
    project.train(*keys, run="one")
    train_on(2, project, *keys, f"training={{{layout}}}")
    project.assert_same_curve("run", "one")


@pytest.mark.parametrize("start", ["", "<|im_start|>"])
def test_a_converted_model_keeps_its_tokenizer_and_eoles_start_and_end_tokens(make_tuning, tmp_path, start):
    tuning = make_tuning("qwen3")
    published, folder = open_model(tuning.base), tmp_path / "converted"
    folder.mkdir()
    weights, shape, codec = (
        published.weights(),
        published.description.architecture,
        published.description.codec,
    )
    save_file(
        {eole_name(name): weights.read(name) for name in weights.meta_tensors},
        folder / "model.00.safetensors",
    )
    shutil.copy(tuning.base / "tokenizer.json", folder)
    tokens = codec.output_vocabulary.tokens
    specials = {"eos_token": tokens[codec.end_id]}
    vocabulary = {"src": tokens, "tgt": tokens, "specials": specials, "decoder_start_token": start}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    model = shape.decoder.model_dump(exclude_defaults=True) | ROTARY
    model |= shape.model_dump(include={"share_decoder_embeddings", "generator_bias"})
    model["rope_config"] = shape.decoder.rope_config.model_dump(include={"rotary_theta", "rotary_interleave"})
    config = {
        "model": model | {"architecture": "transformer_lm", "huggingface_model": "some/model"},
        "transforms": ["huggingface_tokenize"],
        "transforms_configs": {"huggingface_tokenize": {"path": "/where/it/was/tokenizer.json"}},
        "inference": {"chat_template": codec.tokenizer.chat_template, "optional_eos": [tokens[7]]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    converted = open_model(folder).description.codec
    assert converted.opening() == ([tokens.index(start)] if start else [])
    assert {codec.end_id, 7} <= set(converted.end_ids)
    if not start:
        assert outputs(folder, beam_size=1) == outputs(tuning.base, beam_size=1, chat=False)
    with pytest.raises(UserError, match="would wreck a trained model"):
        trainkit.check(tuning.recipe_file, [f"training={{train_from: {folder}, optim: null}}"])
