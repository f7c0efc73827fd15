"""The rows of a Parquet file, as the values that the same rows would have in JSON."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, time
from pathlib import Path
from typing import IO, Any

from trainkit.errors import UserError
from trainkit.readers.json import DECODER
from trainkit.readers.lines import LineReader

_MAGIC = b"PAR1"
_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        hint = "install trainkit's `parquet` extra (`pip install pyarrow`)"
        raise UserError(f"{path}: reading Parquet needs pyarrow; {hint}") from error
    try:
        with _decompressed(path) as stream:
            # Without a buffer size, an entire row group is read at once.
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            for name, count in Counter(file.schema_arrow.names).items():
                if count > 1:
                    raise UserError(f"{path}: two columns are named {name!r}; give each column its own name")
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from enumerate((row for batch in batches for row in _rows(batch)), start=1)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: cannot read this as Parquet ({error}); fetch or write it again") from error


@contextmanager
def _decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Parquet is read from its end, so a compressed file is first decompressed into a temporary one."""
    chunks = LineReader(path).raw_chunks()
    first = next(chunks, b"")
    with path.open("rb") as file:
        if not first.startswith(_MAGIC) or file.read(len(_MAGIC)) == _MAGIC:
            yield file
            return
    with tempfile.TemporaryFile() as copy:
        copy.write(first)
        copy.writelines(chunks)
        yield copy


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for values in zip(*map(_values, batch.columns), strict=True):
        yield dict(zip(names, values, strict=True))


def _values(column: Any) -> list[Any]:
    from pyarrow import types

    if types.is_float32(column.type):
        # Widened directly, 0.1 would become 0.10000000149011612.
        column = column.cast("string").cast("float64")
    kind = column.type
    return [_plain(value, kind) for value in column.to_pylist()]


def _plain(value: Any, kind: Any) -> Any:
    if isinstance(value, str):
        return DECODER.decode(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict):
        # A struct has every key that any row has, with null where this row had none.
        return {key: _plain(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    return value.isoformat() if isinstance(value, date | time) else value
