"""`check`'s memory, beside the tensors that a step really holds."""

from random import Random

import pytest

from tests.allocations import planned_and_held
from tests.marks import quick_or_slow
from tests.support import write_lines
from tests.tuning import IN_FULL, QLORA, write_rows

LLAMA = "position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu, heads_kv: 2"
WINDOWS = (
    "model.architecture=transformer_lm",
    "data=",
    "data={main: {path_txt: long.src}}",
    "training={context_length: 300, batch_type: sents, batch_size: 3}",
)
PAIRS = "data.main={path_src: long.src, path_tgt: long.tgt}", "data.valid=", "training.batch_size=700"
NO_DROPOUT = "training={dropout: 0, attention_dropout: 0}"
TIED = "model.share_decoder_embeddings=true"
EXPERTS = f"model={{{LLAMA}, num_experts: 8, num_experts_per_tok: 3, moe_transformer_ff: 48}}"
SHAPES = {
    "translation": PAIRS,
    "translation, fused attention": (*PAIRS, NO_DROPOUT, "model.mlp_activation_fn=gelu"),
    "frozen encoder": (*PAIRS, "training.freeze_encoder=true"),
    "llama": (*WINDOWS, NO_DROPOUT, TIED, f"model={{{LLAMA}}}"),
    "llama with dropout": (*WINDOWS, f"model={{{LLAMA}}}"),
    "sliding window": (*WINDOWS, NO_DROPOUT, f"model={{{LLAMA}, sliding_window: 50}}"),
    "two micro-batches": (*WINDOWS, NO_DROPOUT, TIED, "training.micro_batches_per_step=2"),
    "few tokens": (*WINDOWS, NO_DROPOUT, TIED, "training={context_length: 20, batch_size: 2}"),
    "blocks recomputed": (*WINDOWS, NO_DROPOUT, f"model={{{LLAMA}}}", "training.use_ckpting=block"),
    "sublayers recomputed": (*PAIRS, "training.use_ckpting=[mha, ffn]"),
    "experts": (*WINDOWS, NO_DROPOUT, EXPERTS),
    "experts recomputed": (*WINDOWS, EXPERTS, "training.use_ckpting=ffn"),
    "experts with biases": (*WINDOWS, NO_DROPOUT, EXPERTS, "model.add_ffnbias=true"),
    "layers that differ": (
        *WINDOWS,
        NO_DROPOUT,
        EXPERTS,
        "model={dense_layers: [0, 1], transformer_ff: 512}",
    ),
    "capped, with four norms": (
        *WINDOWS,
        NO_DROPOUT,
        "model={attention_softcap: 9, norm_position: sandwich}",
    ),
    "clipped, with output norms": (
        *WINDOWS,
        NO_DROPOUT,
        f"model={{{LLAMA}, clip_qkv: 1, norm_position: output}}",
        "model={query_norm: true, key_norm: true, qk_norm_across_heads: true}",
    ),
    "parallel, with capped logits": (
        *WINDOWS,
        NO_DROPOUT,
        "model={parallel_residual: true, logit_softcap: 9}",
    ),
    "16-bit weights": (*WINDOWS, NO_DROPOUT, f"model={{{LLAMA}}}", "training.use_amp=false"),
}
ADAPTERS = {
    "lora": (),
    "lora with dropout": ("training.lora_dropout=0.1",),
    "lora on queries": ("training.lora_layers=[q_proj]",),
    "dora": ("training.use_dora=true",),
    "qlora": (QLORA,),
    "in full": (IN_FULL,),
}


def some_text(random, longest):
    return " ".join(f"w{random.randrange(400)}" for _ in range(random.randint(longest // 4, longest)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    quick_or_slow(
        [(shape, dtype) for shape in SHAPES for dtype in ("fp32", "bf16")],
        *((each, "fp32") for each in ("translation", "llama", "few tokens", "blocks recomputed", "experts")),
        ("llama", "bf16"),
    ),
)
def test_the_estimate_is_what_a_step_holds(project, monkeypatch, shape, dtype):
    random = Random(1)
    for side in ("src", "tgt"):
        write_lines(project.folder / f"long.{side}", [some_text(random, 60) for _ in range(200)])
    size = "model={layers: 3, hidden_size: 64, heads: 4, transformer_ff: 160}"
    planned, held = planned_and_held(
        project, monkeypatch, [size, *SHAPES[shape], f"training.compute_dtype={dtype}"]
    )
    assert planned == pytest.approx(held, rel=0.1)


@pytest.mark.parametrize(
    ("adapter", "dtype"),
    quick_or_slow([(each, dtype) for each in ADAPTERS for dtype in ("fp32", "bf16")], ("lora", "fp32")),
)
def test_the_estimate_is_what_an_adapter_s_step_holds(make_tuning, monkeypatch, adapter, dtype):
    tuning, random = make_tuning(num_hidden_layers=6, max_position_embeddings=512), Random(1)
    rows = [{"prompt": some_text(random, 20), "response": some_text(random, 30)} for _ in range(16)]
    write_rows(tuning.folder / "train.jsonl", rows)
    keys = [*ADAPTERS[adapter], "data.valid=", f"training={{compute_dtype: {dtype}, batch_size: 8}}"]
    planned, held = planned_and_held(tuning, monkeypatch, keys)
    assert planned == pytest.approx(held, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["[q_proj, experts]", "[q_proj]"])
def test_the_estimate_is_what_adapted_experts_hold(make_tuning, monkeypatch, layers):
    tuning, random = make_tuning("mixtral", num_hidden_layers=4, max_position_embeddings=512), Random(1)
    rows = [{"prompt": some_text(random, 20), "response": some_text(random, 30)} for _ in range(16)]
    write_rows(tuning.folder / "train.jsonl", rows)
    keys = ["data.valid=", f"training={{lora_layers: {layers}, lora_dropout: 0.1, batch_size: 8}}"]
    planned, held = planned_and_held(tuning, monkeypatch, keys)
    assert planned == pytest.approx(held, rel=0.1)
