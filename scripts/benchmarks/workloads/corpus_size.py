"""Indexing time, and the time and memory to start and to resume, on 1 and 10 million sentence pairs."""

import argparse
import shutil
import statistics
import sys
from dataclasses import replace
from typing import Any

from benchmarks import synthetic
from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.process import Measurement, tail
from benchmarks.summary import megabytes

KEYS = ("seconds", "cpu_seconds", "peak_bytes")
# No command does this alone: each goes on to tokenize.
INDEX = (
    "import trainkit; from trainkit.data.corpus.corpora import Corpora;"
    " Corpora.open(trainkit.load_recipe('r.yaml'))"
)

Figures = dict[str, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each stage (default: 3)")
    parser.add_argument(
        "--pairs",
        type=positive_int,
        nargs=2,
        default=(1_000_000, 10_000_000),
        metavar=("SMALL", "LARGE"),
        help="the two corpus sizes (default: 1000000 10000000)",
    )


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    benches = [replace(bench, scratch=bench.scratch / name) for name in ("small", "large")]
    for own, pairs in zip(benches, args.pairs, strict=True):
        synthetic.write_pairs(own.scratch, pairs)
        own.write_recipe("r.yaml", _recipe())
    # The sizes take turns, so that a slow minute of the machine falls on both.
    rounds = [[_measure_round(own) for own in benches] for _ in range(args.rounds)]
    small, large = (_medians(own) for own in zip(*rounds, strict=True))
    ratios = {stage: {key: large[stage][key] / small[stage][key] for key in KEYS} for stage in small}
    for stage, ratio in ratios.items():
        for pairs, figures in zip(args.pairs, (small[stage], large[stage]), strict=True):
            times = f"wall {figures['seconds']:6.1f} s  CPU {figures['cpu_seconds']:6.1f} s"
            print(f"{stage:<12}{pairs:>12,} pairs  {times}  peak {megabytes(figures['peak_bytes']):>8}")
        times = f"wall {ratio['seconds']:6.2f}    CPU {ratio['cpu_seconds']:6.2f}  "
        print(f"{stage:<12}{'ratio':>18}  {times}  peak {ratio['peak_bytes']:5.2f}")
    return {"pairs": args.pairs, "rounds": args.rounds, "small": small, "large": large, "ratios": ratios}


def _measure_round(bench: Bench) -> dict[str, Measurement]:
    """A start or a resume ends with its first step saved. The first start also counts the vocabulary."""
    for folder in ("cache", "first", "second", "built"):
        shutil.rmtree(bench.scratch / folder, ignore_errors=True)

    def train(model_path: str, steps: int) -> Measurement:
        overrides = f"training.model_path={model_path}", f"training.train_steps={steps}"
        return bench.measure(bench.trainkit, "train", "-c", "r.yaml", *overrides)

    stages = {
        "index": bench.measure(sys.executable, "-c", INDEX),
        "first start": train("first", 1),
        "later start": train("second", 1),
        "resume": train("second", 2),
    }
    if "Resuming from" not in stages["resume"].log:
        raise BenchmarkError(f"the run did not resume. Its log ends:\n{tail(stages['resume'].log)}")
    return stages


def _medians(rounds: tuple[dict[str, Measurement], ...]) -> dict[str, Figures]:
    return {
        stage: {key: statistics.median(getattr(each[stage], key) for each in rounds) for key in KEYS}
        for stage in rounds[0]
    }


def _recipe() -> dict[str, Any]:
    return {
        "seed": 1234,
        "cache_dir": "cache",
        "src_vocab": "built/words.counts",
        "share_vocab": True,
        "src_vocab_size": 32768,
        "data": {"corpus_1": {"path_src": "src.txt", "path_tgt": "tgt.txt"}},
        "model": {"layers": 1, "hidden_size": 32, "heads": 2, "transformer_ff": 64},
        "training": {
            # With no workers, the command's own CPU time is all that there is.
            "num_workers": 0,
            "batch_type": "tokens",
            "batch_size": 1024,
            "normalization": "tokens",
            "optim": "adam",
            "learning_rate": 0.001,
        },
    }
