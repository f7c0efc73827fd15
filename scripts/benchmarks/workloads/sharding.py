"""A rank's memory and traffic at every ZeRO stage, on 100 million parameters, beside the forecast."""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import synthetic
from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.summary import megabytes

STEPS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive_int, default=4, help="one-thread ranks (default: 4)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    bench = replace(bench, threads=1)
    synthetic.write_corpus(bench.scratch, 200_000, 1, compress=False)
    recipe = bench.write_recipe("recipe.yaml", _recipe(args.ranks))
    bench.measure(bench.trainkit, "build-vocab", "-c", recipe)
    return {"ranks": args.ranks, "stages": [_measure_stage(bench, recipe, stage) for stage in range(4)]}


def _measure_stage(bench: Bench, recipe: Path, stage: int) -> dict[str, Any]:
    arguments = ("-c", recipe, f"training.zero_stage={stage}")
    plan = json.loads(bench.measure(bench.trainkit, "check", "--json", *arguments).log.splitlines()[-1])
    bench.measure(bench.trainkit, "train", *arguments)
    rows = map(json.loads, (bench.scratch / "run" / "metrics.jsonl").read_text().splitlines())
    ranks = [row for row in rows if row["event"] == "ranks"]
    shutil.rmtree(bench.scratch / "run")
    foretold = {
        "parameter_bytes": plan["memory_bytes"]["weights"],
        "optimizer_bytes": plan["memory_bytes"]["optimizer"],
        "bytes_sent": STEPS * sum(plan["bytes_sent_per_step"].values()),
        "peak_bytes": sum(plan["memory_bytes"].values()),
    }
    measured = {key: max(row[key] for row in ranks) for key in foretold}
    pairs = (f"{key} {megabytes(measured[key])} ({megabytes(foretold[key])})" for key in foretold)
    print(
        f"stage {stage}, {plan['parameters']:,} parameters, measured (foretold): {', '.join(pairs)}",
        flush=True,
    )
    return {"stage": stage, "measured": measured, "foretold": foretold}


def _recipe(ranks: int) -> dict[str, Any]:
    return {
        "seed": 1234,
        "cache_dir": "cache",
        "src_vocab": "words.counts",
        "src_vocab_size": 1000,
        "data": {"corpus_1": {"path_src": "src"}},
        "model": {
            "architecture": "transformer_lm",
            "layers": 14,
            "hidden_size": 768,
            "heads": 12,
            "transformer_ff": 3072,
        },
        "training": {
            "model_path": "run",
            "world_size": ranks,
            "train_steps": STEPS,
            "accum_count": 2,
            "num_workers": 0,
            "batch_type": "tokens",
            "batch_size": 128,
            "optim": "adamw",
            "learning_rate": 0.0001,
            "param_init_method": "xavier_uniform",
        },
    }
