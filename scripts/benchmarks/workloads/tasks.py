"""Scores and speed of `evaluate --tasks`, beside lm-evaluation-harness's `hf` back end, both in fp32."""

import argparse
import json
import random
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.arguments import add_data_argument, positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.summary import Spread, megabytes
from benchmarks.workloads import lora

SIDE = Path(__file__).with_name("tasks_side.py")
CHOICE, GSM8K = "next_step", "gsm8k_local"
TRAIN_ROWS = 2000
CHOICES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser, "gsm8k/, its files plain or gzip")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or an absolute folder"
    )
    for flag, default, text in (
        ("--questions", 32, "multiple-choice questions"),
        ("--problems", 10, "GSM8K problems, each after 5 solved ones"),
        ("--choice-batch", 8, "the hf back end's batch size for multiple choice"),
        ("--gsm8k-batch", 5, "the hf back end's batch size for GSM8K"),
        ("--rounds", 1, "runs of each tool"),
    ):
        parser.add_argument(flag, type=positive_int, default=default, help=f"{text} (default: {default})")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    _write_tasks(args, bench)
    rounds = [
        [_run_tool(args, bench, tool, number) for tool in ("hf", "trainkit")]
        for number in range(1, args.rounds + 1)
    ]
    figures: dict[str, Any] = {}
    for task in (CHOICE, GSM8K):
        time = Spread.of(ours[task]["seconds"] / theirs[task]["seconds"] for theirs, ours in rounds)
        theirs, ours = (each[task] for each in rounds[0])
        pairs = list(zip(theirs["answers"], ours["answers"], strict=True))
        if task == GSM8K:
            agreement = f"{sum(first == second for first, second in pairs)} of {len(pairs)} texts are equal"
        else:
            agreement = f"log-probabilities within {max(abs(one[0] - other[0]) for one, other in pairs):.1e}"
        scores = "equal scores" if theirs["scores"] == ours["scores"] else "DIFFERENT scores"
        print(f"{task:<11}  trainkit's time over hf's {time}, {scores}, {agreement}")
        by_tool = {"hf": theirs["scores"], "trainkit": ours["scores"]}
        figures[task] = {"time_ratio": asdict(time), "scores": by_tool, "agreement": agreement}
    whole = Spread.of(ours["seconds"] / theirs["seconds"] for theirs, ours in rounds)
    print(f"both, with start-up and loading: {whole}")
    return figures | {"whole_time_ratio": asdict(whole)}


def _run_tool(args: argparse.Namespace, bench: Bench, tool: str, number: int) -> dict[str, Any]:
    jobs = f"{CHOICE}:{args.questions}:{args.choice_batch}", f"{GSM8K}:{args.problems}:{args.gsm8k_batch}"
    measured = bench.measure(sys.executable, SIDE, tool, args.model, bench.scratch, *jobs)
    found: dict[str, Any] = json.loads(next(each for each in measured.log.splitlines() if each[:2] == '{"'))
    for task, result in found.items():
        scores = "  ".join(f"{key} {each:.4f}" for key, each in result["scores"].items())
        print(f"round {number}  {tool:<8}  {task:<11}  {result['seconds']:6.1f} s  {scores}")
    usage = f"{measured.seconds:6.1f} s  peak {megabytes(measured.peak_bytes)}"
    print(f"round {number}  {tool:<8}  {'in all':<11}  {usage}", flush=True)
    return found | {"seconds": measured.seconds}


def _write_tasks(args: argparse.Namespace, bench: Bench) -> None:
    if args.data is None:
        raise BenchmarkError("name the folder that holds gsm8k/, with --data DIR or $TRAINKIT_DATA")
    if not (harness := find_spec("lm_eval")) or not harness.origin:
        raise BenchmarkError("install trainkit's `tasks` extra")
    lora.take_rows(args.data / "gsm8k", "train", TRAIN_ROWS, bench.scratch)
    lora.take_rows(args.data / "gsm8k", "test", max(args.questions, args.problems, CHOICES), bench.scratch)
    _write_questions(bench.scratch / "test.jsonl", bench.scratch / "questions.jsonl")

    def local(**files: str) -> dict[str, Any]:
        keys = {"data_files": files, "cache_dir": str(bench.scratch / "cache")}
        return {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": keys}

    original = Path(harness.origin).parent / "tasks" / "gsm8k" / "gsm8k.yaml"
    gsm8k = {"include": str(original), "task": GSM8K, **local(train="train.jsonl", test="test.jsonl")}
    choice = {
        "task": CHOICE,
        **local(test="questions.jsonl"),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nFirst step:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    bench.write_recipe(f"{GSM8K}.yaml", gsm8k)
    bench.write_recipe(f"{CHOICE}.yaml", choice)


def _write_questions(problems: Path, path: Path) -> None:
    """Which line begins this problem's solution? As in HellaSwag, each choice is a sentence."""
    rows, draws = [json.loads(line) for line in problems.read_bytes().splitlines()], random.Random(0)
    steps = [row["answer"].splitlines()[0] for row in rows]
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            choices = draws.sample(steps[:number] + steps[number + 1 :], CHOICES - 1)
            choices.insert(label := draws.randrange(CHOICES), steps[number])
            print(json.dumps({"question": row["question"], "choices": choices, "label": label}), file=file)
