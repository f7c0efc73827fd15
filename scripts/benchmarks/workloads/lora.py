"""Held-out loss, speed and peak memory of LoRA on GSM8K, with PEFT and trainkit taking turns."""

import argparse
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import datasets, throughput
from benchmarks.arguments import add_data_argument, positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import PEFT
from benchmarks.summary import Spread, megabytes

HELD_OUT_ROWS = 64
RUN_FOLDER = "run"
PEFT_LOOP = Path(__file__).with_name("peft_loop.py")
FIELDS = {"prompt": "question", "response": "answer"}
# Both tools read these from the recipe.
SETTINGS = {"lora_rank": 16, "lora_alpha": 32, "learning_rate": 5e-4, "batch_size": 8}


@dataclass(frozen=True)
class Result:
    held_out_loss: float
    held_out_tokens: int
    tokens_per_second: float
    peak_bytes: int
    seconds: float

    def __str__(self) -> str:
        figures = (
            f"held-out loss {self.held_out_loss:.4f}  {self.tokens_per_second:5,.0f} supervised tokens/s"
        )
        return f"{figures}  peak {megabytes(self.peak_bytes):>9}  {self.seconds:4.0f} s in all"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "HuggingFaceTB/SmolLM2-135M-Instruct", steps=30, rounds=3)
    parser.add_argument("--qlora", action="store_true", help="end with one run of trainkit's QLoRA")


def add_run_arguments(parser: argparse.ArgumentParser, model: str, steps: int, rounds: int) -> None:
    add_data_argument(parser, "gsm8k/, its files plain or gzip")
    parser.add_argument("--model", default=model, help="a hub name or an absolute folder")
    parser.add_argument("--steps", type=positive_int, default=steps, help=f"steps a run (default: {steps})")
    parser.add_argument(
        "--rounds", type=positive_int, default=rounds, help=f"runs of each tool (default: {rounds})"
    )


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    take_data(args, bench, args.steps * int(SETTINGS["batch_size"]), HELD_OUT_ROWS)
    figures = compare(args, bench, {})
    if args.qlora:
        quantized = _train_trainkit(bench, _recipe(bench, "qlora", args.model, 1, {}))
        print(f"QLoRA    trainkit  {quantized}")
        figures["qlora"] = asdict(quantized)
    return figures


def take_data(args: argparse.Namespace, bench: Bench, rows: int, held_out: int) -> None:
    if args.data is None:
        raise BenchmarkError("name the folder that holds gsm8k/, with --data DIR or $TRAINKIT_DATA")
    if args.steps < 2:
        raise BenchmarkError("--steps must be at least 2, as the first is not timed")
    take_rows(args.data / "gsm8k", "train", rows, bench.scratch)
    take_rows(args.data / "gsm8k", "test", held_out, bench.scratch)


def compare(args: argparse.Namespace, bench: Bench, settings: dict[str, Any]) -> dict[str, Any]:
    """Runs the rounds. `settings` go under `training:`, which both tools read."""
    PEFT.install(bench.peers)
    rounds = [_run_round(bench, args.model, number, settings) for number in range(1, args.rounds + 1)]
    pairs = [(each["trainkit"], each["peft"]) for each in rounds]
    speed = Spread.of(ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in pairs)
    memory = Spread.of(ours.peak_bytes / theirs.peak_bytes for ours, theirs in pairs)
    loss = Spread.of(ours.held_out_loss - theirs.held_out_loss for ours, theirs in pairs)
    print(f"trainkit / PEFT, median (range): speed {speed}, peak memory {memory}", flush=True)
    print(f"trainkit - PEFT, median: held-out loss {loss.median:+.4f}", flush=True)
    return {
        "steps": args.steps,
        "rounds": [{tool: asdict(result) for tool, result in each.items()} for each in rounds],
        "speed_ratio": asdict(speed),
        "memory_ratio": asdict(memory),
        "loss_difference": asdict(loss),
    }


def take_rows(folder: Path, part: str, count: int, scratch: Path) -> None:
    found = min(folder.glob(f"{part}*.jsonl*"), default=folder / f"{part}.jsonl").name.removesuffix(".gz")
    datasets.unpack(folder, found, scratch)
    rows = (scratch / found).read_bytes().splitlines(keepends=True)
    if len(rows) < count:
        raise BenchmarkError(f"{folder / found} has {len(rows)} rows, and {count} are needed")
    (scratch / f"{part}.jsonl").write_bytes(b"".join(rows[:count]))


def _recipe(bench: Bench, fragment: str, model: str, seed: int, settings: dict[str, Any]) -> Path:
    constant = {"decay_method": "none", "warmup_ratio": None, "max_grad_norm": 0}
    # It is measured at each report, which here is each step.
    constant |= {"log_attention_entropy": False}
    recipe = {
        "extends": fragment,
        "seed": seed,
        "report_every": 1,
        "data": {
            "gsm8k": {"path": "train.jsonl", "fields": FIELDS},
            "valid": {"path": "test.jsonl", "fields": dict(FIELDS)},
        },
        "training": {"train_from": model, "model_path": RUN_FOLDER, **SETTINGS, **constant, **settings},
    }
    return bench.write_recipe("recipe.yaml", recipe)


def _run_round(bench: Bench, model: str, number: int, settings: dict[str, Any]) -> dict[str, Result]:
    results, recipe = {}, _recipe(bench, "lora", model, number, settings)
    for tool, train in (("peft", _train_peft), ("trainkit", _train_trainkit)):
        results[tool] = train(bench, recipe)
        print(f"round {number}  {tool:<8}  {results[tool]}", flush=True)
    if len(counts := {each.held_out_tokens for each in results.values()}) > 1:
        raise BenchmarkError(f"the tools scored different tokens, {min(counts)} and {max(counts)}")
    return results


def _train_peft(bench: Bench, recipe: Path) -> Result:
    output = bench.scratch / "peft.json"
    measured = bench.measure(PEFT.program(bench.peers, "python"), PEFT_LOOP, recipe, output)
    figures = json.loads(output.read_bytes())
    speed = throughput.steady_speed([throughput.Window(*each) for each in figures["steps"]])
    return Result(figures["nll"], figures["tokens"], speed, measured.peak_bytes, measured.seconds)


def _train_trainkit(bench: Bench, recipe: Path) -> Result:
    measured, folder = bench.measure(bench.trainkit, "train", "-c", recipe), bench.scratch / RUN_FOLDER
    speed = throughput.steady_speed(throughput.trainkit_windows(folder))
    rows = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
    valid = [row for row in rows if row["event"] == "valid"][-1]
    shutil.rmtree(folder)
    return Result(valid["nll"], valid["tokens"], speed, measured.peak_bytes, measured.seconds)
