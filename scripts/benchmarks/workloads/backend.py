"""Speed and memory of the transformers back end, beside a plain transformers loop on the same batches."""

import argparse
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import datasets
from benchmarks.arguments import add_data_argument, positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.summary import Spread, megabytes

LOOP = Path(__file__).with_name("backend_loop.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser, "multi30k/")
    parser.add_argument("--model", default="google-t5/t5-small", help="a hub name or an absolute folder")
    parser.add_argument("--steps", type=positive_int, default=20, help="steps a run (default: 20)")
    parser.add_argument("--batch-size", type=positive_int, default=32, help="pairs a step (default: 32)")
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each tool (default: 3)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    if args.data is None:
        raise BenchmarkError("name the folder that holds multi30k/, with --data DIR or $TRAINKIT_DATA")
    if args.steps < 2:
        raise BenchmarkError("--steps must be at least 2, as the first is not timed")
    for name in ("train.en", "train.de"):
        datasets.unpack(args.data / "multi30k", name, bench.scratch)
    training = {"train_from": args.model, "backend": "transformers", "model_path": "run", "epochs": None}
    training |= {"train_steps": args.steps, "batch_size": args.batch_size, "context_length": 128}
    training |= {"learning_rate": 1e-4, "decay_method": "none", "warmup_ratio": None, "bucket_size": 4096}
    data = {"multi30k": {"path_src": "train.en", "path_tgt": "train.de"}}
    recipe = {"extends": "full-finetune", "seed": 1, "data": data, "training": training}
    path = bench.write_recipe("recipe.yaml", recipe)
    rounds = [_run_round(bench, path, number) for number in range(1, args.rounds + 1)]
    speed, memory = (
        Spread.of(each["trainkit"][key] / each["plain"][key] for each in rounds)
        for key in ("tokens_per_second", "peak_bytes")
    )
    print(f"trainkit / plain loop, median (range): speed {speed}, peak memory {memory}", flush=True)
    return {"rounds": rounds, "speed_ratio": asdict(speed), "memory_ratio": asdict(memory)}


def _run_round(bench: Bench, recipe: Path, number: int) -> dict[str, dict[str, float]]:
    """trainkit goes first, and leaves its batches for the plain loop."""
    results, output = {}, bench.scratch / "figures.json"
    for tool in ("trainkit", "plain"):
        measured = bench.measure(bench.trainkit.with_name("python"), LOOP, tool, recipe, output)
        results[tool] = found = json.loads(output.read_bytes()) | {"peak_bytes": measured.peak_bytes}
        figures = f"last loss {found['loss']:.3f}  {found['tokens_per_second']:5,.0f} target tokens/s"
        print(f"round {number}  {tool:<8}  {figures}  peak {megabytes(measured.peak_bytes):>9}", flush=True)
    shutil.rmtree(bench.scratch / "run")
    return results
