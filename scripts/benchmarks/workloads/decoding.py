"""Time of beam search on Multi30k's test 2016, with loading, beside eole on the same weights."""

import argparse
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import datasets
from benchmarks.arguments import absolute_path, add_data_argument, positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import EOLE
from benchmarks.summary import Spread
from benchmarks.workloads.eole_twin import write_eole_twin
from benchmarks.workloads.served_translation import LONGEST, REFERENCES, SOURCES, read_lines

OUTPUT = "hypotheses.txt"
BEAM_SIZE, BATCH_TOKENS = 5, 2048
# Rounding can decide a near tie. Other weights would change nearly every line.
LEAST_SAME_SHARE = 0.99

Command = list[str | Path]


@dataclass(frozen=True)
class Result:
    seconds: float
    cpu_seconds: float
    lines: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=absolute_path,
        help="a run of either recipe in recipes/multi30k, such as one that time-to-bleu --keep left",
    )
    add_data_argument(parser, "multi30k/, its files plain or gzip")
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each tool (default: 3)")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    take_data(args, bench)
    EOLE.install(bench.peers)
    commands = _commands(args.run, bench)
    same = _require_same_model(bench, commands)
    rounds = [_run_round(bench, commands, number) for number in range(1, args.rounds + 1)]
    print("Medians (range). Speed is trainkit's over the tool's.")
    references = read_lines(bench.scratch / REFERENCES)
    tools = {tool: _summarise(tool, rounds, references) for tool in commands}
    return {"same_greedy_lines": same, "tools": tools}


def take_data(args: argparse.Namespace, bench: Bench) -> None:
    if args.data is None:
        raise BenchmarkError("name the folder that holds multi30k/, with --data DIR or $TRAINKIT_DATA")
    for name in (SOURCES, REFERENCES):
        datasets.unpack(args.data / "multi30k", name, bench.scratch)


def _commands(model: Path, bench: Bench) -> dict[str, Command]:
    # trainkit takes eole's spellings, so both get the same words.
    flags = ["-src", SOURCES, "-output", OUTPUT, "-beam_size", str(BEAM_SIZE), "-max_length", str(LONGEST)]
    flags += ["-batch_type", "tokens", "-batch_size", str(BATCH_TOKENS)]
    twin = write_eole_twin(model, bench, SOURCES, REFERENCES)
    return {
        "eole": [EOLE.program(bench.peers, "eole"), "predict", "-model_path", twin, *flags],
        "trainkit": [bench.trainkit, "predict", model, *flags],
    }


def _translate(bench: Bench, command: Command) -> Result:
    measured, output = bench.measure(*command), bench.scratch / OUTPUT
    lines = read_lines(output)
    output.unlink()
    return Result(measured.seconds, measured.cpu_seconds, lines)


def _require_same_model(bench: Bench, commands: dict[str, Command]) -> int:
    """Each tool ends a beam by a rule of its own, but greedy outputs under one limit must agree."""
    greedy = ["-beam_size", "1", "-max_length_ratio", "0"]
    theirs, ours = (_translate(bench, [*commands[tool], *greedy]) for tool in ("eole", "trainkit"))
    same = _same_lines(theirs, ours)
    finding = f"{same:,} of eole's {len(ours.lines):,} greedy lines are trainkit's"
    if same < LEAST_SAME_SHARE * len(ours.lines):
        raise BenchmarkError(f"only {finding}, so the two do not run the same model")
    print(finding, flush=True)
    return same


def _run_round(bench: Bench, commands: dict[str, Command], number: int) -> dict[str, Result]:
    results = {}
    for tool, command in commands.items():
        results[tool] = result = _translate(bench, command)
        times = f"{result.seconds:5.1f} s  {result.cpu_seconds:5.1f} s of CPU"
        print(f"round {number}  {tool:<16}  {times}", flush=True)
    return results


def _same_lines(theirs: Result, ours: Result) -> int:
    return sum(one == other for one, other in zip(theirs.lines, ours.lines, strict=True))


def _summarise(tool: str, rounds: list[dict[str, Result]], references: list[str]) -> dict[str, Any]:
    from sacrebleu import corpus_bleu

    pairs = [(each[tool], each["trainkit"]) for each in rounds]
    seconds = Spread.of(theirs.seconds for theirs, _ in pairs)
    speed = Spread.of(theirs.seconds / ours.seconds for theirs, ours in pairs)
    cpu_speed = Spread.of(theirs.cpu_seconds / ours.cpu_seconds for theirs, ours in pairs)
    bleu, same = corpus_bleu(pairs[0][0].lines, [references]).score, _same_lines(*pairs[0])
    beside = f"  speed {speed}, by CPU time {cpu_speed}  {same:,} of {len(references):,} lines are trainkit's"
    print(f"{tool:<16}  BLEU {bleu:.2f}  {seconds} s{'' if tool == 'trainkit' else beside}")
    return {
        "seconds": [theirs.seconds for theirs, _ in pairs],
        "cpu_seconds": [theirs.cpu_seconds for theirs, _ in pairs],
        "speed_ratio": asdict(speed),
        "cpu_speed_ratio": asdict(cpu_speed),
        "bleu": bleu,
        "same_lines": same,
    }
