"""Finds repeated examples in bounded memory: their hashes go to disk, and each part is sorted alone."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
import regex

from trainkit.readers.words import NEWLINE

# Of 100 million examples, a part has 800,000, in 12 MB.
_PARTS = 128
_AT_ONCE = 2**16
_ENTRY = np.dtype([("hash", np.uint64), ("number", np.int64)])
# Punctuation is spelled in many ways, but within a number it is part of the value. `C#` is not `C`.
_NOISE = regex.compile(r"[\s\p{Cf}]+|(?![#%&@])(?:(?<!\d)\p{P}|\p{P}(?!\d))")


def fingerprint(texts: Sequence[str]) -> int:
    """64 bits, which case, spacing and punctuation do not change."""
    plain = (unicodedata.normalize("NFKC", each.replace(NEWLINE, " ")).casefold() for each in texts)
    joined = "\0".join(_NOISE.sub("", each) or each.strip() for each in plain)
    return int.from_bytes(hashlib.blake2b(joined.encode(), digest_size=8).digest(), "little")


class Repeats:
    """`number in repeats`: whether an earlier fingerprint equals that one. It holds a bit for each."""

    def __init__(self, fingerprints: Iterable[int], scratch: Path) -> None:
        paths, hashes, count = [scratch / f"hashes-{part}" for part in range(_PARTS)], iter(fingerprints), 0
        with ExitStack() as stack:
            files = [stack.enter_context(each.open("wb")) for each in paths]
            while len(some := np.fromiter(islice(hashes, _AT_ONCE), np.uint64)):
                entries = np.empty(len(some), _ENTRY)
                entries["hash"], entries["number"] = some, np.arange(count, count := count + len(some))
                parts = some % _PARTS
                for part, file in enumerate(files):
                    file.write(entries[parts == part].tobytes())
        self._bits = np.zeros(count // 8 + 1, np.uint8)
        for path in paths:
            entries = np.fromfile(path, _ENTRY)
            path.unlink()
            _, firsts = np.unique(entries["hash"], return_index=True)
            later = np.delete(entries["number"], firsts)
            np.bitwise_or.at(self._bits, later // 8, (1 << later % 8).astype(np.uint8))

    def __contains__(self, number: int) -> bool:
        return bool(self._bits[number // 8] >> number % 8 & 1)
