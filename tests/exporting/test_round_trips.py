import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trainkit
from tests.hf_models import FAMILIES, config_of, load_oracle
from tests.marks import slow
from tests.support import RUNNING_TEXT
from tests.tuning import IN_FULL, QLORA, assert_same_logits, our_logits, their_logits, write_published
from trainkit.errors import UserError
from trainkit.formats.opening import open_model

TIED = {"tie_word_embeddings": True}
ADDED = "added_tokens=['<think>', '</think>']"
ADAPTERS = {
    **{family: (family, {}, []) for family in FAMILIES},
    "stabilized": (
        "llama",
        {},
        ["training={lora_layers: [q_proj, layers.1.mlp], lora_rank_stabilized: true}"],
    ),
    "part of a fused layer": ("gpt2", {}, ["training.lora_layers=[linear_query, linear_values]"]),
    "tied head": ("llama", TIED, ["training.lora_layers=[lm_head, v_proj]"]),
    "tied table": ("llama", TIED, ["training.lora_embedding=true"]),
    "table": ("qwen3", {}, ["training.lora_embedding=true"]),
    "translation tables": ("m2m_100", {}, ["training.lora_embedding=true"]),
    "saved norms and head": ("qwen2", {}, ["training.modules_to_save=[norm, lm_head, k_proj]"]),
    "saved tied table": ("llama", TIED, ["training.modules_to_save=[embed_tokens]"]),
    "saved part of a fused layer": ("gpt2", {}, ["training.modules_to_save=[linear_keys, wpe]"]),
    "added": ("llama", {}, [ADDED]),
    "added and tied": ("llama", TIED, [ADDED]),
    "added in spare rows": ("qwen2", {"spare_rows": 2}, [ADDED]),
    "added to an adapted table": ("gpt2", {}, [ADDED, "training.lora_embedding=true"]),
    "added in translation": ("m2m_100", {}, [ADDED]),
    "dora": (
        "llama",
        {},
        [ADDED, "training={use_dora: true, lora_embedding: true, lora_layers: [mlp, lm_head]}"],
    ),
    "dora on part of a fused layer": (
        "gpt2",
        {},
        ["training={use_dora: true, lora_layers: [linear_keys, mlp]}"],
    ),
    "dora by head": ("gpt_neox", {}, ["training={use_dora: true, lora_layers: [linear_keys, embed_out]}"]),
    "unequal parts": ("phi3", {}, ["training={lora_layers: [linear_query, linear_values, up_proj]}"]),
    "some experts": (
        "mixtral",
        {},
        ["training={lora_layers: [experts.1.w3, layers.0.mlp], lora_dropout: 0.1}"],
    ),
    "a router and an expert saved": (
        "olmoe",
        {},
        ["training.modules_to_save=[mlp.gate, layers.1.mlp.experts.2.up_proj]"],
    ),
    "dense layers beside experts": ("qwen3_moe", {}, ["training.lora_layers=[layers.0.mlp]"]),
    "added beside a fixed bias": ("bart", {}, [ADDED, "training.use_dora=true"]),
    "scaled table": ("gemma3_text", {}, ["training={lora_embedding: true, use_dora: true}"]),
    "bf16 base": ("llama", {"dtype": torch.bfloat16, **TIED}, [ADDED]),
}
QUICK_ADAPTERS = {"llama", "m2m_100", "mixtral", "tied head", "added and tied", "dora", "unequal parts"}


def quick_cases(cases):
    """Those of a few telling families. The rest are slow."""
    quick = {"llama", "gpt2", "m2m_100", "qwen2", "phi3", "mixtral"}
    return [name if family in quick else slow(name) for name, (family, *_) in cases.items()]


