"""GGUF and CTranslate2 exports, as those projects' own readers see them."""

from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import torch

import trainkit
from tests.marks import quick_or_slow
from tests.merging.support import assert_refused, edit_json, edit_tensors, json_of, tensors_of
from tests.support import LANGUAGE_MODEL, SUBWORDS
from tests.tuning import our_logits, some_ids, write_published
from trainkit.families.registry import FAMILIES
from trainkit.formats.opening import open_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
MODELS = [
    *((family, {}) for family in FAMILIES),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("llama", SCALED),
    ("llama", LINEAR),
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_what_a_format_cannot_hold_is_refused_before_any_work(trained):
    write_published(Path("yarn"), "qwen2", **YARN)
    assert_refused("lacks yarn", trainkit.export, "yarn", "out", format="ctranslate2")
    assert_refused("choose --format ctranslate2", trainkit.export, trained.run, "out", format="gguf")
    assert_refused("choose from fp16, q8_0", trainkit.export, "yarn", "out", format="gguf", dtype="int8")
    assert_refused("is a folder", trainkit.export, "yarn", "yarn", format="gguf")
    assert_refused("not a GGUF file", trainkit.export, "yarn", "yarn/config.json", format="gguf", force=True)
    trainkit.quantize("yarn", "small", method="rtn")
    assert_refused("quantized already", trainkit.export, "small", "out", format="ctranslate2")
    write_published(Path("odd"), "mistral", tokenizer="bytes")
    splitter = json_of("odd/tokenizer.json")["pre_tokenizer"] | {"add_prefix_space": True}
    edit_json("odd/tokenizer.json", pre_tokenizer=splitter)
    assert_refused("would tokenize differently", trainkit.export, "odd", "out", format="gguf")


def test_a_name_for_gguf_needs_that_format():
    write_published(Path("model"))
    assert_refused("pass --format gguf", trainkit.export, "model", "out.gguf")


def test_ctranslate2_in_fp16_refuses_a_weight_that_would_be_infinite():
    write_published(Path("model"))
    edit_tensors("model", **{"model.norm.weight": torch.full((64,), 1e6)})
    assert_refused("fp16 cannot", trainkit.export, "model", "out", format="ctranslate2", dtype="fp16")


def assert_same_scores(name, dtype=None, within=2e-4):
    """Log-probabilities of some tokens, each after those before it."""
    codec = open_model(name).description.codec
    folder = str(trainkit.export(name, "out", format="ctranslate2", dtype=dtype, force=True))
    ids = some_ids(min(codec.sizes))
    source, target = (codec.vocabularies[side].tokens_of(ids) for side in ("src", codec.output_side))
    if codec.translates:
        edit_json("out/config.json", decoder_start_token=target[0])
        (found,) = ctranslate2.Translator(folder).score_batch([source], [target[1:]])
    else:
        (found,) = ctranslate2.Generator(folder).score_batch([target])
    logits, is_written = our_logits(name), np.ones(len(ids) - 1, bool)
    if codec.translates and codec.start_id == open_model(name).description.architecture.padding_id:
        logits[:, codec.start_id], is_written = -torch.inf, ids[1:] != codec.start_id  # Marian bans `<pad>`.
    wanted = logits.log_softmax(1)[range(len(ids) - 1), ids[1:]].numpy()
    np.testing.assert_allclose(
        np.array(found.log_probs[: len(wanted)])[is_written], wanted[is_written], atol=within
    )


NOT_IN_CTRANSLATE2 = {
    **dict.fromkeys(["mixtral", "qwen3_moe", "olmoe", "granitemoe"], "num_experts"),
    **dict.fromkeys(["olmo2", "olmo3"], "norm_position"),
    **dict.fromkeys(["ministral3", "mistral3"], "query_scaling_beta"),
}
QUICK = [("llama", SCALED), *((each, {}) for each in ("gpt2", "m2m_100", "marian", "gemma3_text"))]


@pytest.mark.parametrize(("family", "keys"), quick_or_slow(MODELS, *QUICK), ids=str)
def test_ctranslate2_scores_each_family_as_trainkit_does(caplog, family, keys):
    # The export has LongRoPE's short table alone.
    write_published(
        Path("model"), family, **keys, **{"original_max_position_embeddings": 32} if family == "phi3" else {}
    )
    if family in NOT_IN_CTRANSLATE2:
        assert_refused(NOT_IN_CTRANSLATE2[family], trainkit.export, "model", "out", format="ctranslate2")
        return
    assert_same_scores("model")
    assert ("within 32 tokens" in caplog.text) == (family == "phi3")


SHAPES = [
    "{}",
    "{position_encoding_type: SinusoidalConcat, share_decoder_embeddings: true, mlp_activation_fn: gelu}",
    "{position_encoding_type: Learned, n_positions: 40, add_qkvbias: true, add_ffnbias: true,"
    " norm_eps: 0.01}",
    "{position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-gelu,"
    " rope_config: {rotary_dim: 8}}",
]


@pytest.mark.parametrize("kind", [(), LANGUAGE_MODEL], ids=["translation", "language"])
@pytest.mark.parametrize("shape", SHAPES)
def test_ctranslate2_scores_each_shape_as_trainkit_does(project, shape, kind):
    project.train(*SUBWORDS, "share_vocab=true", f"model={shape}", *kind, "training.train_steps=2")
    assert_same_scores("run")
    assert Path("out/sentencepiece.src.model").exists()


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_ctranslate2_translates_as_trainkit_does(trained, dtype):
    lines, folder = (
        trained.lines("valid.src"),
        trainkit.export(trained.run, "out", format="ctranslate2", dtype=dtype),
    )
    results = ctranslate2.Translator(str(folder)).translate_batch(
        [each.split() for each in lines], beam_size=1
    )
    ours = trainkit.predict(trained.run, lines, beam_size=1)
    same = sum(" ".join(each.hypotheses[0]) == own for each, own in zip(results, ours, strict=True))
    assert same >= len(lines) - 2 * bool(dtype)


@pytest.mark.parametrize("format", ["hf", "gguf", "ctranslate2"])
def test_weights_that_are_not_finite_are_not_exported(format):
    write_published(Path("model"))
    edit_tensors("model", model__norm__weight=tensors_of("model")["model.norm.weight"] * torch.nan)
    assert_refused("holds NaN or infinity", trainkit.export, "model", "out", format=format)


def test_an_output_cannot_pose_as_a_checkpoint(trained):
    with pytest.raises(trainkit.UserError, match="taken for a checkpoint"):
        trainkit.export(trained.run, trained.run / "step_99999", format="ctranslate2")
