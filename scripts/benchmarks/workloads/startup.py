"""How long `--help` and the refusal of a recipe with a typo take."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import process
from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import EOLE
from benchmarks.summary import Spread

TYPO = "learning_rat"
WRONG_INPUT_STATUS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=positive_int, default=7, help="runs of each command (default: 7)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    recipe = _write_recipe_with_typo(bench)
    seconds = {"trainkit --help": _time_help(bench, bench.trainkit, args.rounds)}
    for command in ("check", "train"):
        seconds[f"trainkit {command} -c {recipe.name}"] = _time_refusal(bench, command, recipe, args.rounds)
    if EOLE.is_installed(bench.peers):
        seconds["eole --help"] = _time_help(bench, EOLE.program(bench.peers, "eole"), args.rounds)
    print("seconds, median (range)")
    for label, spread in seconds.items():
        print(f"{label:<30}{spread}")
    return {"rounds": args.rounds, "seconds": {label: asdict(spread) for label, spread in seconds.items()}}


def _write_recipe_with_typo(bench: Bench) -> Path:
    (bench.scratch / "lines.txt").write_text("one two three\n", encoding="utf-8")
    recipe = {
        "data": {"corpus_1": {"path_src": "lines.txt", "path_tgt": "lines.txt"}},
        "model": {"architecture": "transformer"},
        "training": {"model_path": "run", "train_steps": 1, TYPO: 0.001},
    }
    return bench.write_recipe("typo.yaml", recipe)


def _time_help(bench: Bench, program: Path, rounds: int) -> Spread:
    # An untimed first run compiles bytecode and warms the file cache.
    bench.measure(program, "--help")
    return Spread.of(bench.measure(program, "--help").seconds for _ in range(rounds))


def _time_refusal(bench: Bench, command: str, recipe: Path, rounds: int) -> Spread:
    words = (bench.trainkit, command, "-c", recipe)
    # A usage error has the same status and comes sooner, so the untimed run must name the typo.
    log = bench.measure(*words, expected_status=WRONG_INPUT_STATUS).log
    if TYPO not in log:
        raise BenchmarkError(f"trainkit {command} did not name the typo. Its log ends:\n{process.tail(log)}")
    return Spread.of(bench.measure(*words, expected_status=WRONG_INPUT_STATUS).seconds for _ in range(rounds))
