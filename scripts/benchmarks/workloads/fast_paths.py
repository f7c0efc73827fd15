"""What each fast path gains over plain fp32 on one device, for a language model on generated text."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import synthetic, throughput
from benchmarks.arguments import positive_int
from benchmarks.bench import Bench

TEXT_BYTES = 4_000_000
BF16 = "training.compute_dtype=bf16"
VARIANTS = {
    "fp32": (),
    "tf32": ("training.allow_tf32=true",),
    "bf16, padded attention": (BF16, "training.self_attn_backend=pytorch"),
    "bf16": (BF16,),
    "bf16, compiled": (BF16, "training.torch_compile=true"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="recipe keys, as for another shape")
    parser.add_argument("--device", default="cuda", help="training.device (default: cuda)")
    parser.add_argument("--window", type=positive_int, default=10, help="steps to a report (default: 10)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    bench = replace(bench, hides_gpus=False)
    synthetic.write_corpus(bench.scratch / "text", TEXT_BYTES, files_per_side=200, compress=False)
    recipe, figures = _recipe(bench, args), {}
    for number, (name, keys) in enumerate(VARIANTS.items()):
        folder = bench.scratch / f"run-{number}"
        keys = *args.overrides, *keys, f"training.model_path={folder}"
        log = bench.measure(bench.trainkit, "train", "-c", recipe, *keys).log
        speed, nll = throughput.steady_speed(throughput.trainkit_windows(folder)), _last_nll(folder)
        figures[name] = {"tokens_per_second": speed, "nll": nll}
        gain = speed / figures["fp32"]["tokens_per_second"]
        print(f"{name:<24}{speed:10,.0f} tokens/s  {gain:5.2f} times fp32  final nll {nll:.4f}", flush=True)
        for warning in (line for line in log.splitlines() if line.startswith("warning")):
            print(f"  {warning}")
    return figures


def _recipe(bench: Bench, args: argparse.Namespace) -> Path:
    recipe = {
        "extends": ["lm-small", "adamw-cosine"],
        "seed": 1,
        "report_every": args.window,
        "data": {"text": {"path_txt": "text/src"}},
        "transforms": ["sentencepiece"],
        "transforms_configs": {"sentencepiece": {"src_subword_model": "pieces.model"}},
        "src_vocab_size": 8000,
        "training": {
            "device": args.device,
            "train_steps": 4 * args.window,
            "context_length": 1024,
            "batch_size": 8,
            "num_workers": 1,
            "log_attention_entropy": False,
        },
    }
    return bench.write_recipe("recipe.yaml", recipe)


def _last_nll(run: Path) -> float:
    rows = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    return [row for row in rows if row["event"] == "train"][-1]["nll"]
