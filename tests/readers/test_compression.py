import io
import struct
from random import Random

import pytest

from tests.saving import PACKERS
from trainkit.errors import UserError
from trainkit.readers import lines as module
from trainkit.readers.lines import read_lines, zstd

FIRST, SECOND = ([f"{part} {Random(number).random()}" for number in range(20)] for part in "ab")


def encoded(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def read(content):
    return list(read_lines(io.BufferedReader(io.BytesIO(content)), "file"))


@pytest.fixture(params=PACKERS)
def pack(request):
    return lambda lines: PACKERS[request.param](encoded(lines))


@pytest.mark.parametrize("chunk_bytes", [7, 2**18])
@pytest.mark.parametrize("padding", [0, 512])
def test_joined_archives_are_read_to_the_end(monkeypatch, pack, padding, chunk_bytes):
    monkeypatch.setattr(module, "_CHUNK_BYTES", chunk_bytes)
    parts = [pack([]), pack(FIRST), pack([]), pack(SECOND), b""]
    assert read(bytes(padding).join(parts)) == FIRST + SECOND


def test_an_archive_that_is_cut_anywhere_is_refused(pack):
    first, content = pack(FIRST), pack(FIRST) + pack(SECOND)
    for size in set(range(10, len(content))) - {len(first)}:
        with pytest.raises(UserError, match=r"file: .*damaged or cut short"):
            read(content[:size])


def test_damage_to_a_later_part_never_shortens_the_text(pack):
    first, second = pack(FIRST), pack(SECOND)
    for place in range(len(second)):
        damaged = second[:place] + bytes([second[place] ^ 0x10]) + second[place + 1 :]
        try:
            assert read(first + damaged) == FIRST + SECOND
        except UserError as error:
            assert "damaged or cut short" in str(error)


def test_zstd_with_skipped_frames_and_a_long_window():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    frame = packer.compress(encoded(FIRST)) + packer.flush()
    skipped = struct.pack("<III", 0x184D2A50, 4, len(frame))
    assert read(skipped + frame + skipped + frame) == FIRST * 2
