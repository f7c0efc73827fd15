"""Training speed and peak memory on Multi30k, with eole and trainkit, eager and compiled, taking turns."""

import argparse
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks import datasets, process, throughput
from benchmarks.arguments import absolute_path, add_data_argument, positive_int
from benchmarks.bench import REPOSITORY, Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import EOLE
from benchmarks.process import Measurement
from benchmarks.summary import Spread, megabytes

TEXT_FILES = ("train.en", "train.de", "val.en", "val.de")
TOKENIZER_FILES = ("spm8k.model", "spm8k.counts")
RUN_FOLDER = "run"
DEFAULT_REPORT_EVERY = 50
VARIANTS = {"eager": (), "compiled": ("training.torch_compile=true",)}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_bytes: int
    seconds: float
    other_seconds: float

    @classmethod
    def of(cls, measured: Measurement, windows: list[throughput.Window]) -> "Result":
        """`other_seconds` is all beyond the steps at their steady speed: start-up, validation and saving."""
        speed = throughput.steady_speed(windows)
        training = sum(each.tokens for each in windows) / speed
        return cls(speed, measured.peak_bytes, measured.seconds, measured.seconds - training)

    def __str__(self) -> str:
        speed = f"{self.tokens_per_second:6,.0f} target tokens/s  peak {megabytes(self.peak_bytes):>8}"
        return f"{speed}  {self.seconds:4.0f} s in all, {self.other_seconds:.1f} s of it not training"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser, "multi30k/, its files plain or gzip")
    parser.add_argument(
        "--recipe",
        type=absolute_path,
        default=REPOSITORY / "recipes/multi30k/benchmark.yaml",
        metavar="FILE",
        help="a recipe that both tools accept (default: recipes/multi30k/benchmark.yaml)",
    )
    parser.add_argument("--steps", type=positive_int, default=100, help="steps a run (default: 100)")
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each tool (default: 3)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    recipe = prepare(args, bench)
    EOLE.install(bench.peers)
    rounds = [_run_round(bench, recipe, number) for number in range(1, args.rounds + 1)]
    return {
        "steps": args.steps,
        "rounds": [{tool: asdict(result) for tool, result in each.items()} for each in rounds],
        **{variant: _compare(variant, rounds) for variant in VARIANTS},
    }


def _compare(variant: str, rounds: list[dict[str, Result]]) -> dict[str, Any]:
    pairs = [(each[variant], each["eole"]) for each in rounds]
    speed = Spread.of(ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in pairs)
    memory = Spread.of(ours.peak_bytes / theirs.peak_bytes for ours, theirs in pairs)
    other = Spread.of(ours.other_seconds for ours, _ in pairs)
    print(f"{variant} / eole, median (range): speed {speed}, peak memory {memory}; not training {other} s")
    return {"speed_ratio": asdict(speed), "memory_ratio": asdict(memory), "other_seconds": asdict(other)}


def prepare(args: argparse.Namespace, bench: Bench) -> Path:
    """Fill the scratch folder with the data and the shortened recipe."""
    if args.data is None:
        raise BenchmarkError("name the folder that holds multi30k/, with --data DIR or $TRAINKIT_DATA")
    recipe = bench.write_recipe("recipe.yaml", _shortened(_read_recipe(args.recipe), args.steps))
    _prepare_data(bench, args.data / "multi30k", recipe)
    return recipe


def _read_recipe(path: Path) -> dict[str, Any]:
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BenchmarkError(f"cannot read the recipe: {error}") from error
    if not isinstance(recipe, dict) or not isinstance(recipe.get("training"), dict):
        raise BenchmarkError(f"{path} has no training section")
    return recipe


def _shortened(recipe: dict[str, Any], steps: int) -> dict[str, Any]:
    window = recipe.get("report_every", DEFAULT_REPORT_EVERY)
    if steps % window or steps < 2 * window:
        raise BenchmarkError(f"--steps must be a multiple of report_every ({window}), at least {2 * window}")
    # One validation and one save, after the last report: both count towards the peak and neither towards
    # the speed. eole does not validate at the end by itself, and would time an earlier one as training.
    schedule = dict.fromkeys(("train_steps", "valid_steps", "save_checkpoint_steps"), steps)
    return {**recipe, "training": {**recipe["training"], **schedule, "model_path": RUN_FOLDER}}


def _prepare_data(bench: Bench, folder: Path, recipe: Path) -> None:
    for name in TEXT_FILES:
        datasets.unpack(folder, name, bench.scratch)
    present = [name for name in TOKENIZER_FILES if datasets.find(folder, name)]
    # Counts are of one model's pieces, so they are no use without that model.
    if TOKENIZER_FILES[0] in present:
        for name in present:
            datasets.unpack(folder, name, bench.scratch)
    if len(present) < len(TOKENIZER_FILES):
        bench.measure(bench.trainkit, "build-vocab", "-c", recipe)


def _run_round(bench: Bench, recipe: Path, number: int) -> dict[str, Result]:
    results = {}
    for tool in ("eole", *VARIANTS):
        results[tool] = train_eole(bench, recipe) if tool == "eole" else _train_trainkit(bench, recipe, tool)
        print(f"round {number}  {tool:<8}  {results[tool]}", flush=True)
    return results


def train_eole(bench: Bench, recipe: Path) -> Result:
    measured = bench.measure(EOLE.program(bench.peers, "eole"), "train", "-c", recipe)
    shutil.rmtree(bench.scratch / RUN_FOLDER)
    return Result.of(measured, throughput.eole_windows(measured.log))


def _train_trainkit(bench: Bench, recipe: Path, variant: str) -> Result:
    measured = bench.measure(bench.trainkit, "train", "-c", recipe, *VARIANTS[variant])
    if "without torch_compile" in measured.log:
        raise BenchmarkError(f"trainkit could not compile. Its log ends:\n{process.tail(measured.log)}")
    windows = throughput.trainkit_windows(bench.scratch / RUN_FOLDER)
    shutil.rmtree(bench.scratch / RUN_FOLDER)
    return Result.of(measured, windows)
