import bz2
import gzip
import lzma
import tracemalloc

import pytest

from trainkit.errors import UserError
from trainkit.readers.fasta import detect_fasta, read_sequences
from trainkit.readers.lines import MAX_LINE_BYTES, LineReader

TEXT = "; by hand\n>one, 5'\nACGT\nacgt\n\n>two\n>three\n;note\nMK*-.\n"
RECORDS = [(2, b"ACGTacgt"), (6, b""), (7, b"MK*-.")]


def read(path, content=None):
    """The file's records, or None if it is text."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    is_fasta, lines = detect_fasta(path, LineReader(path))
    if not is_fasta:
        assert list(lines) == list(LineReader(path))
        return None
    return list(read_sequences(lines, path.name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"a.b.{suffix}", TEXT) for suffix in ("fa", "FASTA", "fna", "faa", "ffn", "Frn", "fas")),
        ("a.fa.GZ", gzip.compress(TEXT.encode(), mtime=0)),
        ("a.fna.bz2", bz2.compress(TEXT.encode())),
        ("a.fasta.xz", lzma.compress(TEXT.encode())),
        ("crlf.fa", "\ufeff" + TEXT.replace("\n", "\r\n")),
        ("cr.fa", TEXT.replace("\n", "\r")),
        ("spaces.fa", TEXT.replace("\n", " \t\n ").replace("ACGT", "AC GT")),
        ("unended.fa", TEXT.rstrip()),
        ("joined.fa", TEXT.replace(">two", "\ufeff>two")),
        ("wide.fa", TEXT.encode("utf-16")),
        ("latin.fa", TEXT.replace("one", "ône").encode("latin-1")),
    ],
    ids=lambda value: str(value)[:12],
)
def test_each_way_of_saving_gives_the_same_records(tmp_path, name, content):
    assert read(tmp_path / name, content) == RECORDS


def test_residues_may_stand_in_groups_of_ten(tmp_path):
    assert read(tmp_path / "a.fa", ">p\nMKVLAAGIVG LLLAQ\n") == [(1, b"MKVLAAGIVGLLLAQ")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.fa", "سلام دنیا\n" * 2000),
        ("train.fa", "> سلام\nدنیا\nOK\n"),
        ("train.fas", "> salam\nhale shoma chetor ast\n"),
        ("train.fa", "> one\n> two\n"),
        ("train.fa", "salam\n>\ndonya\n"),
        ("train.fa", ""),
        ("lines.fna", "ACGT\nACGT\n"),
        ("quoted.txt", TEXT),
        ("a.fa.txt", TEXT),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_text_stays_text(tmp_path, name, content):
    assert read(tmp_path / name, content) is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.fasta", "\nACGT\n", r"a\.fasta:2: .* must begin with a `>`"),
        ("a.fna", "ACGT\n>one\nACGT\n", r"a\.fna:1: .* must begin with a `>`"),
        ("a.fasta", "\n>one\nACGT\nACé\n", r"a\.fasta:4: 'é' is not part .* line 2"),
        ("a.fa", "My genes\n>one\n" + ("ACGT" * 15 + "\n") * 2, r"a\.fa:1: .* must begin with a `>`"),
        ("a.fa", ">one\nAC1T\n", r"a\.fa:2: '1'"),
        ("a.fa", ">one\nACGT>two\nACGT\n", r"a\.fa:2: '>'"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("name", ["a.fa", "a.fasta"])
@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_an_overlong_record_is_refused_in_bounded_memory(tmp_path, name, ending):
    (tmp_path / name).write_bytes(b">a\nAC\n>b\n" + (b"ACGT" * 256 + ending) * (6 * MAX_LINE_BYTES // 1024))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{name}:3: this FASTA record is over 8 MiB"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_LINE_BYTES
    finally:
        tracemalloc.stop()
