"""Tokens a second of a chat server with 1 and 16 clients, beside `transformers serve` and `llama-server`."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.bench import THREAD_VARIABLES, Bench
from benchmarks.errors import BenchmarkError
from benchmarks.summary import Spread
from benchmarks.workloads import lora

CLIENTS = 16
# How many questions each number of clients asks in all.
QUESTIONS = {1: 2, CLIENTS: 2 * CLIENTS}
_START_SECONDS = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lora.add_run_arguments(parser, "HuggingFaceTB/SmolLM2-135M-Instruct", steps=64, rounds=3)
    parser.add_argument("--only", action="append", metavar="SERVER", help="time just these servers")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    """A step is a token of each reply. llama.cpp is left out unless it is on the PATH."""
    lora.take_data(args, bench, QUESTIONS[CLIENTS], held_out=1)
    rows = (bench.scratch / "train.jsonl").read_text("utf-8").splitlines()
    questions = [json.loads(each)["question"] for each in rows]
    theirs = bench.trainkit.with_name("transformers"), "serve", args.model, "--dtype=float32", "--device=cpu"
    cache = "--cb-block-size=32", "--cb-num-blocks=256", "--cb-max-batch-tokens=512"
    commands: dict[str, Sequence[str | Path]] = {
        "trainkit": (bench.trainkit, "serve", args.model, "--device=cpu"),
        "transformers": theirs,
        "transformers-batching": (*theirs, "--continuous-batching", *cache),
    }
    if shutil.which("llama-server"):
        slots = "-np", str(CLIENTS), "-c", str(512 * CLIENTS), "-t", str(bench.threads)
        commands["llama.cpp"] = "llama-server", "-m", "model.gguf", *slots
    commands = {name: each for name, each in commands.items() if name in (args.only or commands)}
    if "llama.cpp" in commands:
        bench.measure(
            bench.trainkit, "export", args.model, "--format=gguf", "--dtype=fp32", "-o", "model.gguf"
        )
    speeds: dict[str, list[dict[int, float]]] = {name: [] for name in commands}
    for number in range(1, args.rounds + 1):
        for name, command in commands.items():
            with _serving(bench, command) as url:
                _ask(url, args.model, "Hello", 4)
                found = {
                    count: _speed(url, args, questions[:asked], count) for count, asked in QUESTIONS.items()
                }
            speeds[name].append(found)
            shown = "  ".join(f"{count} client(s): {each:6.1f}" for count, each in found.items())
            print(f"round {number}  {name:<22}  tokens/s with {shown}", flush=True)
    ours, figures = speeds.get("trainkit", []), dict[str, Any]()
    for name, rounds in speeds.items() if ours else ():
        count = 1 if name == "trainkit" else CLIENTS
        ratio = Spread.of(own[CLIENTS] / other[count] for own, other in zip(ours, rounds, strict=True))
        print(f"trainkit with {CLIENTS} clients, over {name} with {count}: {ratio}")
        figures[name] = {"ratio": asdict(ratio), "tokens_per_second": rounds}
    return figures


def _speed(url: str, args: argparse.Namespace, questions: list[str], clients: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(lambda each: _ask(url, args.model, each, args.steps), questions))
    return tokens / (time.perf_counter() - started)


def _ask(url: str, model: str, question: str, tokens: int) -> int:
    body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": tokens}
    data, headers = json.dumps(body | {"temperature": 0}).encode(), {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{url}/v1/chat/completions", data, headers)) as reply:
        return int(json.load(reply)["usage"]["completion_tokens"])


@contextmanager
def _serving(bench: Bench, command: Sequence[str | Path]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", bench.scratch / "server.log"
    variables = os.environ | dict.fromkeys(THREAD_VARIABLES, str(bench.threads))
    arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("wb") as output,
        subprocess.Popen(arguments, cwd=bench.scratch, env=variables, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"{command[0]} did not start: {log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def _is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False
