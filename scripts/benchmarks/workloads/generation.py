"""Speed of greedy replies to GSM8K's questions, in fp32, with `transformers` and trainkit taking turns."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.summary import Spread, megabytes
from benchmarks.workloads import lora

SIDE = Path(__file__).with_name("generation_side.py")
BATCH_SIZES = "1", "32"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lora.add_run_arguments(parser, "HuggingFaceTB/SmolLM2-360M-Instruct", steps=64, rounds=3)


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    """A step is a token of each reply."""
    lora.take_data(args, bench, int(BATCH_SIZES[-1]), held_out=1)
    rounds = [
        [_generate(args, bench, tool, number) for tool in ("transformers", "trainkit")]
        for number in range(1, args.rounds + 1)
    ]
    figures = {}
    for size in BATCH_SIZES:
        speed = Spread.of(theirs[size]["seconds"] / ours[size]["seconds"] for theirs, ours in rounds)
        texts = zip(*(each[size]["texts"] for each in rounds[0]), strict=True)
        same = sum(theirs == ours for theirs, ours in texts)
        print(f"batch of {size:<2}  trainkit's speed over that of generate {speed}, with {same} equal texts")
        figures[size] = {"speed_ratio": asdict(speed), "same_texts": same}
    return figures


def _generate(args: argparse.Namespace, bench: Bench, tool: str, number: int) -> dict[str, Any]:
    measured = bench.measure(
        sys.executable, SIDE, tool, args.model, "train.jsonl", str(args.steps), *BATCH_SIZES
    )
    found: dict[str, Any] = json.loads(measured.log.splitlines()[-1])
    speeds = (
        f"batch of {size}: {int(size) * args.steps / found[size]['seconds']:5.1f} tokens/s"
        for size in BATCH_SIZES
    )
    print(
        f"round {number}  {tool:<12}  {'  '.join(speeds)}  peak {megabytes(measured.peak_bytes)}", flush=True
    )
    return found
