"""Peak memory of a TIES merge of 3 GB models, and of ones with a tenth of their layers."""

import argparse
import shutil
import subprocess
import sys
from typing import Any

from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.summary import megabytes
from benchmarks.workloads.merge import ties_recipe

# In a process of its own: a child starts with its parent's peak of memory.
WRITE = """
import json, pathlib, sys, torch
from trainkit.formats.hf.weights import write_shards
folder, layers = pathlib.Path(sys.argv[1]), int(sys.argv[2])
shapes = {"model.embed_tokens.weight": (32000, 1536)}
for layer in range(layers):
    shapes |= {f"model.layers.{layer}.self_attn.{each}_proj.weight": (1536, 1536) for each in "qkvo"}
    shapes |= {f"model.layers.{layer}.mlp.{each}.weight": (6144, 1536) for each in ("gate", "up", "down")}
outlines = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
folder.mkdir()
torch.manual_seed(len(folder.name))
write_shards(folder, outlines, (torch.randn(shape).bfloat16() for shape in shapes.values()))
(folder / "config.json").write_text(json.dumps({"model_type": "synthetic", "vocab_size": 32000}))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=positive_int, default=40, help="of the large models (default: 40)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    recipe, rows = bench.write_recipe("ties.yaml", ties_recipe("base", "tuned")), []
    for layers in (max(args.layers // 10, 1), args.layers):
        for name in ("base", "tuned"):
            subprocess.run([sys.executable, "-c", WRITE, bench.scratch / name, str(layers)], check=True)
        size = sum(each.stat().st_size for each in (bench.scratch / "base").iterdir())
        done = bench.measure(bench.trainkit, "merge", "-c", recipe, "-o", "out", "--dtype", "bf16")
        rows.append({"layers": layers, "bytes": size, "seconds": done.seconds, "peak_bytes": done.peak_bytes})
        figures = f"{done.seconds:5.1f} s  peak {megabytes(done.peak_bytes)}"
        print(f"{layers:3} layers, {megabytes(size):>9} a model  {figures}", flush=True)
        for name in ("base", "tuned", "out"):
            shutil.rmtree(bench.scratch / name)
    ratio = rows[1]["peak_bytes"] / rows[0]["peak_bytes"]
    print(f"large / small: peak memory {ratio:.2f}")
    return {"models": rows, "memory_ratio": ratio}
