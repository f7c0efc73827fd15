"""Speed of one job of one-thread ranks on Multi30k, beside that many separate one-thread runs at once."""

import argparse
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import throughput
from benchmarks.bench import Bench
from benchmarks.summary import Spread
from benchmarks.workloads import translation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    translation.add_arguments(parser)
    parser.add_argument("--stage", type=int, choices=range(4), default=0, help="the ZeRO stage (default: 0)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    ranks, bench = bench.threads, replace(bench, threads=1)
    recipe, rounds = translation.prepare(args, bench), []
    for number in range(1, args.rounds + 1):
        with ThreadPoolExecutor(ranks) as pool:
            apart = sum(pool.map(lambda index: _speed(bench, recipe, f"apart-{index}"), range(ranks)))
        layout = f"training={{world_size: {ranks}, zero_stage: {args.stage}}}"
        together = _speed(bench, recipe, "together", layout)
        print(
            f"round {number}  {ranks} runs {apart:6,.0f}  {ranks} ranks {together:6,.0f} target tokens/s",
            flush=True,
        )
        rounds.append({"apart": apart, "together": together})
    efficiency = Spread.of(each["together"] / each["apart"] for each in rounds)
    print(f"ranks / separate runs, median (range): {efficiency}")
    return {"steps": args.steps, "stage": args.stage, "rounds": rounds, "efficiency": asdict(efficiency)}


def _speed(bench: Bench, recipe: Path, folder: str, *overrides: str) -> float:
    bench.measure(
        bench.trainkit, "train", "-c", recipe, f"training.model_path={folder}", "data.valid=", *overrides
    )
    speed = throughput.steady_speed(throughput.trainkit_windows(bench.scratch / folder))
    shutil.rmtree(bench.scratch / folder)
    return speed
