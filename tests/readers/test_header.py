import logging

import pytest

from trainkit.errors import UserError
from trainkit.readers.examples import read_examples

PAIR = {"src": "a b", "tgt": "c"}


@pytest.fixture
def read(tmp_path):
    def read(name, text, **fields):
        (tmp_path / name).write_text(text, "utf-8")
        return list(read_examples(tmp_path / name, fields))

    return read


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.csv", "My pairs\nsrc,tgt\na b,c", 3),
        ("a.csv", "My pairs;\n;\nSRC;TGT\na b;c", 4),
        ("a.csv", "Exported by,Ann\nOn,Monday\n,\nsrc,tgt\na b,c", 5),
        ("a.csv", "Text\nsrc,tgt\na b,c", 3),
        ("a.csv", "sep=:\nMy pairs\nsrc:tgt\na b:c", 4),
        ("a.csv", ",src,,,tgt\n0,a b,,,c", 2),
        ("a.tsv", 'The "best" pairs\n\nsrc\ttgt\na b\tc', 4),
        ("a.tsv", "src;tgt\na b;c", 2),
    ],
)
def test_a_title_is_passed_over_and_lines_keep_their_numbers(read, name, text, line):
    assert read(name, text) == [(line, PAIR)]


def test_fields_find_the_header_and_the_run_says_which(read, caplog):
    with caplog.at_level(logging.INFO):
        rows = read("a.csv", "Titre\nE\u0301nonce\u0301;Réponse\na b;c", src="énoncé", tgt="RÉPONSE")
    assert rows == [(3, PAIR)]
    assert "a.csv:2: taking this line for the header" in caplog.text


def test_one_column(read):
    assert read("a.csv", "Poems\ntext\nsrc\ntgt") == [(3, {"text": "src"}), (4, {"text": "tgt"})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,answer\nwhich kind?,text\nwhy?,so", ":2: the columns `question`, `answer` fit no"),
        ("Title\nquestion,answer\nwhy?,so", ":3: the columns `question`, `answer` fit no"),
        ('question,answer\nx,"y\n\nsrc,tgt\nz"', "the columns `question`, `answer` fit no"),
        ("word\na\nb\nc\ntext\nd", "the columns `word` fit no"),
    ],
)
def test_a_row_is_not_taken_for_the_header(read, text, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", text)
