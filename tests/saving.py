"""The ways in which one text may be saved, as hypothesis strategies."""

import bz2
import gzip
import lzma
from functools import partial

from hypothesis import strategies as st

from trainkit.readers.lines import zstd

PACKERS = {
    "gz": partial(gzip.compress, mtime=0),
    "bz2": partial(bz2.compress, compresslevel=1),
    "xz": partial(lzma.compress, preset=0),
    "zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
}
SEPARATORS = "\u2028\u2029\x85"


def texts(excluded="", **sizes):
    """With the characters that readers trip over made frequent."""
    awkward = [each for each in f" ,;\t\"'\\#\n\xa0é😀{SEPARATORS}" if each not in excluded]
    others = st.characters(codec="utf-8", exclude_characters=f"\r\0\ufeff{excluded}")
    return st.text(st.sampled_from(awkward) | others, max_size=8, **sizes)


@st.composite
def saved(draw, text, *, packs=True):
    """The bytes of `text`: in any encoding and line ends, and perhaps compressed in two parts."""
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    encoding = draw(st.sampled_from([None, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]))
    content = f"\ufeff{text}".encode(encoding) if encoding else text.encode()
    if packs and (pack := draw(st.none() | st.sampled_from(list(PACKERS.values())))):
        cut = draw(st.integers(0, len(content)))
        return pack(content[:cut]) + pack(content[cut:])
    return content
