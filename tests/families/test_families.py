import json
import re
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainkit
from tests.hf_models import FAMILIES, config_of, load_native, load_oracle, mostly_slow, write_model
from trainkit.errors import UserError
from trainkit.families import llama
from trainkit.families.registry import (
    PREFERRED,
    find_modules,
    linear_weight_maps,
    read_config,
    weight_maps,
    write_config,
)
from trainkit.families.rope import read_rope
from trainkit.formats.hf.fusing import part_of
from trainkit.formats.hf.weights import AsHFWeights, HFWeights, write_shards
from trainkit.formats.weights import in_memory
from trainkit.generation.generator import ModelRunner
from trainkit.generation.request import Request, SamplingParams
from trainkit.records import Batch
from trainkit.specs.model import ModelSpec

SPAN = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 4.0, **SPAN}
YARN = {"rope_type": "yarn", "factor": 8.0, **SPAN}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
LONGROPE = {"rope_type": "longrope", "factor": 3.0, "short_factor": [1, 2], "long_factor": [3, 9], **SPAN}
KINDS = ("full_attention", "sliding_attention")
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "llama tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama sizes": ("llama", {"head_dim": 8, "rms_norm_eps": 0.1, "rope_theta": 500.0}),
    "llama bf16 shards": ("llama", {"dtype": torch.bfloat16, "shard_size": "40KB"}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 8.0}}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 100.0}}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "yarn betas": ("qwen3", {"rope_parameters": {**YARN, "beta_fast": 2.0, "beta_slow": 0.1}}),
    "yarn amplitude": ("llama", {"rope_parameters": {**YARN, "attention_factor": 0.8}}),
    "yarn mscale": ("llama", {"rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "mistral window": ("mistral", {"sliding_window": 5}),
    "mistral no window": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2 window": ("qwen2", {**QWEN_WINDOW, "max_window_layers": 0}),
    "qwen2 idle window": ("qwen2", {**QWEN_WINDOW, "max_window_layers": 2, "tie_word_embeddings": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True, **QWEN_WINDOW, "max_window_layers": 0}),
    "qwen2 mixed windows": ("qwen2", {**QWEN_WINDOW, "max_window_layers": 1}),
    "qwen3 listed windows": (
        "qwen3",
        {**QWEN_WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "llama longrope": ("llama", {"head_dim": 4, "rope_parameters": LONGROPE}),
    "phi3 short": ("phi3", {"original_max_position_embeddings": 70}),
    "phi3 amplitude": (
        "phi3",
        {"partial_rotary_factor": 0.25, "rope_scaling": {**LONGROPE, "rope_type": "su"}},
    ),
    "phi3 plain": ("phi3", {"rope_scaling": None, "sliding_window": None, "tie_word_embeddings": True}),
    "gemma2 no caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma3 all sliding": ("gemma3_text", {"sliding_window_pattern": 6, "attention_bias": True}),
    "gemma3 all scaled": (
        "gemma3_text",
        {"rope_scaling": None, "rope_parameters": dict.fromkeys(KINDS, YARN | {"rope_theta": 500.0})},
    ),
    "olmo3 own bases": (
        "olmo3",
        {"rope_parameters": {kind: {"rope_theta": 10.0 + len(kind) ** 2} for kind in KINDS}},
    ),
    "smollm3 listed": ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": False, "mlp_bias": True}),
    "neox in series": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0},
    ),
    "qwen3_moe listed": (
        "qwen3_moe",
        {"decoder_sparse_step": 1, "mlp_only_layers": [1], "norm_topk_prob": True, **QWEN_WINDOW},
    ),
    "olmoe renormalized": ("olmoe", {"norm_topk_prob": True, "attention_bias": True, "clip_qkv": None}),
    "mistral3 of mistral": (
        "mistral3",
        {"text_config": llama.TINY | {"sliding_window": 5}, "tie_word_embeddings": True},
    ),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": None, "activation_function": "gelu"}),
    "gpt2 fp16 shards": ("gpt2", {"dtype": torch.float16, "shard_size": "40KB", "layer_norm_epsilon": 0.1}),
    "gpt2 fast gelu": ("gpt2", {"activation_function": "gelu_fast", "reorder_and_upcast_attn": True}),
    "m2m untied": ("m2m_100", {"tie_word_embeddings": False, "pad_token_id": 3}),
    "m2m unlike stacks": (
        "m2m_100",
        {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32},
    ),
}
SOURCE, TARGET = (np.random.default_rng(size).integers(4, 96, size) for size in (11, 70))


def native_logits(model):
    source = (SOURCE, np.array([len(SOURCE)])) if model.encoder else (None, None)
    return model.lm_head.logits(model(Batch(*source, TARGET, TARGET, np.array([len(TARGET)]), 1)))


@torch.no_grad()
def oracle_logits(model):
    source, target = torch.from_numpy(SOURCE)[None], torch.from_numpy(TARGET)[None]
    output = model(source, decoder_input_ids=target) if model.config.is_encoder_decoder else model(target)
    return output.logits[0]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def write_weights(folder, config, weights):
    folder.mkdir(exist_ok=True)
    renamed = AsHFWeights(config, weights)
    write_shards(folder, renamed.meta_tensors, map(renamed.read, renamed.meta_tensors))


def export(folder, model, source=None):
    config = write_config(model.architecture, 96, source)
    write_weights(folder, config, in_memory(dict(model.named_parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return config


def tensors_in(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def architecture_of(**config):
    return read_config(config, "config.json").architecture


def changed(architecture, decoder=(), **keys):
    values = architecture.model_dump() | keys
    values["decoder"].update(decoder)
    return ModelSpec.model_validate(values)


@pytest.mark.parametrize("variant", mostly_slow(VARIANTS, *FAMILIES, "yarn", "llama3", "qwen2 mixed windows"))
def test_logits_equal_transformers_and_survive_a_round_trip(tmp_path, monkeypatch, variant):
    family, keys = deepcopy(VARIANTS[variant])
    first, second = tmp_path / "first", tmp_path / "second"
    expected, model = oracle_logits(write_model(first, family, **keys)), load_native(first)
    assert_close(native_logits(model), expected)

    weights, config = (
        HFWeights(first, config_of(first)),
        write_config(model.architecture, 96, config_of(first)),
    )
    assert list(weights.meta_tensors) == [name for name, _ in model.named_parameters()]
    monkeypatch.setattr("trainkit.formats.hf.weights._SHARD_BYTES", 100_000)
    write_weights(second, config, weights)
    (second / "config.json").write_text(json.dumps(config))
    stored = tensors_in(first)
    carried = {name: each for name, each in stored.items() if name.startswith(FAMILIES[family].carried)}
    torch.testing.assert_close(tensors_in(second) | carried, stored, atol=0, rtol=0)
    if carried:
        return  # Only an export writes those.
    assert_close(oracle_logits(load_oracle(second)), expected)


# A cache under LongRoPE is tested with the generator, which rebuilds it.
@pytest.mark.parametrize(
    "variant",
    mostly_slow(
        [*(each for each in FAMILIES if each != "phi3"), "yarn", "mistral window"], "gemma2", "m2m_100"
    ),
)
def test_cached_decoding_equals_transformers(tmp_path, variant):
    family, keys = deepcopy(VARIANTS[variant])
    expected = oracle_logits(write_model(tmp_path, family, **keys)).log_softmax(-1)
    runner = ModelRunner(load_native(tmp_path))
    cache, logits = runner.prefill([Request(TARGET[:2].tolist(), SOURCE.tolist(), SamplingParams((0,), 100))])
    for place in range(2, len(TARGET)):
        assert_close(logits[0].log_softmax(0), expected[place - 1])
        (logits,) = runner.decode([cache], [np.array([TARGET[place]])])


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_take_transformers_defaults(family):
    spelt_out = transformers.AutoConfig.for_model(family).to_dict()
    assert read_config({"model_type": family}, "") == read_config(spelt_out, "")


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "gpt2", "mixtral"))
def test_weight_maps_name_all_of_transformers_modules(tmp_path, family):
    modules = dict(write_model(tmp_path, family).named_modules(remove_duplicate=False))
    weighted = {name: type(each).__name__ for name, each in modules.items() if hasattr(each, "weight")}
    weighted |= {name: "stack" for name, each in modules[""].named_parameters() if each.ndim == 3}
    weighted = {name: kind for name, kind in weighted.items() if "Sinusoidal" not in kind}
    links = weight_maps(config_of(tmp_path), in_memory=True)
    weighted = {
        name: kind for name, kind in weighted.items() if not {*name.split(".")} & {*FAMILIES[family].carried}
    }
    assert sorted(link.hf for link in links) == sorted(weighted)
    linear_modules = {module for link in linear_weight_maps(config_of(tmp_path)) for module in link.native}
    linear = {
        name: kind == "Conv1D" for name, kind in weighted.items() if kind in ("Linear", "Conv1D", "stack")
    }
    assert {link.hf: link.transposed for link in links if link.native[0] in linear_modules} == linear


@pytest.mark.parametrize("family", FAMILIES)
def test_a_recipe_picks_a_module_by_its_hugging_face_name(family):
    config = {"model_type": family, **FAMILIES[family].tiny}
    for each in weight_maps(config):
        assert each.native[0] in find_modules([each.hf.rpartition(".")[2]], architecture_of(**config))


@pytest.mark.parametrize(
    ("family", "meaning"),
    [("llama", "mlp_norm"), ("gemma2", "self_attn_output_norm"), ("olmo2", "self_attn_output_norm")],
)
def test_a_name_on_which_families_disagree_goes_by_the_nearest(family, meaning):
    found = find_modules(["layers.0.post_attention_layernorm"], architecture_of(model_type=family))
    assert found == [f"decoder.layers.0.{meaning}"]


def test_both_spellings_of_rotary_settings_agree():
    new = architecture_of(model_type="llama", rope_parameters={**LLAMA3, "rope_theta": 5e5})
    assert new == architecture_of(model_type="llama", rope_theta=500000, rope_scaling=LLAMA3)
    assert new.decoder.rope_config.rotary_theta == 5e5


def test_dropout_is_carried_over_and_layerdrop_is_noticed():
    published = read_config({"model_type": "m2m_100", "dropout": 0.3, "encoder_layerdrop": 0}, "")
    assert (published.dropout, published.attention_dropout) == (0.3, 0.1)
    assert [notice.split()[0] for notice in published.notices] == ["decoder_layerdrop"]


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "longrope"}},
            "rope_parameters.long_factor rope_parameters.short_factor",
        ),
        ("llama", {"rope_parameters": {**YARN, "truncate": False}}, "rope_parameters.truncate"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters"),
        ("llama", {"rope_scaling": {**LLAMA3, "low_freq_factor": 9}}, "rope_scaling"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e6}}, "rope_scaling"),
        ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 1e6}}, "rope_theta"),
        ("llama", {"partial_rotary_factor": 0.5, "is_causal": False}, "is_causal partial_rotary_factor"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        (
            "llama",
            {"quantization_config": {"bits": 4}, "hidden_act": "relu2"},
            "hidden_act quantization_config",
        ),
        ("llama", {"hidden_size": "wide", "num_key_value_heads": 5}, "hidden_size num_key_value_heads"),
        ("llama", {"sliding_window": 8, "head_dim": 7}, "head_dim sliding_window"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 16}, "layer_types"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 32}, "use_sliding_window"),
        (
            "gemma2",
            {"use_bidirectional_attention": True, "sliding_window": None},
            "sliding_window use_bidirectional_attention",
        ),
        ("gemma3_text", {"rope_parameters": YARN}, "rope_parameters"),
        (
            "gemma3_text",
            {"rope_parameters": {"sliding_attention": YARN}},
            "rope_parameters.sliding_attention",
        ),
        (
            "gemma3",
            {"text_config": {"use_bidirectional_attention": True}},
            "text_config.use_bidirectional_attention",
        ),
        ("mistral3", {"text_config": {"model_type": "llama"}}, "text_config.model_type"),
        ("ministral3", {"rope_parameters": YARN}, "rope_parameters.llama_4_scaling_beta"),
        ("olmo3", {"rope_theta": 1e4}, "rope_theta"),
        (
            "olmoe",
            {"head_dim": 8, "num_local_experts": 4, "num_experts": 5},
            "head_dim num_experts num_experts_per_tok",
        ),
        ("granite", {"sliding_window": 8, "logits_scaling": 0}, "logits_scaling sliding_window"),
        ("gpt_neox", {"rotary_pct": 0.1, "num_key_value_heads": 2}, "num_key_value_heads rotary_pct"),
        ("phi3", {"rope_scaling": LLAMA3}, "rope_scaling.rope_type"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("mixtral", {"layer_types": ["full_attention"] * 32, "sliding_window": 4}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (
            "gpt2",
            {"scale_attn_weights": False, "add_cross_attention": True},
            "add_cross_attention scale_attn_weights",
        ),
        ("gpt2", {"num_attention_heads": 6, "pruned_heads": {"0": [1]}}, "num_attention_heads pruned_heads"),
        ("m2m_100", {"scale_embedding": False, "pad_token_id": None}, "pad_token_id scale_embedding"),
    ],
)
def test_all_that_is_not_implemented_is_refused_by_name(family, keys, named):
    with pytest.raises(UserError, match=r"^there/config\.json") as error:
        read_config({"model_type": family, **keys}, "there/config.json")
    assert sorted(re.findall(r"\n  (\S+):", str(error.value))) == named.split()


