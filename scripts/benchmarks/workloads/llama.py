"""Speed and peak memory of training a small Llama from scratch, beside a plain loop over transformers."""

import argparse
import json
import random
import re
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import datasets, throughput
from benchmarks.arguments import add_data_argument, positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import PEFT
from benchmarks.summary import Spread, megabytes

LLAMA_LOOP = Path(__file__).with_name("llama_loop.py")
TEXT, PIECES, RUN_FOLDER = "input.txt", "spm8k.model", "run"
WINDOW, WINDOWS_PER_STEP = 512, 8
MODEL = {
    "architecture": "transformer_lm",
    "layers": 6,
    "hidden_size": 384,
    "heads": 6,
    "heads_kv": 2,
    "transformer_ff": 1024,
    "layer_norm": "rms",
    "norm_eps": 1e-5,
    "mlp_activation_fn": "gated-silu",
    "position_encoding_type": "Rotary",
    "rope_config": {"rotary_interleave": False},
    "share_decoder_embeddings": True,
    "generator_bias": False,
}
TRAINING = {
    "model_path": RUN_FOLDER,
    "context_length": WINDOW,
    "batch_type": "sents",
    "batch_size": WINDOWS_PER_STEP,
    "num_workers": 0,
    "compute_dtype": "fp32",
    "param_init_method": "normal",
    "param_init": 0.02,
    "dropout": 0,
    "attention_dropout": 0,
    "optim": "adamw",
    "learning_rate": 1e-3,
    "decay_method": "none",
    "weight_decay": 0,
    "max_grad_norm": 0,
    "normalization": "tokens",
    # It is measured at each report, which here is each step.
    "log_attention_entropy": False,
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    final_loss: float
    peak_bytes: int
    seconds: float
    cpu_seconds: float

    def __str__(self) -> str:
        figures = f"{self.tokens_per_second:6,.0f} tokens/s  final loss {self.final_loss:.3f}"
        return f"{figures}  peak {megabytes(self.peak_bytes):>8}  {self.seconds:4.0f} s in all"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="recipe keys for trainkit alone")
    add_data_argument(parser, f"shakespeare/{TEXT} and multi30k/{PIECES}")
    parser.add_argument("--steps", type=positive_int, default=50, help="steps a run (default: 50)")
    parser.add_argument(
        "--untimed", type=positive_int, default=2, help="first steps that the speed leaves out (default: 2)"
    )
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each tool (default: 3)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    if args.data is None:
        raise BenchmarkError("name the folder that holds shakespeare/, with --data DIR or $TRAINKIT_DATA")
    if args.steps <= args.untimed:
        raise BenchmarkError(f"--steps must be more than --untimed ({args.untimed})")
    datasets.unpack(args.data / "shakespeare", TEXT, bench.scratch)
    datasets.unpack(args.data / "multi30k", PIECES, bench.scratch)
    recipe = _recipe(bench, args.steps)
    work = _write_work(bench, recipe, args)
    PEFT.install(bench.peers)
    rounds = [_run_round(bench, recipe, work, args, number) for number in range(1, args.rounds + 1)]
    pairs = [(each["trainkit"], each["transformers"]) for each in rounds]
    speed = Spread.of(ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in pairs)
    memory = Spread.of(ours.peak_bytes / theirs.peak_bytes for ours, theirs in pairs)
    print(f"trainkit / transformers, median (range): speed {speed}, peak memory {memory}")
    return {
        "steps": args.steps,
        "untimed": args.untimed,
        "overrides": args.overrides,
        "rounds": [{tool: asdict(result) for tool, result in each.items()} for each in rounds],
        "speed_ratio": asdict(speed),
        "memory_ratio": asdict(memory),
    }


def _recipe(bench: Bench, steps: int) -> Path:
    recipe = {
        "seed": 1,
        "report_every": 1,
        "data": {"shakespeare": {"path_txt": TEXT}},
        "transforms": ["sentencepiece"],
        "transforms_configs": {"sentencepiece": {"src_subword_model": PIECES}},
        "model": MODEL,
        "training": {**TRAINING, "train_steps": steps},
    }
    return bench.write_recipe("recipe.yaml", recipe)


def _write_work(bench: Bench, recipe: Path, args: argparse.Namespace) -> Path:
    """The peer's settings and batches. Its windows are trainkit's, in an order of its own."""
    # With the overrides, so that a wrong one is refused now, and one that changes the shape is noticed.
    checked = bench.measure(bench.trainkit, "check", "-c", recipe, *args.overrides).log
    shown = bench.measure(bench.trainkit, "preview", "-c", recipe, "-n", str(sys.maxsize), "--json").log
    examples = json.JSONDecoder().raw_decode(shown, shown.index('{"examples"'))[0]["examples"]
    windows = [[each["input_ids"], each["target_ids"]] for each in examples if len(each["input"]) == WINDOW]
    random.Random(1).shuffle(windows)
    work = {
        "model": MODEL,
        "training": TRAINING,
        "vocabulary": _count(checked, "Vocabulary +src"),
        "parameters": _count(checked, "Parameters"),
        "windows": [windows[index % len(windows)] for index in range(args.steps * WINDOWS_PER_STEP)],
    }
    path = bench.scratch / "work.json"
    path.write_text(json.dumps(work), encoding="utf-8")
    return path


def _count(checked: str, label: str) -> int:
    found = re.search(rf"^# {label} +([\d,]+)", checked, re.MULTILINE)
    if found is None:
        raise BenchmarkError(f"`trainkit check` printed no line that matches {label!r}")
    return int(found[1].replace(",", ""))


def _run_round(
    bench: Bench, recipe: Path, work: Path, args: argparse.Namespace, number: int
) -> dict[str, Result]:
    results = {}
    for tool, train, given in (("transformers", _train_peer, work), ("trainkit", _train_trainkit, recipe)):
        results[tool] = train(bench, given, args)
        print(f"round {number}  {tool:<12}  {results[tool]}", flush=True)
    return results


def _speed(steps: list[throughput.Window], untimed: int) -> float:
    # steady_speed drops one more.
    return throughput.steady_speed(steps[untimed - 1 :])


def _train_peer(bench: Bench, work: Path, args: argparse.Namespace) -> Result:
    output = bench.scratch / "transformers.json"
    measured = bench.measure(PEFT.program(bench.peers, "python"), LLAMA_LOOP, work, output)
    figures = json.loads(output.read_bytes())
    speed = _speed([throughput.Window(*each) for each in figures["steps"]], args.untimed)
    return Result(speed, figures["loss"], measured.peak_bytes, measured.seconds, measured.cpu_seconds)


def _train_trainkit(bench: Bench, recipe: Path, args: argparse.Namespace) -> Result:
    folder = bench.scratch / RUN_FOLDER
    measured = bench.measure(bench.trainkit, "train", "-c", recipe, *args.overrides)
    windows = throughput.trainkit_windows(folder)
    if len(windows) != args.steps:
        raise BenchmarkError(f"trainkit reported {len(windows)} steps of {args.steps}; check the overrides")
    rows = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
    loss = [row for row in rows if row["event"] == "train"][-1]["nll"]
    shutil.rmtree(folder)
    speed = _speed(windows, args.untimed)
    return Result(speed, loss, measured.peak_bytes, measured.seconds, measured.cpu_seconds)
