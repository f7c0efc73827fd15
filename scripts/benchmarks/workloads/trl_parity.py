"""Two steps of each post-training loss on a tiny Llama, beside TRL's. Each step is one micro-batch."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import TRL

TRL_SIDE = Path(__file__).with_name("trl_side.py")
TOLERANCE = 1e-4
# It writes nothing after a reply's end token, which TRL would score.
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REWARD = """import json


def checksum(prompts, completion_ids, **others):
    drawn = {}
    for prompt, ids in zip(prompts, completion_ids):
        drawn.setdefault(prompt[0]["content"], []).append(ids)
    with open("drawn.jsonl", "a") as file:
        print(json.dumps(drawn), file=file)
    return [sum(each) % 7 for each in completion_ids]
"""
PAIRS = [
    ("What is two and two?", "Four.", "It is five, I think."),
    ("Name a colour", "Red is one of them.", "Dog"),
    ("Say hello", "Hello there!", "No"),
]
_GRPO = {"type": "grpo", "rewards": "reward.py:checksum", "num_generations": 4, "max_completion_length": 6}
_DISTILL = {"type": "distill", "teacher_model_name_or_path": "teacher", "lmbda": 0.0}
OBJECTIVES: dict[str, dict[str, Any]] = {
    "dpo": {"type": "dpo"},
    "ipo": {"type": "dpo", "loss_type": ["ipo"], "beta": 1.0},
    "dpo-norm-sft": {
        "type": "dpo",
        "loss_type": ["sigmoid_norm", "sft"],
        "loss_weights": [1.0, 0.5],
        "beta": 2.0,
    },
    "cpo": {"type": "cpo"},
    "simpo": {"type": "cpo", "loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0},
    "orpo": {"type": "orpo"},
    "kto": {"type": "kto"},
    "reward": {"type": "reward", "center_rewards_coefficient": 0.1},
    "dapo": _GRPO,
    "grpo-kl": _GRPO | {"loss_type": "grpo", "beta": 0.5, "temperature": 0.8},
    "dr-grpo": _GRPO | {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "gspo": _GRPO | {"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.5},
    "forward-kl": _DISTILL | {"beta": 0.0},
    "jensen-shannon": _DISTILL | {"beta": 0.5},
    "reverse-kl": _DISTILL | {"beta": 1.0},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", default=list(OBJECTIVES), metavar="LOSS", help=", ".join(OBJECTIVES)
    )


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    import trainkit

    TRL.install(bench.peers)
    _write_models(bench.scratch)
    (bench.scratch / "reward.py").write_text(REWARD)
    recipes = [_recipe(bench, name) for name in args.names]
    with contextlib.chdir(bench.scratch):
        for recipe in recipes:
            trainkit.export(trainkit.train(recipe).model_path, recipe.with_suffix(".ours"))
            if (drawn := Path("drawn.jsonl")).exists():
                drawn.rename(recipe.with_suffix(".samples"))
    bench.measure(TRL.program(bench.peers, "python"), TRL_SIDE, *recipes)
    figures = {recipe.stem: _gaps(recipe) for recipe in recipes}
    for name, gaps in figures.items():
        print(f"{name:<15} {'  '.join(f'{key} within {gap:.0e}' for key, gap in gaps.items())}", flush=True)
    if wrong := [name for name, gaps in figures.items() if not max(gaps.values()) <= TOLERANCE]:
        raise BenchmarkError(f"these differ from TRL's by more than {TOLERANCE}: {', '.join(wrong)}")
    return figures


def turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _write_models(folder: Path) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, "<|endoftext|>"
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **shape, **ids)
    for seed, name in enumerate(("base", "teacher")):
        torch.manual_seed(seed)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def _rows(kind: str) -> list[dict[str, Any]]:
    pairs = [(turn("user", ask), *(turn("assistant", each) for each in replies)) for ask, *replies in PAIRS]
    if kind == "kto":  # With two examples, both tools give each prompt the other's reply.
        return [
            {"prompt": ask, "completion": good, "label": not at}
            for at, (ask, good, _) in enumerate(pairs[:2])
        ]
    if kind in ("grpo", "distill"):
        return [{"prompt": ask} if kind == "grpo" else {"messages": ask + good} for ask, good, _ in pairs]
    return [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in pairs]


def _recipe(bench: Bench, name: str) -> Path:
    rows = _rows(OBJECTIVES[name]["type"])
    (bench.scratch / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    training = {"train_from": "base", "model_path": f"{name}.run", "train_steps": 2, "num_workers": 0}
    training |= {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "device": "cpu"}
    training |= {"batch_size": len(rows), "bucket_size": len(rows)}
    data = {"main": {"path": f"{name}.jsonl"}}
    recipe = {"seed": 1, "report_every": 1, "data": data, "objective": OBJECTIVES[name], "training": training}
    return bench.write_recipe(f"{name}.yaml", recipe)


def _gaps(recipe: Path) -> dict[str, float]:
    from safetensors.torch import load_file

    lines = (recipe.with_suffix(".run") / "metrics.jsonl").read_text().splitlines()
    ours = [row for row in map(json.loads, lines) if row["event"] == "train"]
    theirs = json.loads(recipe.with_suffix(".json").read_text())["rows"]
    if (
        recipe.stem == "orpo"
    ):  # TRL's other term covers the prompt too, so only a first step's ratio can agree.
        return {"log_odds_ratio": abs(ours[0]["log_odds_ratio"] - theirs[0]["log_odds_ratio"])}
    gaps = {
        key: max(abs(one[key] - other[key]) for one, other in zip(ours, theirs, strict=True))
        for key in ("loss", "grad_norm")
    }
    one, other = (load_file(recipe.with_suffix(each) / "model.safetensors") for each in (".ours", ".theirs"))
    return gaps | {"weights": max(float((one[name] - other[name]).abs().max()) for name in other)}
