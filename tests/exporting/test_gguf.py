"""GGUF exports, as llama.cpp and other readers see them."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

import trainkit
from tests.hf_models import mostly_slow
from tests.marks import quick_or_slow
from tests.merging.support import assert_refused, edit_json, json_of
from tests.tokenizers import CHATML, SENTENCES
from tests.tuning import our_logits, their_logits, write_published
from trainkit.exporting.gguf_k_quants import k_quantized
from trainkit.exporting.gguf_metadata import check_expressible
from trainkit.exporting.gguf_tokenizer import _PRE_TOKENIZERS
from trainkit.families.registry import FAMILIES, read_config
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.records import Batch

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")

DECODERS = [name for name, each in FAMILIES.items() if each.gguf or each.carried]
LENGTH = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, LENGTH: 32}
YARN = {"rope_type": "yarn", "factor": 4.0, LENGTH: 64}
# The changes that llama.cpp needs to a family's tiny model.
EXPRESSIBLE = {
    "mixtral": {"sliding_window": None},
    "olmo2": {"head_dim": 16, "attention_bias": False},
    "olmo3": {"head_dim": 16},
    "olmoe": {"clip_qkv": None, "num_key_value_heads": 4},
    "phi3": {"sliding_window": None},
    "qwen3_moe": {"decoder_sparse_step": 1, "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
}
NARROW = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
VARIANTS = [
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_scaling": LLAMA3}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ("qwen2", {"rope_scaling": YARN}),
    ("phi3", {LENGTH: 256, "max_position_embeddings": 1024}),
    ("gpt_neox", {"use_parallel_residual": False, "tie_word_embeddings": True}),
    ("gemma2", {"layer_types": ["full_attention"] * 2}),
    ("gemma2", {"num_hidden_layers": 46, **NARROW}),
    ("gemma3_text", {"sliding_window_pattern": 1, "tie_word_embeddings": False}),
    ("gemma3_text", {"num_hidden_layers": 62, **NARROW}),
]
TEXT = " 12345 ".join(SENTENCES[:6]) + "\n  é中 It'sGood"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def field(reader, key):
    return reader.fields[key].contents()


def exported(family, dtype="fp32", **keys):
    write_published(Path("model"), family, **EXPRESSIBLE.get(family, {}) | keys)
    return trainkit.export("model", "out", format="gguf", dtype=dtype)


def llama_cpp(program, *arguments):
    return subprocess.run([program, "-m", "out", *arguments], capture_output=True, check=True).stdout


def assert_same_ids(text=TEXT):
    codec = open_model("model").description.codec
    ids = json.loads(llama_cpp("llama-tokenize", "--ids", "--log-disable", "-p", text))
    assert ids == codec.opening() + codec.tokenizer.encode(text)
    return np.array(ids)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "keys"),
    quick_or_slow(
        [*((each, {}) for each in DECODERS), *VARIANTS], ("llama", {}), ("gemma3", {}), ("granitemoe", {})
    ),
    ids=str,
)
@torch.no_grad()
def test_llama_cpp_gives_the_same_ids_and_logits(family, keys):
    exported(family, **keys)
    ids = assert_same_ids()
    exactly = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "-t", "1")
    llama_cpp("llama-debug", "-p", TEXT, "--save-logits", *exactly)
    model = read_model(open_model("model"), torch.device("cpu"))
    ours = model.lm_head.logits(model(Batch(None, None, ids, ids, np.array([len(ids)]), 1)))[-1]
    # Its GELU is a table in fp16.
    within = 0.02 if "gelu" in model.architecture.decoder.mlp_activation_fn else 2e-4
    np.testing.assert_allclose(np.fromfile("data/llamacpp-out.bin", np.float32), ours, atol=within)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "whole_words"), [each for each in _PRE_TOKENIZERS if each[0][-1] == "bytes"], ids=range(5)
)
def test_llama_cpp_splits_as_each_known_pattern_does(steps, whole_words):
    write_published(Path("model"), tokenizer="bytes")
    pipeline = json_of("model/tokenizer.json")
    split = {"type": "Split", "pattern": {"Regex": steps[0]}, "behavior": "Removed", "invert": True}
    sequence = {
        "type": "Sequence",
        "pretokenizers": [split, pipeline["pre_tokenizer"] | {"use_regex": False}],
    }
    edit_json(
        "model/tokenizer.json",
        pre_tokenizer=sequence,
        model=pipeline["model"] | {"ignore_merges": whole_words},
    )
    edit_json("model/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    trainkit.export("model", "out", format="gguf")
    assert_same_ids(f"{TEXT} tHe the'the .the\n\n/the")


@pytest.mark.parametrize("strips", [False, True])
def test_the_name_says_phi_3_only_if_special_tokens_strip_spaces(strips):
    count = write_published(Path("model"), spare_rows=1)
    added = json_of("model/tokenizer.json")["added_tokens"]
    added += [added[0] | {"id": count, "content": "<|endoftext|>"}]
    edit_json(
        "model/tokenizer.json", added_tokens=[each | {"rstrip": strips and each["id"] == 2} for each in added]
    )
    edit_json("model/tokenizer_config.json", legacy=True)
    name = shutil.copytree("model", "tuned" if strips else "from-Phi-3")
    reader = gguf.GGUFReader(trainkit.export(name, "out", format="gguf"))
    assert ("Phi-3" in field(reader, "general.name")) == strips
    if shutil.which("llama-tokenize") and strips:
        assert_same_ids("one</s>\n two")


@pytest.mark.parametrize(
    "family", mostly_slow(["llama", "mistral", "qwen2", "qwen3", "gpt2"], "llama", "gpt2")
)
def test_transformers_reads_the_gguf_file_as_the_same_model(family):
    # Its reader takes these sizes from no file.
    sizes = {"qwen3": {"head_dim": 128}, "gpt2": {"n_inner": 256, "n_positions": 1024}}.get(family, {})
    exported(family, tie_word_embeddings=family in ("qwen2", "gpt2"), **sizes)
    Path("folder").mkdir()
    Path("out").rename("folder/model.gguf")
    model = transformers.AutoModelForCausalLM.from_pretrained("folder", gguf_file="model.gguf")
    torch.testing.assert_close(their_logits(model.eval()), our_logits("model"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", mostly_slow(DECODERS, "mixtral"))
def test_each_tensor_is_one_of_the_architecture_s_and_routers_stay_exact(family):
    reader = gguf.GGUFReader(exported(family, "q8_0"))
    (arch,) = (
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == field(reader, "general.architecture")
    )
    known = {
        gguf.TENSOR_NAMES[each].format(bid=layer) for each in gguf.MODEL_TENSORS[arch] for layer in range(4)
    }
    assert {each.name.rpartition(".")[0] for each in reader.tensors} <= known
    for tensor in reader.tensors:
        if "gate_inp" in tensor.name or "_exps" in tensor.name:
            assert (tensor.tensor_type.name, len(tensor.shape)) == (
                ("Q8_0", 3) if "_exps" in tensor.name else ("F32", 2)
            )


def spec_of(family, **keys):
    config = {"model_type": family, **FAMILIES[family].tiny, **EXPRESSIBLE.get(family, {}), **keys}
    return read_config(config, "config.json").architecture


@pytest.mark.parametrize(
    ("family", "keys", "setting"),
    [
        ("llama", {"hidden_act": "gelu"}, "mlp_activation_fn"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 8.0}}, "rope_config.scaling_type"),
        ("qwen2", {"rope_scaling": LLAMA3}, "rope_config.scaling_type"),
        ("qwen3", {"attention_bias": True}, "add_final_linear_bias"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "full_attention_layers"),
        ("gemma2", {"final_logit_softcapping": None}, "logit_softcap"),
        ("gemma2", {"tie_word_embeddings": False}, "share_decoder_embeddings"),
        ("gemma3_text", {"sliding_window_pattern": 3}, "full_attention_layers"),
        ("smollm3", {"no_rope_layer_interval": 2}, "nope_layers"),
        ("qwen3_moe", {"norm_topk_prob": False}, "moe_renormalize"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "dense_layers"),
        ("olmoe", {"norm_topk_prob": True}, "moe_renormalize"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmo2", {"head_dim": 32}, "head_dim"),
    ],
    ids=str,
)
def test_what_llama_cpp_hard_codes_is_refused_by_name(family, keys, setting):
    check_expressible(spec_of(family), FAMILIES[family].gguf)
    assert_refused(f"model.{setting} is", check_expressible, spec_of(family, **keys), FAMILIES[family].gguf)


def test_a_setting_that_no_architecture_names_is_refused():
    plain = spec_of("llama")
    changed = plain.model_copy(update={"decoder": plain.decoder.model_copy(update={"embedding_norm": True})})
    assert_refused("model.embedding_norm is", check_expressible, changed, FAMILIES["llama"].gguf)
    write_published(Path("model"), "olmoe")
    assert_refused("olmoe cannot express", trainkit.export, "model", "out", format="gguf")


@pytest.mark.parametrize(("dtype", "within"), [(None, 1e-3), ("q8_0", 0.01), ("q4_0", 0.12)])
def test_gguf_s_types_and_tokenizer(caplog, dtype, within):
    count = write_published(Path("model"), "qwen2", spare_rows=3, intermediate_size=72)
    edit_json("model/generation_config.json", eos_token_id=[count - 1, count - 3])
    trainkit.export("model", "exact", format="gguf", dtype="fp32")
    reader = gguf.GGUFReader(trainkit.export("model", "small", format="gguf", dtype=dtype))
    types = {each.name: each.tensor_type.name for each in reader.tensors}
    wanted = {"blk.1.ffn_up": (dtype or "f16").upper(), "blk.0.ffn_down": "F16", "output_norm": "F32"}
    assert {name: types[f"{name}.weight"] for name in wanted} == wanted
    assert ("stay in f16" in caplog.text) == bool(dtype)
    for ours, exact in zip(reader.tensors, gguf.GGUFReader("exact").tensors, strict=True):
        error = gguf.dequantize(ours.data, ours.tensor_type) - exact.data
        assert np.linalg.norm(error) < within * np.linalg.norm(exact.data)
    ends = [field(reader, f"tokenizer.ggml.{each}_token_id") for each in ("eos", "eot")]
    assert (ends, field(reader, "tokenizer.chat_template")) == ([count - 1, count - 3], CHATML)
    assert field(reader, "tokenizer.ggml.token_type")[-7:] == [1, 3, 3, 3, 5, 5, 5]


SYMMETRIC = {"method": "rtn", "symmetric": True, "group_size": 32}
KEPT = [
    ("llama", SYMMETRIC, ["Q4_0"]),
    ("phi3", {"method": "rtn", "group_size": 64}, ["Q4_1"]),
    ("llama", {"method": "gptq", "target_bits": 6.5, "window": 32, "windows": 4}, ["Q4_1", "Q8_0"]),
    ("llama", SYMMETRIC | {"bits": 3}, ["Q4_0"]),
    ("llama", {"method": "w8a8", "window": 32, "windows": 4}, ["Q8_0"]),
    ("gpt2", {"method": "int8"}, ["Q8_0"]),
    *((each, SYMMETRIC, ["Q4_0"]) for each in ("gemma2", "granitemoe", "gpt_neox")),
]


@pytest.mark.parametrize(("family", "options", "types"), quick_or_slow(KEPT, *KEPT[:2]), ids=str)
def test_a_quantized_model_keeps_its_codes(family, options, types):
    write_published(Path("model"), family, **EXPRESSIBLE.get(family, {}))
    trainkit.quantize("model", "small", **options)
    trainkit.export("small", "unpacked")
    ours, theirs = (
        gguf.GGUFReader(trainkit.export(each, f"{each}.gguf", format="gguf", dtype="fp32")).tensors
        for each in ("small", "unpacked")
    )
    assert {each.tensor_type.name for each in ours} == {"F32", *types}
    for one, other in zip(ours, theirs, strict=True):
        # A step of the grid is at least 1 / 255 of its range, and fp16 is finer.
        found, within = gguf.dequantize(one.data, one.tensor_type), 2e-3 * np.abs(other.data).max()
        np.testing.assert_allclose(found, other.data, atol=within, err_msg=one.name)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "fp8"}, "levels of fp8"), (SYMMETRIC | {"group_size": 16}, "groups of 16")],
)
def test_codes_that_no_type_holds_are_refused(options, message):
    write_published(Path("model"))
    trainkit.quantize("model", "small", **options)
    assert_refused(message, trainkit.export, "small", "out", format="gguf")


@pytest.mark.parametrize(("name", "steps"), [("Q4_K", 15), ("Q5_K", 31), ("Q6_K", 63)])
def test_a_k_quant_is_as_fine_as_plain_rounding_with_exact_scales(name, steps):
    weight = torch.randn(2, 8, 512, generator=torch.Generator().manual_seed(0))
    weight[0, 0], weight[0, 1], weight[0, 2] = 0, 0.5, weight[0, 2].abs()
    found = gguf.dequantize(k_quantized(weight, name).numpy(), gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(found[0, :2], weight[0, :2], atol=1e-3)
    groups = weight.view(-1, 32)
    noise = ((groups.amax(1) - groups.amin(1)) / steps).square().mean() / 12
    assert np.square(found - weight.numpy()).mean() < 1.05 * noise


def test_q4_k_m_mixes_types_by_layer_and_width():
    tensors = gguf.GGUFReader(exported("llama", "q4_k_m", hidden_size=256, num_hidden_layers=2)).tensors
    types = {each.name.removesuffix(".weight"): each.tensor_type.name for each in tensors}
    wanted = {"output": "Q6_K", "token_embd": "Q4_K", "blk.0.attn_v": "Q4_K", "blk.1.attn_v": "Q6_K"}
    assert types.items() >= (wanted | {"blk.0.ffn_down": "Q5_0", "blk.1.ffn_down": "Q8_0"}).items()
