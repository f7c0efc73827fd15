"""However a file is saved, its reader gives back what was written, and of any bytes at worst a message."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.saving import saved, texts
from trainkit.config.loading.document import read_file
from trainkit.config.loading.resolved import to_yaml
from trainkit.data.corpus.index import IndexCache
from trainkit.errors import UserError
from trainkit.readers.examples import read_examples
from trainkit.readers.lines import read_lines
from trainkit.tokenization.vocabulary import read_counts

PAIRS = st.lists(st.fixed_dictionaries({"src": texts().map("a{}".format), "tgt": texts()}), max_size=4)
TITLES = st.sampled_from(["", "\n\n", "Export\n", "Pairs, cleaned; 2024\n\n", "Text\nby me\n", "# note\n"])


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    def write(name, content):
        path = tmp_path_factory.mktemp("saved") / name
        path.write_bytes(content)
        return path

    return write


def examples(path, fields=None):
    return [example for _, example in read_examples(path, fields or {})]


@given(st.data(), st.lists(texts("\n"), max_size=9), st.integers(1, 4), st.booleans())
def test_lines_read_through_and_by_block(write, data, lines, block_lines, has_last_end):
    text = "".join(f"{line}\n" for line in lines)
    text = text if has_last_end or not (lines and lines[-1]) else text[:-1]
    path = write("text", data.draw(saved(text)))
    assert list(read_lines(path)) == lines
    index = IndexCache(path.parent / "cache", block_lines).build(path)
    blocks = [index.extent(block).read().texts for block in range(len(index.checksums))]
    assert blocks == [lines[at : at + block_lines] for at in range(0, len(lines), block_lines)]


@given(st.data(), PAIRS, TITLES, st.sampled_from(",;\t|"), st.sampled_from([str, str.upper, str.title]))
def test_tables_that_a_spreadsheet_saved(write, data, rows, title, delimiter, spell):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerow([spell("tgt"), spell("src"), "id"])
    for number, row in enumerate(rows):
        writer.writerows(
            [[row["tgt"], row["src"], number], *data.draw(st.sampled_from([[], [[]], [[""] * 3]]))]
        )
    assert examples(write("a.csv", data.draw(saved(title + out.getvalue())))) == rows


@given(st.data(), PAIRS, st.booleans(), st.booleans(), st.sampled_from([None, 2]))
def test_json_in_lines_or_an_array(write, data, rows, is_array, is_ascii, indent):
    parts = [
        json.dumps(each, ensure_ascii=is_ascii, indent=indent) for each in ([rows] if is_array else rows)
    ]
    assert examples(write("a.json", data.draw(saved("\n\n".join(parts))))) == rows


@given(
    st.data(),
    st.dictionaries(texts(" \t\n", min_size=1), st.integers(0, 10**9), min_size=1, max_size=5),
    st.sampled_from(["\t", " ", "  \t"]),
)
def test_vocabularies(write, data, counts, gap):
    text = "\n\n".join(f"{token}{gap}{count}" for token, count in counts.items())
    assert list(read_counts(write("vocab", data.draw(saved(text)))).items()) == list(counts.items())


@given(st.data(), st.dictionaries(st.sampled_from("abc"), texts() | st.lists(texts(), max_size=3)))
def test_recipes(write, data, values):
    path = write("a.yaml", data.draw(saved(to_yaml({"data": values}), packs=False)))
    assert read_file(path).values == {"data": values}


READERS = {
    "a.yaml": read_file,
    "a.vocab": read_counts,
    "a.csv": examples,
    "a.tsv": examples,
    "a.jsonl": examples,
    "a.fasta": lambda path: IndexCache(path.parent / "cache", 2).build(path),
}
SCRAPS = [
    *map(str.encode, '\n\r\t ,;"{}[]:>&*-#!%\\\0\ufeff1'),
    b"src",
    b"text",
    b"sep=",
    b"\xff\xfe",
    b"\x1f\x8b",
]


@pytest.mark.parametrize("name", READERS)
@given(st.lists(st.lists(st.sampled_from(SCRAPS), max_size=12).map(b"".join), min_size=4, max_size=4))
def test_any_bytes_give_a_result_or_a_message(write, name, contents):
    for content in contents:
        with suppress(UserError):
            READERS[name](write(name, content))
