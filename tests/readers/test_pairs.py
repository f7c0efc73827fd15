import gzip

import pytest

from trainkit.errors import UserError
from trainkit.readers.pairs import read_pairs

PAIRS = [("hard disk", "Festplatte"), ("yes, sir", "jawohl"), ('3" nail', "Nagel für Holz")]
CLEAN = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
CSV = 'hard disk,Festplatte\n"yes, sir",jawohl\n"3"" nail",Nagel für Holz\n'
SAVED = {
    "clean": CLEAN.encode(),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": CLEAN.encode("utf-16"),
    "compressed": gzip.compress(CLEAN.encode()),
    "decomposed": CLEAN.replace("ü", "u\u0308").encode(),
    "padded": CLEAN.replace("\t", " \t ").replace("\n", "\t\t\n\t\n\n").replace("d d", "d  d").encode(),
    "repeated": (CLEAN * 2).encode(),
    "header": f"Source term\tTarget term\n{CLEAN}".encode(),
    "notes": ("en\tde\tnote\n" + CLEAN.replace("\n", "\tnoun\n", 1)).encode(),
    "empty column": CLEAN.replace("\t", "\t\t").encode(),
    "target first": "".join(f"{b}\t{a}\n" for a, b in [("source", "target"), *PAIRS]).encode(),
    "title": f"Glossary\t\n\nen-US\tde-DE\n# tools\n{CLEAN}".encode(),
    "quoted": 'hard disk\tFestplatte\n"yes, sir"\tjawohl\n"3"" nail"\tNagel für Holz\n'.encode(),
    "csv": f"English,German\n{CSV}".encode(),
    "semicolons": CLEAN.replace("\t", ";").encode(),
    "hinted": f"sep=,\n{CSV}".encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_list_is_read_alike_however_it_was_saved(tmp_path, name):
    (path := tmp_path / "terms").write_bytes(SAVED[name])
    assert read_pairs(path) == PAIRS


def test_quotes_of_speech_and_a_chosen_delimiter_are_kept_to(tmp_path):
    (path := tmp_path / "memory").write_text('"Go." ||| "Geh."\nStop, now ||| Halt, jetzt\n')
    assert read_pairs(path, "|||") == [('"Go."', '"Geh."'), ("Stop, now", "Halt, jetzt")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"a\tb\nc\n",
            ":2: expected a text and its translation, with a tab between them, but found only 'c'",
        ),
        (b"a\tb\n\tc\n", ":2: .* only 'c'"),
        (b"a\tb\tnoun\n", ":1: .* found 3 columns"),
        (b"a,b\nc,d\ne,f,g\n", ":3: .* with ',' between them, but found 3 columns"),
        (b"dog Hund\n", ":1: .* with a tab"),
        (b"a,b;c\n", "may be split at ',' or at ';'"),
        (b"source\ttarget\n\n", "holds no pairs"),
        (b'<?xml version="1.0"?>\n<tmx>', "is XML, such as TMX"),
        ("a\tü\n".encode("latin-1"), "save the file as UTF-8"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "terms").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_pairs(path)
