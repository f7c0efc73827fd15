"""What the quantization workloads share: the model, the text, and trainkit's two commands."""

import argparse
import json
import shutil
from typing import Any

from benchmarks import datasets
from benchmarks.arguments import add_data_argument
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.process import Measurement
from trainkit.formats.opening import locate

CALIBRATION, TEST = "valid.txt", "test.txt"
GROUPS = ("--group-size", "64")
CALIBRATED = (*GROUPS, "--calibration", CALIBRATION)


def add_arguments(parser: argparse.ArgumentParser, folders: str = "wikitext-2/") -> None:
    add_data_argument(parser, f"{folders}, with files that are plain or gzip")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")


def prepare(args: argparse.Namespace, bench: Bench) -> str:
    """Returns the model's folder."""
    if args.data is None:
        raise BenchmarkError("name the folder that holds wikitext-2/, with --data DIR or $TRAINKIT_DATA")
    for name in (CALIBRATION, TEST):
        datasets.unpack(args.data / "wikitext-2", name, bench.scratch)
    return str(locate(args.model)[2]().absolute())


def printed_json(done: Measurement) -> dict[str, Any]:
    return json.loads([line for line in done.log.splitlines() if line.startswith("{")][-1])


def quantize(bench: Bench, model: str, *flags: str) -> Measurement:
    """Into the folder `out`."""
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    return bench.measure(bench.trainkit, "quantize", model, "-o", "out", "--json", *flags)


def perplexity(bench: Bench, model: str) -> float:
    size = ("--window", "512", "--windows", "16")
    done = bench.measure(bench.trainkit, "evaluate", model, "--src", TEST, *size, "--json")
    return printed_json(done)["perplexity"]
