"""Adapters in GGUF. With its base, llama.cpp must compute what trainkit's merged model does."""

import json
import subprocess

import gguf
import numpy as np
import pytest
import torch

import trainkit
from tests.exporting.test_gguf import DECODERS, EXPRESSIBLE, TEXT, field, needs_llama_cpp
from tests.hf_models import mostly_slow
from tests.merging.support import assert_refused
from tests.tuning import IN_FULL, QLORA
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.records import Batch

EXACTLY = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "-t", "1")


def llama_cpp(program, *arguments):
    command = [program, "-m", "base.gguf", "-p", TEXT, *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout


@torch.no_grad()
def assert_same_logits(adapter, base="base", dtype=None, within=3e-4):
    trainkit.export(base, "base.gguf", format="gguf", dtype="fp32", force=True)
    trainkit.export(adapter, "lora.gguf", format="gguf-lora", dtype=dtype, force=True)
    ids = np.array(json.loads(llama_cpp("llama-tokenize", "--ids", "--log-disable")))
    llama_cpp("llama-debug", "--lora", "lora.gguf", "--save-logits", *EXACTLY)
    models = [read_model(open_model(each), torch.device("cpu")) for each in (adapter, base)]
    batch = Batch(None, None, ids, ids, np.array([len(ids)]), 1)
    merged, plain = (each.lm_head.logits(each(batch))[-1] for each in models)
    if "gelu" in models[0].architecture.decoder.mlp_activation_fn:
        within = 0.02  # Its GELU is a table in fp16.
    assert (merged - plain).abs().max() > 5 * within
    np.testing.assert_allclose(np.fromfile("data/llamacpp-base.bin", np.float32), merged, atol=within)


@needs_llama_cpp
@pytest.mark.parametrize("family", mostly_slow(DECODERS, "llama"))
def test_llama_cpp_gives_the_merged_model_s_logits(make_tuning, family):
    make_tuning(family, **EXPRESSIBLE.get(family, {})).train()
    assert_same_logits("run")


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", "lora_embedding: true, lora_layers: [all-linear, generator], lora_rank_stabilized: true"),
        ("phi3", "lora_layers: [linear_query, linear_values, up_proj]"),
        ("mixtral", "lora_layers: [experts.1.down_proj]"),
    ],
)
def test_embeddings_and_parts_of_a_fused_or_stacked_layer(make_tuning, family, keys):
    make_tuning(family, **EXPRESSIBLE.get(family, {})).train(f"training={{{keys}}}")
    assert_same_logits("run")


@needs_llama_cpp
@pytest.mark.slow
def test_an_adapter_from_peft_with_a_rank_and_an_alpha_for_each_layer(tuning):
    tuning.peft_adapter(rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 3})
    assert_same_logits("theirs")
    assert_same_logits("theirs", dtype="fp16", within=0.02)
    assert_same_logits("theirs", dtype="bf16", within=0.1)


@needs_llama_cpp
@pytest.mark.slow
def test_an_adapter_on_a_base_trained_here_with_interleaved_rope(tuning):
    shape = (
        "model={architecture: transformer_lm, layers: 2, hidden_size: 64, heads: 4, transformer_ff: 64,"
        " position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu,"
        " generator_bias: false, rope_config: {rotary_interleave: true}}"
    )
    tokenizer = ("transforms=[huggingface_tokenize]", "transforms_configs.huggingface_tokenize.path=base")
    tuning.train(IN_FULL, "training.train_from=", shape, *tokenizer, run="first")
    tuning.train("training.train_from=first")
    assert_same_logits("run", base="first")


def test_the_file_is_an_adapter_s_and_says_what_it_loses(tuning, caplog):
    tuning.train(QLORA, "inference.system_prompt=Be brief.")
    reader = gguf.GGUFReader(tuning.export("lora.gguf", format="gguf-lora"))
    keys = ("general.type", "general.architecture", "adapter.type", "adapter.lora.alpha")
    assert [field(reader, each) for each in keys] == ["adapter", "llama", "lora", 12]
    assert {each.tensor_type.name for each in reader.tensors} == {"F32"}
    assert len(reader.tensors) == 2 * 7 * 2
    assert "quantized base" in caplog.text
    assert "base's system prompt" in caplog.text
    assert_refused("--original-base is for", tuning.export, "x", format="gguf-lora", original_base=True)
    assert_refused("choose from fp32", tuning.export, "x", format="gguf-lora", dtype="q4_0")
    assert_refused("not an adapter", tuning.export, "x", run="base", format="gguf-lora")


@pytest.mark.parametrize(
    ("override", "lacking"),
    [
        ("training.use_dora=true", "DoRA"),
        ("added_tokens=[<tool>]", "trained rows"),
        ("training.modules_to_save=[final_norm]", "fully trained weight"),
        ("training.lora_embedding=true", "are tied"),
        ("model.rope_config.rotary_theta=500", "settings that the recipe changed"),
    ],
)
def test_what_the_file_cannot_hold_is_refused(make_tuning, override, lacking):
    tuning = make_tuning(tie_word_embeddings=True)
    tuning.train(override, "training.train_steps=1")
    assert_refused(lacking, tuning.export, "lora.gguf", format="gguf-lora")
    assert not list(tuning.folder.glob("*lora.gguf*"))
