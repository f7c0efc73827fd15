"""Speed of one greedy reply in 4 and 8 bits, beside fp32 and llama.cpp, which must be on the PATH."""

import argparse
import json
import re
import shutil
import sys
from dataclasses import asdict
from typing import Any

from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.summary import Spread
from benchmarks.workloads import generation

# Ours, and llama.cpp's type of as many bits. Its q4_0 has the output layer in 8 bits too.
MODELS = {
    "4 bits": (("--bits", "4"), "q4_0"),
    "4 bits, --lm-head": (("--bits", "4", "--lm-head"), "q4_0"),
    "8 bits": (("--bits", "8"), "q8_0"),
    "8 bits, --lm-head": (("--bits", "8", "--lm-head"), "q8_0"),
}
QUESTION = "Why is the sky blue?"
# Its tokens in SmolLM2's chat template.
PROMPT_TOKENS = 36


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generation.add_arguments(parser)


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    """A step is a token of the reply. Times include reading the prompt, but not loading or compiling."""
    if not shutil.which("llama-bench"):
        raise BenchmarkError("llama-bench is not on the PATH; conda-forge's llama.cpp has it")
    (bench.scratch / "rows").write_text(json.dumps({"question": QUESTION}), encoding="utf-8")
    kinds = sorted({kind for _, kind in MODELS.values()})
    for kind in kinds:
        bench.measure(bench.trainkit, "export", args.model, "--format", "gguf", "--dtype", kind, "-o", kind)
    for name, (flags, _) in MODELS.items():
        bench.measure(bench.trainkit, "quantize", args.model, "--method", "rtn", *flags, "-o", name)
    rounds = []
    for number in range(1, args.rounds + 1):
        seconds = {kind: _their_seconds(bench, kind, args.steps) for kind in kinds}
        for name in ("fp32", *MODELS):
            seconds[name] = _our_seconds(bench, args.model if name == "fp32" else name, args.steps)
        speeds = (f"{name} {args.steps / each:.1f}" for name, each in seconds.items())
        print(f"round {number}  tokens/s: {'; '.join(speeds)}", flush=True)
        rounds.append(seconds)
    figures = {}
    for name, (_, kind) in MODELS.items():
        ratios = {peer: Spread.of(each[peer] / each[name] for each in rounds) for peer in (kind, "fp32")}
        print(f"{name:<18}  {'  '.join(f'over {peer} {ratio}' for peer, ratio in ratios.items())}")
        figures[name] = {peer: asdict(ratio) for peer, ratio in ratios.items()}
    return figures


def _our_seconds(bench: Bench, model: str, tokens: int) -> float:
    """The first of two replies compiles the kernels."""
    log = bench.measure(sys.executable, generation.SIDE, "trainkit", model, "rows", str(tokens), "1", "1").log
    return float(json.loads(log.splitlines()[-1])["1"]["seconds"])


def _their_seconds(bench: Bench, file: str, tokens: int) -> float:
    # The first token comes with the prompt.
    work = "-p", "0", "-n", "0", "-pg", f"{PROMPT_TOKENS},{tokens - 1}"
    log = bench.measure(
        "llama-bench", "-m", file, "-t", str(bench.threads), *work, "-r", "1", "-o", "json"
    ).log
    return int(re.findall(r'"avg_ns": (\d+)', log)[-1]) / 1e9
