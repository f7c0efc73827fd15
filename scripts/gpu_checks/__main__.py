"""Parses the command line, runs the parts, and prints the table."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from gpu_checks.parts import PARTS, lacking
from gpu_checks.report import FAILED_STATUS, MISSED_STATUS, Report
from gpu_checks.supervisor import Supervisor, WorkerLost

_USUAL_OUT = Path(__file__).resolve().parents[2] / "build" / "check-gpu"


def parse_arguments() -> argparse.Namespace:
    parts = "\n".join(f"  {name:<11}{part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/check-gpu",
        description="Check trainkit's results and speed on a GPU. Generated files go under $TMPDIR.",
        epilog=f"parts, each stopped before eight minutes are over:\n{parts}\n\nThe exit status is "
        f"{FAILED_STATUS} if a check failed, or else {MISSED_STATUS} if a target was missed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="the parts to run (default: all)")
    parser.add_argument(
        "--device",
        choices=("cuda", "webgpu", "cpu"),
        default="cuda",
        help="cpu, and a software adapter, run the same code at tiny sizes",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=_USUAL_OUT,
        metavar="FOLDER",
        help="where results.json, report.txt and log.txt go (default: build/check-gpu)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="CASE",
        help="run just these cases; takes wildcards, as in '*bf16*'",
    )
    args = parser.parse_intermixed_args()
    offered = [name for name, part in PARTS.items() if part.suits_webgpu or args.device != "webgpu"]
    if unknown := [name for name in args.parts if name not in offered]:
        where = " for webgpu" * (unknown[0] in PARTS)
        parser.error(f"`{unknown[0]}` is not a part{where}; choose from {', '.join(offered)}")
    args.parts = args.parts or offered
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "log.txt").write_bytes(b"")
    except OSError as error:
        parser.error(f"cannot write to {args.out}: {error.strerror}")
    return args


def refuse(message: str) -> NoReturn:
    print(f"check-gpu: {message}", file=sys.stderr)
    sys.exit(2)


def describe_machine(supervisor: Supervisor, device: str) -> dict[str, Any]:
    if lacking(["torch"]):
        return {}
    try:
        machine = supervisor.describe()
    except WorkerLost as loss:
        refuse("\n".join([f"torch does not start: {loss}", *supervisor.log_tail()]))
    if device == "cuda" and not machine["gpus"]:
        fault = f"torch {machine['packages']['torch']} finds no CUDA device; --device cpu runs without one"
        refuse("\n".join([fault, *supervisor.log_tail()]))
    if fault := machine.pop("webgpu_fault", None):
        refuse(fault)
    return machine


def run_parts(args: argparse.Namespace, supervisor: Supervisor) -> int:
    report = Report(args.out, args.device, describe_machine(supervisor, args.device))
    try:
        for part in dict.fromkeys(args.parts):
            for row in supervisor.run(part, args.only):
                seconds = report.add(part, row)
                print(f"{seconds:4.0f} s  {part}: {row.case}: {row.measured}: {row.verdict}", file=sys.stderr)
        if report.is_empty:
            refuse(f"no case is named {' or '.join(map(repr, args.only))}")
        report.write(is_complete=True)
    finally:
        if not report.is_empty:
            print(f"\n{report.text()}\nThe figures and the log are in {args.out}", flush=True)
    return report.exit_status


def main() -> int:
    args = parse_arguments()
    # Leaving by an exception prints the table so far, ends the worker and removes the generated files.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="check-gpu-", ignore_cleanup_errors=True) as scratch:
        supervisor = Supervisor(args.device, Path(scratch), args.out / "log.txt")
        try:
            return run_parts(args, supervisor)
        finally:
            supervisor.end_worker()


if __name__ == "__main__":
    sys.exit(main())
