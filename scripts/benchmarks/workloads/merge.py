"""Time and peak memory of a TIES merge of SmolLM2, with mergekit and trainkit taking turns."""

import argparse
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.peers import MERGEKIT
from benchmarks.summary import Spread, megabytes
from trainkit.formats.opening import locate

DENSITY = 0.4
WEIGHT = [{"filter": "mlp", "value": [0.1, 0.9, 0.4]}, {"value": 0.6}]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each tool (default: 3)")


def ties_recipe(base: str, model: str) -> dict[str, Any]:
    return {
        "merge_method": "ties",
        "base_model": base,
        "models": [{"model": model, "parameters": {"density": DENSITY, "weight": WEIGHT}}],
        "parameters": {"normalize": False},
        "dtype": "float32",
    }


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    folders = [str(locate(name)[2]()) for name in (args.base, args.model)]
    recipe = bench.write_recipe("ties.yaml", ties_recipe(*folders))
    MERGEKIT.install(bench.peers)
    commands = {
        "mergekit": (MERGEKIT.program(bench.peers, "mergekit-yaml"), recipe, "mergekit"),
        "trainkit": (bench.trainkit, "merge", "-c", recipe, "-o", "trainkit"),
    }
    rounds: list[dict[str, dict[str, float]]] = [{} for _ in range(args.rounds)]
    for number, results in enumerate(rounds, start=1):
        for tool, command in commands.items():
            shutil.rmtree(bench.scratch / tool, ignore_errors=True)
            done = bench.measure(*command)
            results[tool] = {"seconds": done.seconds, "peak_bytes": done.peak_bytes}
            print(
                f"round {number}  {tool}  {done.seconds:5.1f} s  peak {megabytes(done.peak_bytes):>9}",
                flush=True,
            )
    speed = Spread.of(each["mergekit"]["seconds"] / each["trainkit"]["seconds"] for each in rounds)
    memory = Spread.of(each["trainkit"]["peak_bytes"] / each["mergekit"]["peak_bytes"] for each in rounds)
    print(f"trainkit / mergekit, median (range): speed {speed}, peak memory {memory}")
    gaps = _gaps(*map(Path, folders), bench.scratch / "trainkit", bench.scratch / "mergekit")
    print(
        f"{gaps['share_at_the_cut']:.2%} of the weights have a change as large as their tensor's cut,"
        f" and the others differ by at most {gaps['largest_elsewhere']:.1e}"
    )
    return {"rounds": rounds, "speed_ratio": asdict(speed), "memory_ratio": asdict(memory), **gaps}


def _gaps(*folders: Path) -> dict[str, float]:
    """Of a base, a model and their two merges. Which equal changes at the cut are kept is arbitrary."""
    # Only now: a child starts with its parent's peak of memory.
    from trainkit.formats.tensor_files import TensorFiles

    stores, tied, count, largest = [TensorFiles(each) for each in folders], 0, 0, 0.0
    for name in stores[-1].layouts:
        base, model, ours, theirs = (each.mapped(name).float().flatten() for each in stores)
        sizes = (model - base).abs()
        at_the_cut = sizes == sizes.kthvalue(len(sizes) - int(DENSITY * len(sizes)) + 1).values
        tied, count = tied + int(at_the_cut.sum()), count + len(sizes)
        largest = max(largest, float((ours - theirs).abs().masked_fill(at_the_cut, 0).max()))
    return {"share_at_the_cut": tied / count, "largest_elsewhere": largest}
