"""The memory that `check` plans, beside the peak of the run, for three shapes in fp32 and bf16."""

import argparse
import json
import shutil
from typing import Any

from benchmarks import synthetic
from benchmarks.bench import Bench
from benchmarks.summary import megabytes

TEXT = {"text": {"path_txt": "src/00000.txt"}}
# They are narrow, since bf16 products are very slow on a processor without units for them.
NARROW = {"hidden_size": 64, "heads": 4, "transformer_ff": 192}
SHAPES: dict[str, dict[str, Any]] = {
    "translation, with dropout": {
        "extends": ["transformer-small", "adam-noam"],
        "data": {"pairs": {"path_src": "src", "path_tgt": "tgt"}},
        "model": NARROW | {"layers": 4},
        "training": {"batch_type": "tokens", "batch_size": 8192},
    },
    "Llama, windows of 4,096": {
        "extends": ["lm-tiny", "adamw-cosine"],
        "data": TEXT,
        "model": NARROW | {"layers": 8},
        "training": {"context_length": 4096, "batch_size": 3},
    },
    "Llama, attention dropout, within 1 GiB": {
        "extends": ["lm-tiny", "adamw-cosine"],
        "data": TEXT,
        "model": NARROW | {"layers": 4},
        "training": {
            "context_length": 1024,
            "batch_size": 12,
            "attention_dropout": 0.1,
            "memory_limit": "1GiB",
        },
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--types", nargs="+", default=["fp32", "bf16"], help="default: fp32 bf16")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    synthetic.write_corpus(bench.scratch, 2_000_000, 1, compress=False)
    common = {"seed": 1, "cache_dir": "cache", "src_vocab_size": 500, "tgt_vocab_size": 500}
    short = {"model_path": "run", "train_steps": 2, "num_workers": 0}
    figures = {}
    for name, shape in SHAPES.items():
        recipe = bench.write_recipe("recipe.yaml", common | shape | {"training": short | shape["training"]})
        for dtype in args.types:
            arguments = "-c", recipe, f"training.compute_dtype={dtype}"
            bench.measure(bench.trainkit, "build-vocab", *arguments)
            plan = json.loads(
                bench.measure(bench.trainkit, "check", "--json", *arguments).log.splitlines()[-1]
            )
            planned, peak = (
                sum(plan["memory_bytes"].values()),
                bench.measure(bench.trainkit, "train", *arguments).peak_bytes,
            )
            shutil.rmtree(bench.scratch / "run")
            sizes = (
                f"planned {megabytes(planned)}, of which {megabytes(plan['memory_bytes']['runtime'])} runtime"
            )
            print(f"{name}, {dtype}: {sizes}; peak {megabytes(peak)}; {planned / peak:.2f}", flush=True)
            figures[f"{name}, {dtype}"] = {"planned_bytes": planned, "peak_bytes": peak, "fit": plan["fit"]}
    return figures
