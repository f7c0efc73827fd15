"""Bring the user's copy of a data set into the scratch folder."""

import gzip
import shutil
from pathlib import Path

from benchmarks.errors import BenchmarkError


def find(folder: Path, name: str) -> Path | None:
    """The file of that name, plain or gzip."""
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def unpack(folder: Path, name: str, destination: Path) -> None:
    source = find(folder, name)
    if source is None:
        raise BenchmarkError(f"{folder} holds neither {name} nor {name}.gz")
    opener = gzip.open if source.suffix == ".gz" else open
    try:
        with opener(source, "rb") as packed, (destination / name).open("wb") as plain:
            shutil.copyfileobj(packed, plain)
    except (OSError, EOFError) as error:
        raise BenchmarkError(f"cannot unpack {source}: {error}") from error