def test_another_family_is_refused_with_those_that_exist():
    with pytest.raises(UserError, match=f"`unheard_of` is not a family.*{', '.join(FAMILIES)}"):
        read_config({"model_type": "unheard_of"}, "")


def test_an_export_says_what_the_recipe_changed_and_keeps_the_rest(tmp_path):
    write_model(tmp_path / "base", "qwen2", tie_word_embeddings=True, own_note="kept")
    source, base = config_of(tmp_path / "base"), load_native(tmp_path / "base")
    rope = {"rotary_interleave": False, "rotary_theta": 300, "scaling_type": "yarn", **SPAN}
    decoder = {"sliding_window": 6, "norm_eps": 0.01, "rope_config": rope}
    shape = changed(base.architecture, decoder, n_positions=512, share_decoder_embeddings=False)
    model = type(base)(shape, 96, 96).materialize(torch.device("cpu"))
    model.load_state_dict(base.state_dict() | {"generator.weight": base.generator.weight.flip(0)})
    config = export(tmp_path / "new", model, source)
    assert_close(native_logits(model), oracle_logits(load_oracle(tmp_path / "new")))
    assert (config["own_note"], config["max_position_embeddings"], config["rope_theta"]) == ("kept", 512, 300)
    assert "rope_parameters" not in config
    assert source == config_of(tmp_path / "base")


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "llama", "m2m_100", "mixtral", "gemma3_text"))
def test_a_native_model_is_exported_as_a_family_that_fits(tmp_path, family):
    write_model(tmp_path / "base", family)
    model = load_native(tmp_path / "base")
    chosen = export(tmp_path / "new", model)["model_type"]
    assert not FAMILIES[chosen].carried
    assert chosen == family or family not in PREFERRED
    assert_close(native_logits(model), oracle_logits(load_oracle(tmp_path / "new")))


