"""Speed and peak memory of DPO or GRPO with LoRA, with TRL and trainkit taking turns.

Every step takes the same GSM8K rows. In DPO an answer is preferred to the next row's. In GRPO nearly all
samples reach the length limit, so both tools write about as many tokens.
"""

import argparse
import json
import shutil
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.peers import TRL
from benchmarks.summary import Spread, megabytes
from benchmarks.workloads import lora
from benchmarks.workloads.trl_parity import REWARD, TRL_SIDE, turn

OBJECTIVES: dict[str, dict[str, Any]] = {
    "dpo": {"type": "dpo"},
    "grpo": {
        "type": "grpo",
        "rewards": "reward.py:checksum",
        "num_generations": 8,
        "max_completion_length": 48,
    },
}
ROWS = {"dpo": 4, "grpo": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", choices=OBJECTIVES)
    lora.add_run_arguments(parser, "HuggingFaceTB/SmolLM2-135M-Instruct", steps=3, rounds=3)
    parser.add_argument("--batch-size", type=positive_int, help="pairs or prompts a step (default: 4 or 2)")
    parser.add_argument("--checkpointing", action="store_true", help="checkpoint each block, in both tools")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    size = args.batch_size or ROWS[args.method]
    lora.take_data(args, bench, size + 1, held_out=1)
    TRL.install(bench.peers)
    _write_rows(bench.scratch, args.method)
    training = {"train_from": args.model, "model_path": "run", "train_steps": args.steps, "num_workers": 0}
    training |= {"lora_layers": "all-linear", "lora_rank": 16, "lora_alpha": 32, "max_grad_norm": 0}
    training |= {"optim": "adamw", "learning_rate": 5e-5, "batch_size": size, "bucket_size": size}
    training |= {"use_ckpting": ["block"] * args.checkpointing, "log_attention_entropy": False}
    recipe = {"seed": 1, "report_every": 1, "data": {"main": {"path": "rows.jsonl"}}, "training": training}
    path = bench.write_recipe("recipe.yaml", recipe | {"objective": OBJECTIVES[args.method]})
    rounds = [_run_round(bench, path, number) for number in range(1, args.rounds + 1)]
    speed = Spread.of(each["trl"]["seconds"] / each["trainkit"]["seconds"] for each in rounds)
    memory = Spread.of(each["trainkit"]["peak_bytes"] / each["trl"]["peak_bytes"] for each in rounds)
    print(f"trainkit / TRL, median (range): speed {speed}, peak memory {memory}", flush=True)
    return {"rounds": rounds, "speed_ratio": asdict(speed), "memory_ratio": asdict(memory)}


def _write_rows(folder: Path, method: str) -> None:
    (folder / "reward.py").write_text(REWARD)
    with (folder / "rows.jsonl").open("w") as file:
        for row, other in pairwise(map(json.loads, (folder / "train.jsonl").read_bytes().splitlines())):
            replies = {
                "chosen": turn("assistant", row["answer"]),
                "rejected": turn("assistant", other["answer"]),
            }
            print(
                json.dumps({"prompt": turn("user", row["question"])} | (replies if method == "dpo" else {})),
                file=file,
            )


def _run_round(bench: Bench, recipe: Path, number: int) -> dict[str, dict[str, Any]]:
    """The seconds are a step's, after the first."""
    peak = bench.measure(TRL.program(bench.peers, "python"), TRL_SIDE, recipe).peak_bytes
    logged = json.loads(recipe.with_suffix(".json").read_text())
    results = {
        "trl": _figures(logged["rows"], [last - first for first, last in pairwise(logged["ends"])], peak)
    }
    peak = bench.measure(bench.trainkit, "train", "-c", recipe).peak_bytes
    rows = map(json.loads, (bench.scratch / "run/metrics.jsonl").read_text().splitlines())
    steps = [each for each in rows if each["event"] == "train"]
    results["trainkit"] = _figures(
        steps, [each["tokens"] / each["tokens_per_second"] for each in steps[1:]], peak
    )
    shutil.rmtree(bench.scratch / "run")
    for tool, each in results.items():
        length = f"  {each['length']:.1f} tokens a sample" if each["length"] else ""
        figures = f"{each['seconds']:5.1f} s a step  peak {megabytes(each['peak_bytes'])}{length}"
        print(f"round {number}  {tool:<8}  {figures}", flush=True)
    return results


def _figures(rows: list[dict[str, Any]], seconds: list[float], peak: int) -> dict[str, Any]:
    length = fmean(each.get("completions/mean_length", 0) for each in rows[1:])
    return {"seconds": fmean(seconds), "peak_bytes": peak, "length": length}
