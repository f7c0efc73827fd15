"""Parse the command line and run one workload."""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import machine
from benchmarks.arguments import absolute_path, positive_int
from benchmarks.bench import REPOSITORY, Bench
from benchmarks.errors import BenchmarkError
from benchmarks.workloads import (
    backend,
    beam,
    busy_cores,
    corpus_size,
    decoding,
    filtering,
    generation,
    llama,
    llama_cpp,
    lora,
    lora_experts,
    memory,
    merge,
    merge_memory,
    merge_parity,
    planned_memory,
    post_training,
    quantize,
    quantize_memory,
    quantize_methods,
    quantize_quality,
    quantized_generation,
    real_models,
    scaling,
    served_translation,
    serving,
    sharding,
    startup,
    tasks,
    time_to_bleu,
    translation,
    trl_parity,
)

WORKLOADS = {
    "translation": translation,
    "time-to-bleu": time_to_bleu,
    "decoding": decoding,
    "beam": beam,
    "generation": generation,
    "serving": serving,
    "filtering": filtering,
    "quantized-generation": quantized_generation,
    "tasks": tasks,
    "lora": lora,
    "lora-experts": lora_experts,
    "backend": backend,
    "post-training": post_training,
    "trl-parity": trl_parity,
    "llama": llama,
    "merge": merge,
    "merge-parity": merge_parity,
    "merge-memory": merge_memory,
    "quantize": quantize,
    "quantize-methods": quantize_methods,
    "quantize-quality": quantize_quality,
    "quantize-memory": quantize_memory,
    "real-models": real_models,
    "llama-cpp": llama_cpp,
    "ctranslate2": served_translation,
    "memory": memory,
    "planned-memory": planned_memory,
    "busy-cores": busy_cores,
    "corpus-size": corpus_size,
    "startup": startup,
    "scaling": scaling,
    "sharding": sharding,
}


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=positive_int,
        default=machine.usable_cores(),
        metavar="N",
        help="compute threads for every tool (default: %(default)s)",
    )
    parser.add_argument(
        "--peers",
        type=absolute_path,
        default=REPOSITORY / ".peers",
        metavar="DIR",
        help="folder with one environment for each peer (default: .peers in the repository)",
    )
    parser.add_argument(
        "--trainkit",
        type=absolute_path,
        default=Path(sys.executable).with_name("trainkit"),
        metavar="FILE",
        help="the trainkit command to measure (default: this checkout's)",
    )
    parser.add_argument("--json", type=absolute_path, metavar="FILE", help="also write the figures here")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description="Measure trainkit beside its peers on CPU. Scratch files go under $TMPDIR.",
    )
    commands = parser.add_subparsers(dest="workload", required=True)
    for name, workload in WORKLOADS.items():
        command = commands.add_parser(name, help=workload.__doc__, description=workload.__doc__)
        workload.add_arguments(command)
        add_common_arguments(command)
    args = parser.parse_args()
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a file in an existing folder, got {args.json}")
    return args


def run_workload(args: argparse.Namespace) -> None:
    cpu = machine.cpu_model()
    print(f"{args.workload} on {cpu}, {args.threads} threads", flush=True)
    with tempfile.TemporaryDirectory(prefix="trainkit-benchmark-") as scratch:
        bench = Bench(Path(scratch), args.trainkit, args.peers, args.threads)
        figures = WORKLOADS[args.workload].run(args, bench)
    if args.json:
        record = {"workload": args.workload, "cpu": cpu, "threads": args.threads, **figures}
        args.json.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def main() -> None:
    # Leaving by an exception is what stops the running child and removes the scratch folder.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _frame: sys.exit(128 + number))
    try:
        run_workload(parse_arguments())
    except BenchmarkError as error:
        sys.exit(f"benchmark: {error}")


if __name__ == "__main__":
    main()
