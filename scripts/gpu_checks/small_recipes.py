"""Recipes that a CPU trains in a second or two, on sequences that span several of a kernel's tiles."""

import json
from collections.abc import Callable
from pathlib import Path

from gpu_checks.cases import Bench
from gpu_checks.corpora import Words, write_tokenizer
from gpu_checks.llamas import SMALL_LLAMA, TINY_LLAMA, Llama
from gpu_checks.runs import Keys

STEPS = 4
_PAIR = ("prompt", "chosen", "rejected")
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}
QLORA = {"quant_layers": "all-linear", "quant_type": "bnb_NF4", "double_quantize": True}

# Dropout's masks differ between device types, and a large epsilon keeps Adam from blowing rounding up.
_STEADY = {
    "dropout": 0,
    "attention_dropout": 0,
    "optim": "adamw",
    "adam_eps": 0.01,
    "learning_rate": 0.003,
    "normalization": "tokens",
    "compute_dtype": "fp32",
    "train_steps": STEPS,
    "micro_batches_per_step": 2,
    "num_workers": 0,
    "save_checkpoint_steps": 1,
}


def small_llama(bench: Bench) -> Llama:
    return bench.sized(gpu=SMALL_LLAMA, cpu=TINY_LLAMA)


def longest(bench: Bench) -> int:
    return bench.sized(gpu=600, cpu=24)


def small_data(bench: Bench) -> Path:
    def write(folder: Path) -> None:
        vocabulary, most = small_llama(bench).vocabulary, longest(bench) - 1
        words = Words(vocabulary)
        write_tokenizer(folder, vocabulary)
        words.write_pairs(folder, 48, 1, most)
        words.write_chats(folder / "chats.jsonl", 48, most // 3 + 1, most)
        (folder / "documents").mkdir()
        for number in range(48):
            words.write_lines(folder / "documents" / f"{number}.txt", 1, 1, 2 * most)
        (folder / "valid").mkdir()
        words.write_pairs(folder / "valid", 3, most // 2, most)
        words.write_chats(folder / "valid" / "chats.jsonl", 3, most // 2, most)

    return bench.once("small-data", write)


def translation(bench: Bench) -> Keys:
    """Its encoder and its cross-attention are not causal."""
    data = small_data(bench)
    pairs = {
        name: {"path_src": folder / "src.txt", "path_tgt": folder / "tgt.txt"}
        for name, folder in (("main", data), ("valid", data / "valid"))
    }
    return _from_scratch(bench, "transformer-small", pairs, batch_size=3) | {"valid_metrics": []}


def bart(bench: Bench) -> Keys:
    """Norms after the residual sums, a bias that is never trained, and a padding token."""
    recipe = translation(bench)
    shape = {"norm_position": "post", "embedding_norm": True, "fixed_generator_bias": True, "padding_id": 5}
    return recipe | {"model": recipe["model"] | shape}


def language(bench: Bench) -> Keys:
    """Windows of packed documents, which must not see each other."""
    data = small_data(bench)
    texts = {"main": {"path_txt": data / "documents"}, "valid": {"path_txt": data / "valid" / "src.txt"}}
    return _from_scratch(bench, "lm-tiny", texts, batch_size=2)


def sliding_window(bench: Bench) -> Keys:
    recipe = language(bench)
    return recipe | {"model": recipe["model"] | {"sliding_window": longest(bench) // 3}}


def experts(bench: Bench) -> Keys:
    """In bf16, CUDA runs them as grouped products."""
    recipe = language(bench)
    return recipe | {"model": recipe["model"] | {"num_experts": 4, "moe_transformer_ff": 64}}


def unlike_llama(bench: Bench) -> Keys:
    """Gemma's norms and caps, OLMo's QK norms, Phi's RoPE, and a window in one layer."""
    recipe, short = language(bench), longest(bench) // 3
    tables = {"short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.5, 3.0, 6.0, 12.0]}
    rope = {"rotary_dim": 8, "scaling_type": "longrope", "original_max_position_embeddings": short, **tables}
    norms = {
        "layer_norm": "gemma-rms",
        "norm_position": "sandwich",
        "query_norm": True,
        "qk_norm_across_heads": True,
    }
    caps = {"attention_softcap": 4, "logit_softcap": 5, "embedding_scale": 3}
    positions = {"rope_config": rope, "sliding_window": short, "full_attention_layers": [1]}
    return recipe | {"model": recipe["model"] | norms | caps | positions}


def lora(bench: Bench) -> Keys:
    """Chats, over a base that is stored in bf16."""
    data = small_data(bench)
    adapter = {"lora_layers": "all-linear", "lora_rank": 8, "lora_alpha": 16, "learning_rate": 0.01}
    base = {"train_from": small_llama(bench).folder(bench), "context_length": longest(bench)}
    return {
        "data": {"main": {"path": data / "chats.jsonl"}, "valid": {"path": data / "valid" / "chats.jsonl"}},
        "training": _STEADY | adapter | base | {"batch_size": 2},
    }


def dpo(bench: Bench) -> Keys:
    """Pairs that share their prompts, and a reference."""

    def write(folder: Path) -> None:
        words, most = Words(small_llama(bench).vocabulary), longest(bench) // 4
        rows = (
            {key: words.line(1 + (at + size) % most) for size, key in enumerate(_PAIR)}
            for at in range(0, 480, 10)
        )
        (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows))

    pairs = {"path": bench.once("small-pairs", write) / "pairs.jsonl", "valid_fraction": 0.05}
    return lora(bench) | {"data": {"main": pairs}, "objective": {"type": "dpo"}}


def grpo(bench: Bench) -> Keys:
    """Its samples have few tokens to choose from, so that rounding seldom changes one."""
    sampling = {"num_generations": 4, "max_completion_length": 4, "top_k": 3, "beta": 0.1}
    return lora(bench) | {"objective": {"type": "grpo", "rewards": ["chrf"], **sampling}}


def distillation(bench: Bench) -> Keys:
    recipe = lora(bench)
    teacher = {"teacher_model_name_or_path": recipe["training"]["train_from"], "sft_weight": 1, "beta": 0.5}
    return recipe | {"objective": {"type": "distill", **teacher}}


def rdrop(bench: Bench) -> Keys:
    """It needs dropout, whose masks differ between device types, so that drops nothing."""
    recipe = translation(bench)
    return recipe | {"objective": {"type": "rdrop"}, "training": recipe["training"] | {"dropout": 1e-9}}


POST_TRAINING: dict[str, Callable[[Bench], Keys]] = {"dpo": dpo, "grpo": grpo, "distillation": distillation}
RECIPES: dict[str, Callable[[Bench], Keys]] = {
    "translation": translation,
    "bart": bart,
    "r-drop": rdrop,
    "language": language,
    "window": sliding_window,
    "unlike llama": unlike_llama,
    "experts": experts,
    "lora": lora,
}


def _from_scratch(bench: Bench, fragment: str, data: Keys, batch_size: int) -> Keys:
    hidden = bench.sized(gpu=256, cpu=64)
    sizes = {"batch_size": batch_size, "context_length": longest(bench)}
    return {
        "extends": fragment,
        "data": data,
        "transforms": ["huggingface_tokenize"],
        "transforms_configs": {"huggingface_tokenize": {"path": small_data(bench)}},
        "model": {
            "layers": 2,
            "hidden_size": hidden,
            "heads": 4,
            "heads_kv": 2,
            "transformer_ff": 2 * hidden,
        },
        "training": _STEADY | sizes | {"param_init_method": "xavier_uniform"},
    }
