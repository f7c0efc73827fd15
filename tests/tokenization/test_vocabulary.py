import pytest

from tests.support import write_lines
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE, join_words, split_words
from trainkit.tokenization.vocabulary import complete, most_frequent, read_counts, write_counts

ODD_TOKENS = ["a\xa0b", "\xa0", "\u3000", "#", "null", "117", "-1.5", "x\u2028y", "\x85"]


def test_odd_tokens_make_the_round_trip(tmp_path):
    counts = {token: 100 - place for place, token in enumerate(ODD_TOKENS)}
    write_counts(tmp_path / "counted", counts)
    assert list(read_counts(tmp_path / "counted").items()) == list(counts.items())
    assert list(read_counts(write_lines(tmp_path / "bare", ODD_TOKENS))) == ODD_TOKENS
    assert split_words(" ".join(ODD_TOKENS)) == ODD_TOKENS


def test_sentencepiece_scores_are_not_taken_for_counts(tmp_path):
    counts = read_counts(write_lines(tmp_path / "pieces.vocab", ["<unk>\t0", "▁a\t-0", "b\t-3.25"]))
    assert most_frequent(counts, room=9, min_frequency=2, specials=["<unk>"]) == ["<unk>", "▁a", "b"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [(["a\t3", "b\tmany"], ":2: expected"), (["a", "b", "a"], ":3: .* already on line 1"), ([""], "empty")],
)
def test_a_bad_line_is_named(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        read_counts(write_lines(tmp_path / "vocabulary", lines))


def test_limits_keep_the_most_frequent_in_their_order():
    counts = {"rare": 1, "b": 5, "</s>": 0, "a": 9, "c": 4}
    assert most_frequent(counts, 2, 0, ["</s>"]) == ["b", "</s>", "a"]
    assert most_frequent(counts, 9, 4, ["</s>"]) == ["b", "</s>", "a", "c"]


def test_missing_specials_go_first_and_the_size_is_padded():
    tokens = complete(["a", "</s>"], ["<unk>", "<blank>", "<s>", "</s>"], multiple=4)
    assert tokens[:5] == ["<unk>", "<blank>", "<s>", "a", "</s>"]
    assert len(set(tokens)) == len(tokens) == 8


def test_a_line_break_is_a_token_of_its_own():
    words = split_words(f" a{NEWLINE}{NEWLINE}b\tc\nd ")
    assert words == ["a", NEWLINE, NEWLINE, "b", "c", NEWLINE, "d"]
    assert join_words(words) == f"a{NEWLINE}{NEWLINE}b c{NEWLINE}d"


def test_tokens_that_start_with_a_byte_order_mark_keep_it(tmp_path):
    counts = {"\ufeffa": 3, "a": 2, "\ufeff": 1}
    write_counts(tmp_path / "vocab", counts)
    assert read_counts(tmp_path / "vocab") == counts


@pytest.mark.parametrize(
    "lines",
    [
        ["Token\tCount", "the\t3", ",\t2", '"\t1'],
        ["word,freq", "the,3", ",", '",",2', '"""",1'],
        ["the;3", ",;2", '"""";1'],
        ["Words of the corpus", "# saved 2024", "token\tcount", "the\t3", ",\t2", '"\t1'],
        ["Words 2024", "", "token count", "the 3", ", 2", '" 1'],
        ["sep=;", "Token;Count", "the;3", ",;2", '"""";1'],
        ["the\t3", '","\t2', '""""\t1'],
        ["the\t3", ",\t2", '""""\t1'],
        ['"the"\t"3"', '","\t"2"', '""""\t"1"'],
    ],
)
def test_a_vocabulary_from_a_spreadsheet(tmp_path, lines):
    assert read_counts(write_lines(tmp_path / "vocab", lines)) == {"the": 3, ",": 2, '"': 1}


@pytest.mark.parametrize("bad", [",,2", '",2', "b,many", "b"])
def test_a_bad_row_does_not_turn_a_table_into_bare_tokens(tmp_path, bad):
    with pytest.raises(UserError, match=":2: expected `token,count`"):
        read_counts(write_lines(tmp_path / "vocab", ["the,3", bad, "a,1"]))


def test_entries_above_a_header_are_no_title(tmp_path):
    with pytest.raises(UserError, match=":2: expected"):
        read_counts(write_lines(tmp_path / "vocab", ["the\t3", "token\tcount", "a\t1"]))


@pytest.mark.parametrize(
    "tokens",
    [
        ["1,000", "2,5"],
        ["a,1", "b"],
        ["word", "count"],
        ["a", "word,count", "b"],
        ['"', '""""', '","'],
        ['"a"', "b"],
        ['","', ","],
    ],
)
def test_bare_tokens_are_not_taken_for_a_table(tmp_path, tokens):
    assert list(read_counts(write_lines(tmp_path / "vocab", tokens))) == tokens