def tensors_in(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_gives_back_the_tensors_and_the_tokenizer(tmp_path, family):
    write_published(tmp_path / "in", family, dtype=torch.bfloat16, shard_size="40KB")
    out = trainkit.export(tmp_path / "in", tmp_path / "out")
    torch.testing.assert_close(tensors_in(out), tensors_in(tmp_path / "in"), atol=0, rtol=0)
    assert_same_logits(our_logits(tmp_path / "in"), their_logits(load_oracle(out)))
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (tmp_path / "in", out))
    assert before.chat_template == after.chat_template
    assert before("the quick 12 Füchse").input_ids == after("the quick 12 Füchse").input_ids


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", [each if each in QUICK_ADAPTERS else slow(each) for each in ADAPTERS])
def test_an_adapter_gives_the_same_logits_in_peft_and_folded_and_back_here(make_tuning, case):
    family, config, overrides = ADAPTERS[case]
    tuning = make_tuning(family, **config)
    if ADDED in overrides:
        text = (tuning.folder / "train.jsonl").read_text()
        (tuning.folder / "train.jsonl").write_text(text.replace("Hund", "<think>Hund</think>"))
    tuning.train(*overrides)
    ours, base = our_logits(tuning.run), our_logits(tuning.base)
    assert ours.shape != base.shape or (ours - base).abs().max() > 0.1
    if case == "translation tables":
        with pytest.raises(UserError, match="unties the embeddings; export it with --format peft"):
            tuning.export("whole")
    else:
        assert_same_logits(ours, their_logits(load_oracle(tuning.export("whole"))))
    adapter = tuning.export("adapter", format="peft")
    assert_same_logits(ours, their_logits(tuning.in_peft(adapter, rows=ours.shape[1])))
    assert_same_logits(ours, our_logits(adapter))


