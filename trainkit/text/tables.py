"""Files of rows with named columns: which kind a file is, and its rows."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.text.compression import inner_suffix
from trainkit.text.csv_rows import read_delimited
from trainkit.text.json_rows import read_json
from trainkit.text.layouts import KNOWN_COLUMNS
from trainkit.text.parquet_rows import read_parquet

_KINDS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}


def table_kind(path: Path) -> str | None:
    return _KINDS.get(inner_suffix(path))


def read_rows(path: Path, columns: Collection[str] = ()) -> Iterator[tuple[int, dict[str, Any] | UserError]]:
    """Each row that holds anything, after the line on which it begins (in Parquet, the row's number).

    A broken row that the next can be found after is given as its fault.
    A header is told from a title above it by `columns`, or else by the names of the known layouts.
    """
    kind = table_kind(path)
    if kind is None:
        known = f"{', '.join(_KINDS)}, which .gz, .bz2, .xz or .zst may follow"
        raise UserError(f"{path}: the extension does not say what kind of table this is; use one of {known}")
    rows: Iterator[tuple[int, dict[str, Any] | UserError]]
    if kind in ("csv", "tsv"):
        rows = read_delimited(path, columns or KNOWN_COLUMNS, is_tsv=kind == "tsv")
    else:
        rows = read_parquet(path) if kind == "parquet" else read_json(path)
    return (
        (line, row)
        for line, row in rows
        if isinstance(row, UserError) or not all(map(is_blank, row.values()))
    )


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