@pytest.mark.parametrize(
    ("family", "keys", "source", "named"),
    [
        ("llama", {"generator_bias": True}, None, "generator_bias is true, and would have to be false"),
        ("llama", {"decoder": {"rope_config": {}}}, None, "rope_config.rotary_interleave"),
        (
            "llama",
            {"decoder": {"rope_config": {"rotary_interleave": False, "rotary_dim": 8}}},
            None,
            "rope_config.rotary_dim",
        ),
        ("llama", {"decoder": {"sliding_window": 4}}, {"model_type": "llama"}, "sliding_window"),
        ("llama", {"logit_softcap": 30.0}, None, "logit_softcap"),
        ("mixtral", {"decoder": {"moe_renormalize": False}}, None, "moe_renormalize"),
        ("gpt2", {"decoder": {"heads_kv": 2}}, None, "heads_kv"),
        ("m2m_100", {"position_shift": 0}, None, "position_shift"),
        ("m2m_100", {"decoder": {"norm_eps": 0.1}}, {"model_type": "m2m_100"}, "decoder.norm_eps"),
    ],
)
def test_what_no_family_can_say_is_refused_by_its_key(monkeypatch, family, keys, source, named):
    for name in FAMILIES.keys() - PREFERRED:
        monkeypatch.delitem(FAMILIES, name)
    with pytest.raises(UserError, match=r"cannot express|no Hugging Face family") as error:
        write_config(changed(architecture_of(model_type=family), **keys), 96, source)
    _, line = str(error.value).splitlines()
    assert line.startswith(f"  model.{named}")


