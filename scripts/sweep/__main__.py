"""Parse the command line, try each type, and count the outcomes."""

import argparse
import gc
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import transformers

from sweep.compare import Outcome, trial
from sweep.tiny import all_types


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/sweep-types", description=sys.modules["sweep"].__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="as in t5 or causal/bart (default: all)")
    parser.add_argument("--lora", action="store_true", help="train an adapter, and compare it with PEFT")
    args = parser.parse_args()
    names = [each for each in all_types() if not args.types or {each, each.partition("/")[2]} & {*args.types}]
    if not names:
        parser.error("transformers has no such causal or sequence-to-sequence type")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts = Counter[str]()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = trial(name, Path(folder), lora=args.lora)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                outcome = Outcome("crashed", f"{error!r:.200} at {Path(place.filename).name}:{place.lineno}")
        gc.freeze()  # Or each collection would walk all the modules that earlier types have imported.
        counts[outcome.verdict] += 1
        print(f"{outcome.verdict:<8} {name:<36} {outcome.detail}", flush=True)
    shares = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"transformers {transformers.__version__}, {len(names)} types: {shares}")
    sys.exit(1 if counts["wrong"] or counts["crashed"] else 0)


main()
