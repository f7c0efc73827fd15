"""Lets ranks pool the spans that each has encoded, so that a job tokenizes every line once."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.data.encoding import Drops, Encoded
from trainkit.data.rows import Ragged, Rows
from trainkit.peers import Comm, interleave


def all_gather_spans(own: Iterable[Encoded], comm: Comm) -> Iterable[Encoded]:
    """`own` is this rank's share of some spans. Returns all of them, in their order."""
    if comm.size == 1:
        return own
    return interleave([list(_unpacked(payload)) for payload in comm.exchange(_packed(list(own)))])


def _arrays(part: Encoded) -> list[NDArray[Any]]:
    lists = (array for each in part.rows.lists for array in (each.values, each.lengths))
    return [part.records, part.rows.scores, *lists]


def _packed(parts: list[Encoded]) -> bytes:
    """A line of JSON, and then the bytes of the arrays that it describes."""
    header = [
        (
            part.corpus,
            part.epoch,
            vars(part.drops),
            [(each.dtype.str, len(each)) for each in _arrays(part)],
        )
        for part in parts
    ]
    return b"".join(
        [json.dumps(header).encode(), b"\n", *(each.tobytes() for part in parts for each in _arrays(part))]
    )


def _unpacked(payload: bytes) -> Iterator[Encoded]:
    offset = payload.index(b"\n") + 1
    for corpus, epoch, drops, layout in json.loads(payload[:offset]):
        arrays = []
        for dtype, length in layout:
            arrays.append(np.frombuffer(payload, dtype, length, offset))
            offset += arrays[-1].nbytes
        source, labels, sequences, openers = map(Ragged, arrays[2::2], arrays[3::2])
        rows = Rows(source, labels, sequences, openers, arrays[1])
        yield Encoded(corpus, epoch, arrays[0], rows, Drops(**drops | {"counts": Counter(drops["counts"])}))
