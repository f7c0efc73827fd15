"""BLEU of a SentencePiece run on Multi30k's test 2016, in trainkit and exported to CTranslate2."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks import datasets
from benchmarks.arguments import absolute_path, add_data_argument, positive_int
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.workloads.ctranslate2_side import load

SOURCES, REFERENCES = "test_2016_flickr.en", "test_2016_flickr.de"
LONGEST = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=absolute_path, help="a run that translates English to German")
    parser.add_argument("--prefix", help="the token before each source, if the run has one")
    parser.add_argument("--beam-size", type=positive_int, default=5, help="1 is greedy (default: 5)")
    add_data_argument(parser, "multi30k/, its files plain or gzip")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    from sacrebleu import corpus_bleu

    if args.data is None:
        raise BenchmarkError("name the folder that holds multi30k/, with --data DIR or $TRAINKIT_DATA")
    for name in (SOURCES, REFERENCES):
        datasets.unpack(args.data / "multi30k", name, bench.scratch)
    outputs = {"trainkit": _ours(args, bench)}
    outputs |= {kind: _theirs(args, bench, kind) for kind in ("fp32", "int8")}
    figures = {}
    for name, lines in outputs.items():
        bleu = corpus_bleu(lines, [read_lines(bench.scratch / REFERENCES)]).score
        same = sum(one == other for one, other in zip(lines, outputs["trainkit"], strict=True))
        figures[name] = {"bleu": bleu, "same_lines": same}
        print(f"{name:<8}  BLEU {bleu:.2f}  {same:,} of {len(lines):,} lines are trainkit's")
    return figures


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def _ours(args: argparse.Namespace, bench: Bench) -> list[str]:
    # CTranslate2 has no limit in proportion to the source.
    flags = ["--beam-size", str(args.beam_size), "--max-length", str(LONGEST), "--max-length-ratio", "0"]
    flags += ["--src-prefix", args.prefix] if args.prefix else []
    bench.measure(bench.trainkit, "predict", args.run, "--src", SOURCES, "--output", "ours", *flags)
    return read_lines(bench.scratch / "ours")


def _theirs(args: argparse.Namespace, bench: Bench, kind: str) -> list[str]:
    folder = bench.scratch / kind
    bench.measure(
        bench.trainkit, "export", args.run, "--format", "ctranslate2", "--dtype", kind, "-o", folder
    )
    search = {"max_batch_size": 32, "beam_size": args.beam_size, "max_decoding_length": LONGEST}
    sources = read_lines(bench.scratch / SOURCES)
    return load(folder, bench.threads)(sources, args.prefix, **search)
