import bz2
import gzip
import io
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkit.data.corpus.index import IndexCache
from trainkit.errors import UserError
from trainkit.readers import lines as module
from trainkit.readers.lines import read_lines

LINES = ["größer", "", "a\u2028b\x85c\x0cd\x1ce", "  indented\t", "最後"]
TEXT = "".join(f"{line}\n" for line in LINES)
FORMS = {
    "plain": TEXT.encode(),
    "no last newline": TEXT[:-1].encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
    "two gzip members": gzip.compress(TEXT.encode()[:4], mtime=0) + gzip.compress(TEXT.encode()[4:], mtime=0),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_lines_read_through_or_by_block(tmp_path, monkeypatch, form):
    monkeypatch.setattr(module, "_CHUNK_BYTES", 7)
    path, plain = tmp_path / "a text", tmp_path / "plain"
    path.write_bytes(FORMS[form])
    plain.write_bytes(FORMS["plain"])
    assert list(read_lines(path)) == LINES
    cache = IndexCache(tmp_path / "cache", block_lines=2)
    index = cache.build(path)
    assert [index.extent(block).read().texts for block in (2, 0, 1)] == [LINES[4:], LINES[:2], LINES[2:4]]
    assert index.fingerprint == cache.build(plain).fingerprint


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff"))),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_lines_come_back_as_written(lines, ending):
    assert list(read_lines(io.BytesIO("".join(line + ending for line in lines).encode()))) == lines


def test_a_lone_cr_stays_inside_its_line_when_the_file_has_lf():
    assert list(read_lines(io.BytesIO(b"a\rb\nc\n"))) == ["a\rb", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\nok\ncaf\xe9\n", r"text:3: byte 0xe9 is not valid UTF-8"),
        (gzip.compress(TEXT.encode() * 50, mtime=0)[:-12], "text: .*damaged or cut short"),
        ("plain words\n".encode("utf-16-le"), "no byte-order mark"),
        (b"PK\x03\x04....", "zip archive or a spreadsheet"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"ok\n" + b"x" * (module.MAX_LINE_BYTES + 1), "text:2: this line is over 8 MiB"),
    ],
    ids=["latin-1", "cut gzip", "bare utf-16", "zip", "pointer", "endless line"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_lines(tmp_path / "text"))
    with pytest.raises(UserError, match=message):
        IndexCache(tmp_path / "cache", block_lines=2).build(tmp_path / "text")
