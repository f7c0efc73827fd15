"""Peak memory over all of trainkit's processes, on a small and a large corpus of 2,000 files each."""

import argparse
import shutil
from dataclasses import replace
from typing import Any

from benchmarks import synthetic
from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.summary import megabytes

FILES_PER_SIDE = 1000
# The first start indexes the corpus and builds the tokenizer. The second is a fresh run that finds both.
STARTS = ("first", "cached")

Figures = dict[str, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gzip", action="store_true", help="write the corpus compressed")
    parser.add_argument("--steps", type=positive_int, default=300, help="steps a run (default: 300)")
    parser.add_argument(
        "--megabytes",
        type=positive_int,
        nargs=2,
        default=(100, 1000),
        metavar=("SMALL", "LARGE"),
        help="the two corpus sizes, before compression (default: 100 1000)",
    )


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    small, large = (_measure_size(bench, size, args.steps, args.gzip) for size in args.megabytes)
    ratios = {start: {key: large[start][key] / small[start][key] for key in small[start]} for start in STARTS}
    for start, ratio in ratios.items():
        print(
            f"{args.megabytes[1]:,} MB / {args.megabytes[0]:,} MB, {start} start: "
            f"peak memory {ratio['peak_bytes']:.3f}, wall time {ratio['seconds']:.2f}"
        )
    settings = {"steps": args.steps, "gzip": args.gzip, "megabytes": args.megabytes}
    return {**settings, "small": small, "large": large, "ratios": ratios}


def _measure_size(bench: Bench, size: int, steps: int, compress: bool) -> dict[str, Figures]:
    bench = replace(bench, scratch=bench.scratch / f"{size}mb")
    synthetic.write_corpus(bench.scratch, size * 10**6, FILES_PER_SIDE, compress=compress)
    figures = {}
    for start in STARTS:
        recipe = bench.write_recipe(f"{start}.yaml", _recipe(f"run-{start}", steps))
        measured = bench.measure(bench.trainkit, "train", "-c", recipe)
        figures[start] = {"peak_bytes": measured.peak_bytes, "seconds": measured.seconds}
        peak = megabytes(measured.peak_bytes)
        print(
            f"{size:5,} MB of text  {start:<6} start  peak {peak:>8}  {measured.seconds:6.1f} s", flush=True
        )
    shutil.rmtree(bench.scratch)
    return figures


def _recipe(model_path: str, steps: int) -> dict[str, Any]:
    return {
        "seed": 1234,
        "cache_dir": "cache",
        "src_vocab": "pieces.counts",
        "share_vocab": True,
        "src_vocab_size": 4000,
        "data": {"corpus_1": {"path_src": "src", "path_tgt": "tgt"}},
        "transforms": ["sentencepiece"],
        "transforms_configs": {
            "sentencepiece": {"src_subword_model": "pieces.model", "tgt_subword_model": "pieces.model"}
        },
        "model": {
            "architecture": "transformer",
            "layers": 2,
            "hidden_size": 64,
            "heads": 4,
            "transformer_ff": 128,
        },
        "training": {
            "model_path": model_path,
            "train_steps": steps,
            "num_workers": 2,
            "batch_type": "tokens",
            "batch_size": 2048,
            "normalization": "tokens",
            "optim": "adam",
            "learning_rate": 0.001,
            "param_init_method": "xavier_uniform",
        },
    }