def test_a_dropout_rate_that_the_family_does_not_read_is_named():
    config = {"model_type": "llama", "attention_dropout": 0.1, "residual_dropout": 0.2, "mlp_dropout": 0}
    assert read_config(config, "config.json").notices == ("residual_dropout (0.2) is not carried over",)


def test_a_family_that_interleaves_rope_exports_what_it_was_given(tuning, monkeypatch):
    def from_hf(config):
        return llama.read_decoder(config, rope_config=read_rope(config, interleaved=True))

    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], from_hf=from_hf))
    trainkit.export(tuning.base, tuning.folder / "again")
    torch.testing.assert_close(tensors_in(tuning.folder / "again"), tensors_in(tuning.base))


@pytest.mark.parametrize(
    "family",
    mostly_slow(
        [name for name, each in FAMILIES.items() if each.memory_weights or each.memory_block_weights],
        "mixtral",
    ),
)
def test_weights_load_under_the_names_that_transformers_has_in_memory(tmp_path, family):
    oracle = write_model(tmp_path / "first", family)
    oracle.save_pretrained(tmp_path / "second", save_original_format=False)
    assert tensors_in(tmp_path / "first").keys() != tensors_in(tmp_path / "second").keys()
    assert_close(native_logits(load_native(tmp_path / "second")), oracle_logits(oracle))


