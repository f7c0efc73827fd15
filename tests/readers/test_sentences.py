import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkit.readers.sentences import fitting, sentence_spans


@pytest.mark.parametrize(
    "marked",
    [
        "A dog runs.| A cat sleeps!| Why?| Nobody knows",
        "Dr. Smith met Mrs. J. K. Jones at St. Mary's.| They left.",
        "It costs 3.50 dollars, e.g. in the U.S. and so on.| See Fig. 3 or No. 12.",
        "He said “Stop.”| She did (at last).| Good.",
        'She asked "why?" and left.| Wait... what?',
        "Er kam am 3. Oktober, z. B. mit ca. 20 Leuten.| Dann ging er.",
        "It ended in 1999.| 20 people came.",
        "a dog runs .| a cat sleeps .",
        "犬が走る。|「猫は寝る。」|なぜ？",
        "कुत्ता दौड़ता है।| बिल्ली सोती है।",
        "1. Open www.example.com/a.B now.",
        "She holds the letter A.| Two dogs run down Main St.| The end, e.g. The Times.",
        "One line|｟newline｠and another",
    ],
)
def test_sentences_end_where_a_reader_would_say(marked):
    text = marked.replace("|", "")
    wanted = [each.strip().removeprefix("｟newline｠") for each in marked.split("|")]
    assert [text[start:end] for start, end in sentence_spans(text)] == wanted


TEXTS = st.text("aB .!?,。”(3\t", max_size=40)


@given(TEXTS, st.integers(1, 12))
def test_no_character_is_lost_and_every_piece_fits(text, most):
    def fits(span):
        return span[1] - span[0] <= most

    spans = [each for whole in sentence_spans(text) for each in fitting(text, whole, fits)]
    assert all(map(fits, spans))
    assert "".join("".join(text[start:end] for start, end in spans).split()) == "".join(text.split())
