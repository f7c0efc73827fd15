import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainkit.errors import UserError
from trainkit.readers import json as json_module
from trainkit.readers import lines
from trainkit.readers.examples import read_rows, table_kind

ROWS = [
    {"a": 'He said "hi", twice; é😀', "b": "one\n\ntwo\tthree"},
    {"a": '"Quoted"', "b": " line\u2028separator\x85 \\"},
    {"a": "007", "b": ""},
]


def delimited(delimiter, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, ["a", "b"], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue()


TEXTS = {
    "lines.jsonl": "".join(json.dumps(row) + "\n\n" for row in ROWS),
    "lines.json": "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "pretty.ndjson": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "comma.csv": delimited(","),
    "semicolon.csv": delimited(";"),
    "tab.csv": delimited("\t"),
    "hint.csv": "sep=|\n" + delimited("|"),
    "minimal.tsv": delimited("\t"),
    "all.tsv": delimited("\t", quoting=csv.QUOTE_ALL),
}
SAVINGS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        rows = list(read_rows(path))
        for _, row in rows:
            if isinstance(row, UserError):
                raise row
        return rows

    return read


def test_the_kind_is_in_the_extension():
    names = ["a.NDJSON", "a.Json.GZ", "a.b.csv.zst", "a.tsv.bz2", "a.parquet", "a.txt", "csv.gz"]
    kinds = ["jsonl", "json", "csv", "tsv", "parquet", None, None]
    assert [table_kind(Path(name)) for name in names] == kinds


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TEXTS)
def test_every_format_gives_the_same_rows(read, name, saving):
    assert [row for _, row in read(name, SAVINGS[saving](TEXTS[name]))] == ROWS


@pytest.mark.parametrize(
    ("name", "text", "numbers"),
    [
        ("a.jsonl", '\n{"a": 1}\n{}\n{"a": "", "b": null}\n\ufeff{"a":\n0}\n{"a": 3}', [2, 5, 7]),
        ("a.json", '[\n{"a": 1},\n\n{"a": 2}, {"a": 3}]\n[]', [2, 4, 4]),
        ("a.csv", '\na,b\n"1\n2",3\n,\n\n4,5', [3, 7]),
        ("a.csv", "sep=;\na;b\n1;2", [3]),
        ("a.tsv", "a\tb\n\t\n1\t2", [3]),
        *((name, "", []) for name in ("a.json", "a.csv", "a.tsv")),
    ],
)
def test_rows_come_with_their_first_line(read, name, text, numbers):
    assert [number for number, _ in read(name, text)] == numbers


def test_json_may_be_cut_into_chunks_anywhere(read, monkeypatch):
    rows = [{"a": "é😀" * n, "b": [True, None, -1.5e-7, float("-inf")]} for n in range(12)]
    for size in range(3, 40):
        monkeypatch.setattr(lines, "_CHUNK_BYTES", size)
        text = "[\n" + ",\n".join(json.dumps(row, ensure_ascii=size % 2) for row in rows) + "]"
        assert read("a.json", text) == list(enumerate(rows, start=2))