def test_one_expert_is_read_without_a_copy_of_the_stack():
    stack, config = torch.zeros(4, 64, 64), {"model_type": "granitemoe", **FAMILIES["granitemoe"].tiny}
    link = next(each for each in linear_weight_maps(config) if each.stacked)
    assert part_of(link, stack, link.native[3]).data_ptr() == stack[1, 32:].data_ptr()


@pytest.mark.parametrize(
    "spelt_out",
    [
        {"attention_scale": 128**-0.5, "embedding_scale": 1.0, "heads_kv": 32},
        {"qk_norm_across_heads": True, "full_attention_layers": [1], "moe_renormalize": False},
        {"sliding_window": 4, "full_attention_layers": list(range(32))},
        {"num_experts": 4, "dense_layers": list(range(32))},
        {"rope_config": {"rotary_interleave": False, "rotary_dim": 128, "rotary_theta_local": 5.0}},
    ],
)
def test_settings_that_are_implied_or_idle_change_no_export(spelt_out):
    plain = architecture_of(model_type="llama")
    assert write_config(changed(plain, spelt_out), 96, None) == write_config(plain, 96, None)


@pytest.mark.parametrize("family", ["phi3", "gemma3_text", "olmo3", "gpt_neox", "qwen3_moe"])
def test_an_export_has_the_keys_that_transformers_4_reads(family):
    saved = transformers.AutoConfig.for_model(family, **deepcopy(FAMILIES[family].tiny)).to_dict()
    config = write_config(architecture_of(**saved), 96, saved)
    older = {"rope_theta", "rope_local_base_freq", "rotary_emb_base", "rotary_pct", "partial_rotary_factor"}
    older |= {"original_max_position_embeddings", "sliding_window_pattern", "num_experts"}
    tiny = FAMILIES[family].tiny
    assert "rope_parameters" not in config and all(config[key] == tiny[key] for key in older & tiny.keys())
    assert family != "phi3" or config["rope_scaling"] == tiny["rope_scaling"]


def test_router_jitter_is_noticed_and_the_balancing_loss_is_carried_over():
    published = read_config(
        {"model_type": "mixtral", "router_jitter_noise": 0.1, "router_aux_loss_coef": 0.02}, ""
    )
    assert published.router_aux_loss_coef == 0.02
    assert [notice.split()[0] for notice in published.notices] == ["router_jitter_noise"]
