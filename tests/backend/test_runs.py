"""Runs on the transformers back end: layouts, resuming, dropout, adapters, and what is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trainkit
from tests.backend.support import Tuned, logits_of
from tests.marks import slow
from trainkit.cli import rendering
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.records import Batch

ADAM = "training={optim: adamw, learning_rate: 0.001, adam_eps: 0.001, weight_decay: 0.1}"
LORA = "training={lora_layers: all-linear, lora_dropout: 0.1}"
VALID = "data.valid={path_src: src.txt}"
IDS = list(range(10, 20))


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, **config: Tuned(tmp_path, name, **config)


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@torch.no_grad()
def assert_same_logits(name, theirs):
    model = read_model(open_model(name), torch.device("cpu"))
    source = [5, 6, 7] if theirs.config.is_encoder_decoder else None
    ours = model.lm_head.logits(model(Batch.of([IDS], [IDS], source and [source])))
    torch.testing.assert_close(ours, logits_of(theirs, IDS, source), atol=1e-4, rtol=0)


def test_a_resume_is_exact_with_dropout_and_checkpointing_changes_no_bit(make):
    tuned = make("seq2seq/t5", num_layers=1, num_decoder_layers=1, dropout_rate=0.2)
    valid = "data.valid={path_src: src.txt, path_tgt: tgt.txt}", "inference.max_length=3"
    tuned.train(ADAM, *valid)
    tuned.train(ADAM, *valid, "training.train_steps=1", run="resumed")
    tuned.train(ADAM, *valid, "training.use_ckpting=block", run="resumed")
    ours, theirs = tuned.tensors(), tuned.tensors(run="resumed")
    assert all(ours[name].equal(theirs[name]) for name in ours)
    tuned.train(ADAM, "training.dropout=0", run="plain")
    name = "weights.encoder.embeddings.weight"
    assert not tuned.tensors(run="plain")[name].equal(ours[name])
    assert open_model(tuned.base).description.architecture.unadaptable == [
        "SelfAttention.relative_attention_bias"
    ]
    recorded = json.loads((tuned.run / "step_2/model/config.json").read_text())["architecture"]
    assert recorded["probed"]["version"] == transformers.__version__


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stage", "keys"),
    [
        ("causal/gemma4", 3, ("training.use_ckpting=block",)),
        ("causal/qwen3_next", 3, (LORA, "training.batch_size=4")),
        ("causal/deepseek_v3", 1, ()),
        ("seq2seq/switch_transformers", 0, ("data.valid.path_tgt=tgt.txt",)),
    ],
)
def test_two_ranks_follow_one_process(make, name, stage, keys):
    tuned, rate = make(name), "attention_dropout" if "causal" in name else "dropout"
    keys = (
        ADAM,
        VALID,
        f"training={{{rate}: 0.1, micro_batches_per_step: 3}}",
        "inference.max_length=3",
        *keys,
    )
    tuned.train(*keys)
    tuned.train(*keys, f"training={{world_size: 2, zero_stage: {stage}}}", run="ranks")
    tuned.assert_same_curve("run", "ranks", 1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        "training={lora_layers: [q_proj, lm_head], lora_embedding: true, modules_to_save: norm}",
        slow("training={lora_layers: all-linear, use_dora: true}"),
        slow("training={lora_layers: all-linear, quant_layers: all-linear, quant_type: bnb_NF4}"),
        slow("training.lora_layers=all-linear added_tokens=[<new>]"),
    ],
)
def test_an_adapter_on_a_bf16_base_exports_what_it_validated(make, keys, caplog):
    tuned = make("causal/gemma4_text", hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)
    tuned.model.bfloat16().save_pretrained(tuned.base)
    tuned.train(VALID, *(keys.split() if "added" in keys else [keys]))
    assert_same_logits(tuned.run, tuned.load(trainkit.export(tuned.run, "merged")))
    scored = trainkit.evaluate("merged", "src.txt", device="cpu")
    assert scored["nll"] == pytest.approx(tuned.rows("valid")[-1]["nll"], abs=1e-4)


@pytest.mark.slow
def test_a_peft_adapter_loads_and_experts_are_reported_as_frozen(make, caplog):
    import peft

    tuned = make("causal/gpt_oss", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    plan = trainkit.check(tuned.recipe_file, [LORA])
    assert "No adapter reaches mlp.router, experts.gate_up_proj" in caplog.text
    assert "router_aux_loss_coef" in caplog.text
    assert ["#", "Back", "end", "transformers"] in map(str.split, rendering.plan_lines(plan))
    caplog.clear()
    trainkit.check(tuned.recipe_file, [LORA, "training.modules_to_save=router"])
    assert "No adapter reaches experts.gate_up_proj" in caplog.text
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(tuned.load(tuned.base), config)).save_pretrained("adapter")
    assert_same_logits("adapter", adapted)


@pytest.mark.slow
def test_a_head_that_differs_from_its_embedding_stays_untied_and_runs_merge(make):
    tuned = make("seq2seq/t5", num_layers=1, num_decoder_layers=1)
    stored = load_file(tuned.base / "model.safetensors")
    save_file(stored | {"lm_head.weight": torch.randn(320, 32)}, tuned.base / "model.safetensors")
    edit_config(tuned.base, tie_word_embeddings=False)
    assert_same_logits(tuned.base, tuned.load(tuned.base))
    tuned.train("training.save_checkpoint_steps=1")
    assert_same_logits(tuned.run, tuned.load(trainkit.export(tuned.run, "exported")))
    trainkit.merge([tuned.run / "step_1", tuned.run / "step_2"], "same", weights=[0, 1])
    trainkit.merge([tuned.run, tuned.base], "mean")
    ours, theirs, mean = (load_file(f"{each}/model.safetensors") for each in ("exported", "base", "mean"))
    torch.testing.assert_close(mean, {name: (ours[name] + theirs[name]) / 2 for name in theirs})
    assert_same_logits(tuned.run, tuned.load("same"))


def test_what_needs_the_native_back_end_is_refused_by_name(make):
    tuned = make("causal/mamba", num_hidden_layers=1)
    for key, message in {
        "training={world_size: 2, tensor_parallel_size: 2}": "tensor_parallel_size: needs the native",
        "training={world_size: 2, pipeline_parallel_size: 2}": "pipeline_parallel_size: needs the native",
        "training={world_size: 2, sequence_parallel_size: 2}": "sequence_parallel_size: needs the native",
        "training={world_size: 2, expert_parallel_size: 2}": "expert_parallel_size: needs the native",
        "training.use_ckpting=ffn": "use_ckpting: needs the native",
        "training.router_aux_loss_coef=0.1": "router_aux_loss_coef: needs the native",
        "model.layers=2": "model.layers: .* config.json",
        "training.dropout=0.1": "training.dropout: .* has no such rate",
        "training.lora_layers=q_proj": "`q_proj` matches no layer",
        "training.lora_layers=dt_proj": "no adapter reaches",
        "training.backend=native": "`mamba` is not a family",
    }.items():
        with pytest.raises(trainkit.UserError, match=message):
            trainkit.check(tuned.recipe_file, [key])
    for name in ("gguf", "ctranslate2"):
        with pytest.raises(trainkit.UserError, match=f"{name} needs the native back end"):
            trainkit.export(tuned.base, "out", format=name)
    with pytest.raises(trainkit.UserError, match="--method gptq needs the native back end"):
        trainkit.quantize(tuned.base, "out", method="gptq")
    stored = load_file(tuned.base / "model.safetensors")
    stored["other.weight"] = stored.pop("backbone.norm_f.weight")
    save_file(stored, tuned.base / "model.safetensors")
    with pytest.raises(trainkit.UserError, match=r"norm_f\.weight is missing\s+other\.weight is surplus"):
        open_model(tuned.base)


def test_auto_falls_back_for_a_missing_feature_and_a_run_keeps_its_back_end(make):
    tuned = make("causal/llama", num_hidden_layers=1)
    assert trainkit.check(tuned.recipe_file)["backend"] == "native"
    tuned.train("training={backend: transformers, train_steps: 1}")
    assert trainkit.check(tuned.recipe_file)["backend"] == "transformers"
    with pytest.raises(trainkit.UserError, match="keeps the transformers back end"):
        tuned.train("training.backend=native")
    # A kernel on the hub is code too.
    edit_config(tuned.base, hidden_act="mish", attn_implementation="someone/kernel")
    assert open_model(tuned.base).backend == "transformers"
    edit_config(tuned.base, num_hidden_layers="two")
    with pytest.raises(trainkit.UserError, match="must be a whole number"):
        open_model(tuned.base)
    edit_config(tuned.base, model_type="custom", auto_map={"AutoConfig": "code.Config"})
    with pytest.raises(trainkit.UserError, match="remote code, which trainkit never runs"):
        open_model(tuned.base)


@pytest.mark.slow
def test_weights_in_mxfp4_and_fp8_are_widened(make):
    tuned = make("causal/gpt_oss", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    stored, name = load_file(tuned.base / "model.safetensors"), "model.layers.0.mlp.experts.gate_up_proj"
    plain = stored.pop(name)
    # Each byte holds 1.0 and then -3.0, and the scales halve them.
    blocks, scales = (
        torch.full(shape, value).byte() for shape, value in (((4, 96, 1, 16), 0xD2), ((4, 96, 1), 126))
    )
    save_file(stored | {f"{name}_blocks": blocks, f"{name}_scales": scales}, tuned.base / "model.safetensors")
    edit_config(tuned.base, quantization_config={"quant_method": "mxfp4"})
    expected = torch.tensor([0.5, -1.5] * 16)[:, None].expand_as(plain)
    assert open_model(tuned.base).weights().read(f"hf.{name}").float().equal(expected)
    query, scales = "model.layers.0.self_attn.q_proj.weight", torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    packed = {query: torch.ones(64, 32).to(torch.float8_e4m3fn), f"{query}_scale_inv": scales}
    save_file(stored | {name: plain} | packed, tuned.base / "model.safetensors")
    edit_config(tuned.base, quantization_config={"quant_method": "fp8", "weight_block_size": [48, 16]})
    assert (
        open_model(tuned.base)
        .weights()
        .read(f"hf.{query}")
        .float()
        .equal(scales.kron(torch.ones(48, 16))[:64])
    )
