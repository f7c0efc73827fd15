"""What `tuned`, `fp8` and `w8a8` lose beside llm-compressor and auto-round, also on text of other kinds."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import datasets
from benchmarks.bench import Bench
from benchmarks.peers import AUTO_ROUND, LLM_COMPRESSOR
from benchmarks.summary import megabytes
from benchmarks.workloads import wikitext

HERE = Path(__file__).parent
_CALIBRATION = ("--calibration", wikitext.CALIBRATION)
_TUNED, _GPTQ = (("--method", each, *wikitext.CALIBRATED) for each in ("tuned", "gptq"))
_REFIT = ("--method", "tuned", "--effort", "0", *_CALIBRATION)
OURS = {
    "tuned": _TUNED,
    "refit": (*_REFIT, *wikitext.GROUPS),
    "refit-rotated": (*_REFIT, *wikitext.GROUPS, "--rotate"),
    "gptq": _GPTQ,
    "tuned-3": (*_TUNED, "--bits", "3"),
    "gptq-3": (*_GPTQ, "--bits", "3"),
    "refit-3.5": (*_REFIT, *wikitext.GROUPS, "--target-bits", "3.5"),
    # The uniform settings that come nearest to 3.5 bits.
    "refit-3": (*_REFIT, *wikitext.GROUPS, "--bits", "3"),
    "refit-3-groups-48": (*_REFIT, "--bits", "3", "--group-size", "48"),
    "refit-3-symmetric": (*_REFIT, "--bits", "3", "--group-size", "32", "--symmetric"),
    "fp8": ("--method", "fp8"),
    "fp8-calibrated": ("--method", "fp8", *_CALIBRATION),
    "w8a8": ("--method", "w8a8", *_CALIBRATION),
}
THEIRS = {
    **{
        f"llm-compressor-{each}": (LLM_COMPRESSOR, "compressor_side.py", each)
        for each in ("gptq", "fp8", "w8a8")
    },
    "auto-round": (AUTO_ROUND, "auto_round_side.py", "200"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    wikitext.add_arguments(parser, "wikitext-2/, shakespeare/ and gsm8k/")
    cases = [*OURS, *THEIRS]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="default: all")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    model = wikitext.prepare(args, bench)
    scoring = wikitext.TEST, model, *_unseen_texts(args.data, bench.scratch)
    figures = {}
    for name in args.cases:
        if name in OURS:
            done = wikitext.quantize(bench, model, *OURS[name])
            scored = bench.measure(sys.executable, HERE / "transformers_side.py", "out", *scoring)
            row = wikitext.printed_json(done) | wikitext.printed_json(scored) | {"seconds": done.seconds}
        else:
            peer, script, setting = THEIRS[name]
            peer.install(bench.peers)
            python = peer.program(bench.peers, "python")
            done = bench.measure(python, HERE / script, setting, model, wikitext.CALIBRATION, *scoring)
            row = wikitext.printed_json(done)
        figures[name] = row | {"peak_bytes": done.peak_bytes}
        line = f"{name:<24} {row['seconds']:5.0f} s  peak {megabytes(done.peak_bytes)}"
        line += f"  perplexity {row['perplexity']:.3f}  KL"
        line += "".join(f" {text} {each:.4f}" for text, each in row["divergences"].items())
        print(line + (f"  {row['layer_bits']:.3f} bits" if name in OURS else ""), flush=True)
    return figures


def _unseen_texts(data: Path, scratch: Path) -> list[str]:
    datasets.unpack(data / "shakespeare", "input.txt", scratch)
    (scratch / "input.txt").rename(scratch / "shakespeare.txt")
    datasets.unpack(data / "gsm8k", "test-300.jsonl", scratch)
    rows = map(json.loads, (scratch / "test-300.jsonl").read_bytes().splitlines())
    text = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in rows)
    (scratch / "gsm8k.txt").write_text(text, encoding="utf-8")
    return ["shakespeare.txt", "gsm8k.txt"]
