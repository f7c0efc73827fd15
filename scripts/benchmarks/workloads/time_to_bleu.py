"""The wall time and BLEU of the tuned Multi30k recipe, beside the time of eole's whole run."""

import argparse
import json
import shutil
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks import datasets
from benchmarks.arguments import absolute_path
from benchmarks.bench import REPOSITORY, Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import EOLE
from benchmarks.summary import Spread
from benchmarks.workloads import translation

# eole's 2,000 steps of benchmark.yaml: their target tokens, and its score on test 2016 after them.
EOLE_TOKENS, EOLE_BLEU = 3_530_000, 35.16
TUNED = REPOSITORY / "recipes/multi30k/recipe.yaml"
SOURCES, REFERENCES = "test_2016_flickr.en", "test_2016_flickr.de"
RUN_FOLDER = "tuned"


@dataclass(frozen=True)
class Round:
    eole_seconds: float
    seconds: float
    peak_bytes: int
    bleu: float
    chrf: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="keys for the tuned recipe")
    translation.add_arguments(parser)
    parser.add_argument("--keep", type=absolute_path, metavar="DIR", help="a new folder for the runs")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    shortened = translation.prepare(args, bench)
    for name in (SOURCES, REFERENCES):
        datasets.unpack(args.data / "multi30k", name, bench.scratch)
    EOLE.install(bench.peers)
    rounds = []
    for number in range(1, args.rounds + 1):
        eole_seconds = EOLE_TOKENS / translation.train_eole(bench, shortened).tokens_per_second
        rounds.append(last := _train_tuned(args, bench, number, eole_seconds))
        times = f"eole would take {last.eole_seconds:,.0f} s  trainkit took {last.seconds:,.0f} s"
        print(f"round {number}  {times}  BLEU {last.bleu:.2f}  chrF {last.chrf:.2f}", flush=True)
    share, bleu = Spread.of(e.seconds / e.eole_seconds for e in rounds), Spread.of(e.bleu for e in rounds)
    print(f"trainkit / eole, median (range): time {share}; BLEU {bleu}, where eole has {EOLE_BLEU}")
    return {"rounds": [asdict(each) for each in rounds], "time_ratio": asdict(share), "bleu": asdict(bleu)}


def _train_tuned(args: argparse.Namespace, bench: Bench, seed: int, eole_seconds: float) -> Round:
    """The time is of the whole command, which also builds its tokenizer, validates and saves."""
    folder = (args.keep or bench.scratch) / f"{RUN_FOLDER}-{seed}"
    corpora = {"multi30k": "train", "valid": "val"}
    files = [f"data.{name}={{path_src: {stem}.en, path_tgt: {stem}.de}}" for name, stem in corpora.items()]
    recipe = shutil.copy(TUNED, bench.scratch / "tuned.yaml")
    keys = *files, f"seed={seed}", f"training.model_path={folder}", *args.overrides
    if folder.exists():
        raise BenchmarkError(f"{folder} exists, and a run there would resume instead of being timed")
    trained = bench.measure(bench.trainkit, "train", "-c", recipe, *keys)
    test = "--src", SOURCES, "--tgt", REFERENCES, "--beam-size", "5", "--max-length", "100", "--json"
    log = bench.measure(bench.trainkit, "evaluate", folder, *test).log
    scores = json.loads(next(line for line in log.splitlines() if line.startswith("{")))
    return Round(eole_seconds, trained.seconds, trained.peak_bytes, scores["bleu"], scores["chrf"])
