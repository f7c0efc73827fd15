"""Time of beam search on Multi30k's test 2016, without loading, beside CTranslate2 in fp32 and in int8."""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.summary import Spread
from benchmarks.workloads import decoding
from benchmarks.workloads.decoding import BATCH_TOKENS, BEAM_SIZE, Command
from benchmarks.workloads.served_translation import LONGEST, REFERENCES, SOURCES, read_lines

HERE = Path(__file__).parent
# CTranslate2's name for each type, and trainkit's.
TYPES = {"fp32": "fp32", "int8": "dynamic-int8"}
TOOLS = "ctranslate2", "trainkit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoding.add_arguments(parser)


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    decoding.take_data(args, bench)
    commands, rounds = _commands(args.run, bench), []
    for number in range(1, args.rounds + 1):
        logs = {name: bench.measure(sys.executable, *each).log for name, each in commands.items()}
        rounds.append({name: float(log.splitlines()[-1]) for name, log in logs.items()})
        times = (f"{name} {seconds:.1f} s" for name, seconds in rounds[-1].items())
        print(f"round {number}  {'; '.join(times)}", flush=True)
    return {kind: _summarise(kind, rounds, bench) for kind in TYPES}


def _commands(model: Path, bench: Bench) -> dict[str, Command]:
    """By name, which is also that of the output file."""
    commands: dict[str, Command] = {}
    search, batches = [str(BEAM_SIZE), str(LONGEST)], [str(BATCH_TOKENS), str(bench.threads)]
    for kind, dtype in TYPES.items():
        bench.measure(bench.trainkit, "export", model, "--format", "ctranslate2", "--dtype", kind, "-o", kind)
        theirs, ours = (f"{tool} {kind}" for tool in TOOLS)
        commands[theirs] = [HERE / "ctranslate2_side.py", kind, SOURCES, theirs, *search, *batches]
        commands[ours] = [HERE / "beam_side.py", model, dtype, SOURCES, ours, *search]
    return commands


def _summarise(kind: str, rounds: list[dict[str, float]], bench: Bench) -> dict[str, Any]:
    from sacrebleu import corpus_bleu

    theirs, ours = names = [f"{tool} {kind}" for tool in TOOLS]
    speed = Spread.of(each[theirs] / each[ours] for each in rounds)
    references, first = (read_lines(bench.scratch / name) for name in (REFERENCES, "trainkit fp32"))
    figures: dict[str, Any] = {"speed_ratio": asdict(speed)}
    for name in names:
        lines, seconds = read_lines(bench.scratch / name), Spread.of(each[name] for each in rounds)
        bleu, same = corpus_bleu(lines, [references]).score, sum(map(str.__eq__, lines, first))
        print(f"{name:<16}  {seconds} s  BLEU {bleu:.2f}  {same:,} lines are those of trainkit in fp32")
        figures[name] = {"seconds": asdict(seconds), "bleu": bleu, "same_lines": same}
    print(f"{kind}: trainkit's speed over CTranslate2's {speed}")
    return figures
