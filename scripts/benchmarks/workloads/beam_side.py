"""Translate a file, and print the seconds that it took: beam_side.py MODEL DTYPE SRC OUTPUT BEAM LONGEST."""

import sys
import time
from pathlib import Path

import trainkit
from trainkit.resources import keep_freed_blocks


def main(model: str, dtype: str, source: str, output: str, beam_size: str, longest: str) -> None:
    keep_freed_blocks()  # As the command does.
    sources, search = Path(source).read_text(encoding="utf-8").splitlines(), {"beam_size": int(beam_size)}
    translations = trainkit.predict(model, sources, compute_dtype=dtype, max_length=int(longest), **search)
    began, lines = time.perf_counter(), list(translations)
    print(time.perf_counter() - began)
    Path(output).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