def test_an_array_on_one_long_line_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 2**18)
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"a": "x" * 10_000}] * 2000))
    tracemalloc.start()
    count = sum(1 for _ in read_rows(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 4


def test_a_json_row_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(json_module, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(UserError, match=":1: this row is over 100"):
        read("a.json", json.dumps({"data": [{"a": "x"}] * 50}))


@pytest.mark.parametrize(
    ("name", "text", "cells"),
    [
        ("a.csv", "a,b\n1," + "x" * 200_000, [["1", "x" * 200_000]]),
        ("a.csv", "a,b,,\n1,2,,\n", [["1", "2"]]),
        ("a.csv", 'a, b\n1, "2, 3"\n', [["1", "2, 3"]]),
        ("a.csv", '"a,b,c";d\n1,5;2\n', [["1,5", "2"]]),
        ("a.tsv", 'a\tb\n"Go," he said\t5" nail\n"Yes"\tx', [['"Go," he said', '5" nail'], ['"Yes"', "x"]]),
        ("a.tsv", 'a\tb\n"open\tx\ny\tclose"\n', [['"open', "x"], ["y", 'close"']]),
        ("a.tsv", 'a\tb\n"x, y"\t1\n"say ""hi"""\t2\n', [["x, y", "1"], ['say "hi"', "2"]]),
        ("a.tsv", 'a\tb\n1\t"x\ny"\n', [["1", "x\ny"]]),
    ],
    ids=range(8),
)
def test_cells(read, name, text, cells):
    assert [list(row.values()) for _, row in read(name, text)] == cells


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", r"\.jsonl, .*\.parquet"),
        ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', ":2: this row is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n{"a": "cut', ":2: this row is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n"text"', ":2: .* where a row should begin"),
        ("a.jsonl", '{"a": 1}\n{"a": ["\\ud800"]}', r":2: \\ud800 .* surrogate"),
        ("a.jsonl", '{"a": 1, "a": 2}', ":1: the key 'a' appears twice"),
        ("a.jsonl", b'{"a": 1}\n{"a": "\xe9"}', ":2: byte 0xe9"),
        ("a.json", '[{"a": 1},\n', "has no `]`"),
        ("a.json", '[{"a": 1}\n{"a": 2}]', ":2: .* add the comma"),
        ("a.csv", "a,b\n1,2,3\n", ":2: this row has 3 cells"),
        ("a.csv", "a,b\n1,2\n1\n", ":3: this row has 1 cell"),
        ("a.csv", "a,b,\n1,2, more\n", ":2: .* past the last named column"),
        ("a.csv", "a,a\n1,2\n", ":1: the header names 'a' twice"),
        ("a.csv", "a,b\n1,2\n\ufeffa,b\n", ":3: this row repeats the header"),
        ("a.csv", "a,b;c\n", "sep=;"),
        ("a.csv", 'a,b\n1,"open\n2,3\n', ":2: a quote in this row is never closed"),
        ("a.csv", 'a,b\n1,"open\n2,"x"\n', ":2: a quote in this row is not closed"),
        ("a.tsv", "a\tb\n1\t2\t3\n", ":2: this row has 3 cells"),
        ("a.tsv", 'a\tb\n1\t"Yes"\n', ":2: the quotes here may wrap"),
        ("a.tsv", 'a\tb\n1\t"open\n2\tclose"\n', ":2: the quotes here may wrap"),
        ("a.tsv", 'a\tb\n1\t"say ""hi"""\n2\t"cut', ":3: a quote in this row is never closed"),
        ("a.csv", 'a,b\r1,"x\ny"\r', ":1: a lone CR"),
        ("a.tsv", 'a\tb\r1\t"x\ny"\r', ":1: a lone CR"),
        ("a.parquet", "not Parquet", "cannot read this as Parquet"),
    ],
)
def test_faults_name_their_line(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def parquet(table):
    out = io.BytesIO()
    pq.write_table(table, out, row_group_size=100)
    return out.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_parquet_rows_are_numbered_and_lose_the_nulls_of_structs(read, pack):
    rows = [{"a": [{"x": n}, {"y": {"z": "é"}}], "b": None} for n in range(300)]
    assert read("a.parquet.gz", pack(parquet(pa.Table.from_pylist(rows)))) == list(enumerate(rows, start=1))


def test_parquet_maps_and_narrow_floats(read):
    mapping = pa.array([[("en", "x")]], pa.map_(pa.string(), pa.string()))
    table = pa.table({"a": mapping, "b": pa.array([0.1], pa.float32())})
    assert read("a.parquet", parquet(table)) == [(1, {"a": {"en": "x"}, "b": 0.1})]


def test_parquet_without_pyarrow(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"`parquet` extra .*pip install pyarrow"):
        read("a.parquet", "")
