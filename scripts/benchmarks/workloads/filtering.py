"""What `trainkit filter` finds of dirt that is planted in Multi30k, and how its time grows."""

import argparse
import gzip
import json
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.arguments import absolute_path, add_data_argument
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.summary import megabytes

PLANTED = {"duplicate": 500, "language": 300, "leak": 100, "misaligned": 300}
COPIES = 10

Row = tuple[str, str, str]
"""Its kind, its source and its target."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser, "multi30k/, with gzip files")
    parser.add_argument("--model", type=absolute_path, required=True, help="an English-German model")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    """The validation pairs join the training pairs as `unseen` ones: the model may have learnt the others."""
    if args.data is None:
        raise BenchmarkError("name the folder that holds multi30k/, with --data DIR or $TRAINKIT_DATA")

    def lines(name: str) -> list[str]:
        return gzip.decompress((args.data / "multi30k" / f"{name}.gz").read_bytes()).decode().splitlines()

    held_out = list(zip(lines("test_2016_flickr.en"), lines("test_2016_flickr.de"), strict=True))
    rows = _planted(lines("train.en"), lines("train.de"), lines("train.fr"), held_out)
    rows += [("unseen", *each) for each in zip(lines("val.en"), lines("val.de"), strict=True)]
    _write(bench.scratch / "valid", [("", *each) for each in held_out])
    seconds = _filter(bench, "dirty", rows, "--model", args.model).seconds
    dropped = map(json.loads, (bench.scratch / "dirty" / "dropped.jsonl").read_text("utf-8").splitlines())
    found = Counter((rows[int(each["where"].rpartition(":")[2]) - 1][0], each["rule"]) for each in dropped)
    figures: dict[str, Any] = {"seconds_with_model": seconds}
    for kind, count in Counter(kind for kind, *_ in rows).items():
        figures[kind] = by_rule = {rule: each for (own, rule), each in found.items() if own == kind}
        print(f"{kind:<11} {sum(by_rule.values()):>4} of {count:,} dropped  {by_rule}")
    larger = [
        (kind, f"{source} {copy}", f"{target} {copy}")
        for copy in range(COPIES)
        for kind, source, target in rows
    ]
    small, large = _filter(bench, "small", rows), _filter(bench, "large", larger)
    for name, each in {f"{len(rows):,} pairs": small, f"{len(larger):,} pairs": large}.items():
        print(f"{name} without a model: {each.seconds:.1f} s, peak {megabytes(each.peak_bytes)}")
    print(f"with the model {seconds:.0f} s; large over small {large.seconds / small.seconds:.1f}")
    return figures | {"time_ratio": large.seconds / small.seconds}


def _planted(
    english: list[str], german: list[str], french: list[str], held_out: list[tuple[str, str]]
) -> list[Row]:
    random, rows = Random(1), [("clean", *each) for each in zip(english, german, strict=True)]
    places = iter(random.sample(range(len(rows)), len(rows)))
    copies = [("duplicate", *rows[next(places)][1:]) for _ in range(PLANTED["duplicate"])]
    for place in (next(places) for _ in range(PLANTED["language"])):
        rows[place] = "language", english[place], french[place]
    for place in (next(places) for _ in range(PLANTED["misaligned"])):
        rows[place] = "misaligned", english[place], german[next(places)]
    return [*rows, *copies, *(("leak", *each) for each in random.sample(held_out, PLANTED["leak"]))]


def _write(stem: Path, rows: list[Row]) -> None:
    for column, language in enumerate(("en", "de"), start=1):
        stem.with_suffix(f".{language}").write_text("".join(f"{each[column]}\n" for each in rows), "utf-8")


def _filter(bench: Bench, name: str, rows: list[Row], *flags: str | Path) -> Any:
    _write(bench.scratch / name, rows)
    data = {
        key: {"path_src": f"{stem}.en", "path_tgt": f"{stem}.de"}
        for key, stem in (("main", name), ("valid", "valid"))
    }
    recipe = bench.write_recipe(f"{name}.yaml", {"extends": "transformer-small", "data": data})
    return bench.measure(bench.trainkit, "filter", "-c", recipe, "-o", name, *flags)
