"""Speed and peak memory of LoRA on a mixture of experts, with PEFT and trainkit taking turns.

Both adapt attention's four projections and every expert's gate, up and down projections, but not the router.
Both compute in fp32, and take every step on one batch of GSM8K rows, of about equal length so that PEFT pads
little.
"""

import argparse
from typing import Any

from benchmarks.arguments import positive_int
from benchmarks.bench import Bench
from benchmarks.workloads import lora

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# The batch is the rows of middling length among these.
CANDIDATES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lora.add_run_arguments(parser, MODEL, steps=2, rounds=1)
    parser.add_argument("--batch-size", type=positive_int, default=4, help="rows a step (default: 4)")
    parser.add_argument("--attention-only", action="store_true", help="leave the experts without adapters")
    parser.add_argument(
        "--no-checkpointing", action="store_true", help="turn activation checkpointing off in both tools"
    )


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    lora.take_data(args, bench, CANDIDATES, held_out=args.batch_size)
    train = bench.scratch / "train.jsonl"
    rows = sorted(train.read_bytes().splitlines(keepends=True), key=len)
    train.write_bytes(b"".join(rows[max(0, CANDIDATES - args.batch_size) // 2 :][: args.batch_size]))
    settings = {
        "lora_layers": ATTENTION if args.attention_only else [*ATTENTION, "experts"],
        "use_ckpting": [] if args.no_checkpointing else ["block"],
        "batch_size": args.batch_size,
        "epochs": args.steps,
        "router_aux_loss_coef": 0,
        "log_attention_entropy": False,
    }
    return {"settings": settings, **lora.compare(args, bench, settings)}