TEXT_ONLY = {"target_modules": r".*language_model.*_proj"}
PEFT_MADE = {
    **{name: (name, {}, TEXT_ONLY if family.carried else {}) for name, family in FAMILIES.items()},
    "patterns": ("llama", {}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 3}}),
    "stabilized": (
        "llama",
        {},
        {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["v_proj"]},
    ),
    "tied ends": ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "a copy of a tied head": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "dora": ("gpt2", {}, {"use_dora": True, "target_modules": ["c_attn", "wte"]}),
    "stacked experts": (
        "granitemoe",
        {},
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"],
            "rank_pattern": {"down_proj": 2},
        },
    ),
    "one tensor of the experts": (
        "qwen3_moe",
        {},
        {"target_modules": [], "target_parameters": ["gate_up_proj"]},
    ),
    "saved experts": ("mixtral", {}, {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]}),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "tokens": ("llama", TIED, {"trainable_token_indices": [9, 5]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", quick_cases(PEFT_MADE))
def test_an_adapter_of_peft_gives_its_logits_here(make_tuning, case):
    family, config, lora = PEFT_MADE[case]
    tuning = make_tuning(family, **config)
    expected = their_logits(tuning.peft_adapter(**lora))
    assert_same_logits(our_logits("theirs"), expected)
    assert_same_logits(their_logits(load_oracle(tuning.export("whole", run="theirs"))), expected)


@pytest.mark.filterwarnings("ignore")
def test_what_peft_has_beyond_plain_lora_is_refused_by_name(tuning):
    tuning.peft_adapter(lora_bias=True)
    with pytest.raises(UserError, match="lacks lora_bias: true"):
        our_logits("theirs")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_for_each_expert_as_transformers_4_had_them(make_tuning):
    tuning = make_tuning("mixtral")
    tuning.peft_adapter(target_modules=["q_proj"])
    generator, file = torch.Generator().manual_seed(0), tuning.folder / "theirs" / "adapter_model.safetensors"
    tensors = load_file(file)
    for name, weight in tensors_in(tuning.base).items():
        if ".block_sparse_moe." in name:
            for letter, shape in ("A", (4, weight.shape[1])), ("B", (len(weight), 4)):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{letter}.weight"
                tensors[key] = 0.1 * torch.randn(shape, generator=generator)
    save_file(tensors, file)
    config = json.loads((path := file.with_name("adapter_config.json")).read_text())
    path.write_text(json.dumps(config | {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}))
    assert_same_logits(our_logits("theirs"), their_logits(tuning.in_peft("theirs")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_vision_tower_is_refused_unless_it_was_never_trained(make_tuning):
    model = make_tuning("gemma3").peft_adapter()
    with pytest.raises(UserError, match="runs only the text model"):
        our_logits("theirs")
    for name, parameter in model.named_parameters():
        if "lora_B" in name and "language_model" not in name:
            parameter.detach().zero_()
    model.save_pretrained("theirs")
    assert_same_logits(our_logits("theirs"), their_logits(model))


@pytest.mark.slow
def test_dora_on_experts_is_merged_but_not_written_for_peft(make_tuning):
    tuning = make_tuning("granitemoe")
    tuning.train("training.use_dora=true")
    live = tuning.rows("valid")[-1]["nll"]
    assert trainkit.evaluate(tuning.export("whole"), "valid.jsonl")["nll"] == pytest.approx(live, abs=1e-4)
    with pytest.raises(UserError, match="PEFT has no DoRA for experts"):
        tuning.export("adapter", format="peft")


def test_qlora_folds_into_the_base_that_it_was_trained_on(tuning):
    tuning.train(QLORA)
    ours = our_logits(tuning.run)
    assert_same_logits(ours, their_logits(load_oracle(tuning.export("whole"))))
    adapter = tuning.export("adapter", format="peft")
    assert_same_logits(ours, our_logits(adapter))
    original = their_logits(load_oracle(tuning.export("original", original_base=True)))
    assert_same_logits(original, their_logits(tuning.in_peft(adapter)))
    assert (original - ours).abs().max() > 0.01


def test_a_small_update_is_not_rounded_away_unless_asked(make_tuning):
    tuning = make_tuning(dtype=torch.bfloat16)
    tuning.train(IN_FULL, "training.learning_rate=1e-6")
    name, before = "model.layers.0.mlp.up_proj.weight", tensors_in(tuning.base)
    kept, narrowed = tensors_in(tuning.export("kept")), tensors_in(tuning.export("narrow", dtype="bf16"))
    assert (kept[name] != before[name]).float().mean() > 0.9
    assert narrowed[name].equal(kept[name].bfloat16())
    assert [config_of(tuning.folder / each)["dtype"] for each in ("kept", "narrow")] == [
        "float32",
        "bfloat16",
    ]


@pytest.mark.parametrize("kind", ["hf", "peft"])
def test_end_tokens_the_template_and_added_tokens_survive(tuning, kind):
    (tuning.base / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
    (tuning.folder / "mine.jinja").write_text(template)
    tuning.train(ADDED, "chat_template=mine.jinja")
    out = tuning.export("out", format=kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == template
    assert tokenizer.convert_tokens_to_ids(["<think>", "</think>"]) == [tuning.tokens, tuning.tokens + 1]
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [2, 7]


def test_a_model_from_scratch_exports_if_transformers_has_its_shape_and_tokenizer(project):
    write_published(project.folder / "base")
    llama = (
        "model={position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu,"
        " generator_bias: false, rope_config: {rotary_interleave: false}}"
    )
    project.train(*RUNNING_TEXT, llama, run="words")
    with pytest.raises(UserError, match="of a kind that this format cannot hold"):
        trainkit.export("words", "out")
    named = [
        "transforms=[huggingface_tokenize]",
        "transforms_configs.huggingface_tokenize.huggingface_model=base",
    ]
    project.train(*RUNNING_TEXT, llama, *named)
    assert_same_logits(our_logits("run"), their_logits(load_oracle(trainkit.export("run", "out"))))
    project.train(*RUNNING_TEXT, llama, *named, "model.add_qkvbias=true", run="qwen")
    with pytest.raises(UserError, match="gives a qwen2 model that family's tokenization"):
        trainkit.export("qwen", "other")


def test_a_model_that_rotates_neighbours_exports_with_its_logits(project):
    gguf = pytest.importorskip("gguf")
    write_published(project.folder / "base")
    project.train(
        *RUNNING_TEXT,
        "model={position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu, heads_kv: 1,"
        " generator_bias: false, add_qkvbias: true, add_final_linear_bias: true}",
        "training={learning_rate: 0.05, decay_method: none}",
        "transforms=[huggingface_tokenize]",
        "transforms_configs.huggingface_tokenize.huggingface_model=base",
    )
    assert_same_logits(our_logits("run"), their_logits(load_oracle(trainkit.export("run", "out"))))
    # llama.cpp's Llama rotates neighbours too, so its rows are the trained ones.
    file = gguf.GGUFReader(trainkit.export("run", "out.gguf", format="gguf", dtype="fp32"))
    [queries] = (each.data for each in file.tensors if each.name == "blk.0.attn_q.weight")
    trained = open_model("run").weights().read("decoder.layers.0.self_attn.linear_query.weight")
    assert queries.tolist() == trained.tolist()


def test_an_export_replaces_only_an_earlier_export_and_all_of_it(make_tuning):
    tuning = make_tuning()
    tuning.train()
    out = tuning.export("out")
    with pytest.raises(UserError, match="--force"):
        tuning.export("out", format="peft")
    tuning.export("out", format="peft", force=True)
    assert [path.name for path in out.glob("*.safetensors")] == ["adapter_model.safetensors"]
    (out / "notes.md").write_text("mine")
    for name, message in (("out", "notes.md"), ("base", "its base"), ("run", "holds an input")):
        with pytest.raises(UserError, match=message):
            tuning.export(name, force=True)
    with pytest.raises(UserError, match="full model, not an adapter"):
        tuning.export("other", run="base", format="peft")
    assert not (tuning.folder / "other").exists()
