"""Documents, with a translator whose outputs and alignments are known."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkit.errors import UserError
from trainkit.generation.alignment import Aligner, Translation
from trainkit.generation.documents.glossary import Glossary
from trainkit.generation.documents.passages import passages
from trainkit.generation.documents.projection import project
from trainkit.generation.documents.sentence import sentences_of


class Shouted(Translation):
    """Each word in capitals. One that does not `copy` drops stand-ins and words with an umlaut."""

    def __init__(self, source, copies, reverses):
        found = re.finditer(r"\w+", source)
        self._words = [each for each in found if copies or not re.search(r"\d|[äöü]", each[0])]
        self._words = self._words[:: -1 if reverses else 1]
        written = [each[0] if re.search("[äöü]", each[0]) else each[0].upper() for each in self._words]
        self.text = " ".join(written) + "." * source.endswith(".")
        self.spans = [each.span() for each in re.finditer(r"\w+", self.text)]

    def drops(self, words):
        rows = [[5.0 * (start <= each.start() < end) for each in self._words] for start, end in words]
        return np.array(rows)


def translated(text, terms=None, copies=True, reverses=False, faults=None):
    glossary, lines = terms and Glossary.of(terms), []
    for passage in passages(text.split("\n")):
        line, follows = "", False
        for part in sentences_of(passage, glossary, lambda _: True, splits=True):
            if isinstance(part, str):
                line, follows = line + part, follows and not part
                continue
            outputs = [Shouted(each.text, copies, reverses) for each in part.wordings]
            chosen = part.choose([each.text for each in outputs])
            sentence, warnings = project(part, part.wordings[chosen], outputs[chosen])
            line, follows = line + " " * follows + sentence, True
            if faults is not None:
                faults += warnings
        lines.append(line)
    return "\n".join(lines)


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("  - [x] A dog.  A cat.  ", "  - [x] A DOG.  A CAT.  "),
        ("## A dog ##\n\n> 1. A cat.\n\n---", "## A DOG ##\n\n> 1. A CAT.\n\n---"),
        ("Hello {name} and %s or {{ user.id }} too.", "HELLO {name} AND %s OR {{ user.id }} TOO."),
        ("You have %d of %(all)s dogs.", "YOU HAVE %d OF %(all)s DOGS."),
        (
            "See https://a.example/x_y?q=1. Ask me@a.example now.",
            "SEE https://a.example/x_y?q=1. ASK me@a.example NOW.",
        ),
        ('A <a href="x>y">red <b>dog</b></a> runs.', 'A <a href="x>y">RED <b>DOG</b></a> RUNS.'),
        ("A **red *dog*** runs.", "A **RED *DOG*** RUNS."),
        ("A ***red* dog** runs.", "A ***RED* DOG** RUNS."),
        ("Run `make all` or [read this](a_b.md) first.", "RUN `make all` OR [READ THIS](a_b.md) FIRST."),
        ("*A dog runs. A cat sleeps.* Good.", "*A DOG RUNS. A CAT SLEEPS.* GOOD."),
        ("A dog runs.[^1] A cat sleeps.", "A DOG RUNS.[^1] A CAT SLEEPS."),
        ("| a dog | 12 |\n| --- | --- |\n| a cat | `x` |", "| A DOG | 12 |\n| --- | --- |\n| A CAT | `x` |"),
        ("<ul><li>a dog</li><li>a cat<br>runs</li></ul>", "<ul><li>A DOG</li><li>A CAT<br>RUNS</li></ul>"),
        ("---\ntitle: a dog\n---\nA cat.", "---\ntitle: a dog\n---\nA CAT."),
        ("```py\na dog\n```\n\n    print(dog)\n\na cat", "```py\na dog\n```\n\n    print(dog)\n\nA CAT"),
        ("<button>Save</button><button>Cancel</button>", "<button>SAVE</button><button>CANCEL</button>"),
        (
            "You have {n, plural, one {# dog} other {# <b>dogs</b>}}.",
            "YOU HAVE {n, plural, one {# DOG} other {# <b>DOGS</b>}}.",
        ),
        (
            "You have {n, plural,\n  one {# dog}\n\n  other {\n    # dogs\n  }\n}\nA cat.",
            "YOU HAVE {n, plural,\n  one {# DOG}\n\n  other {\n    # DOGS\n  }\n}\nA CAT.",
        ),
        (
            "{\n  who,\n  select,\n  male {{n, plural,\n    other {his dogs}}}\n  other {a dog}\n}",
            "{\n  who,\n  select,\n  male {{n, plural,\n    other {HIS DOGS}}}\n  other {A DOG}\n}",
        ),
        (
            "See [Boat][] [the  dog] or [not].\n\n[The dog]: /d",
            "SEE [BOAT][Boat] [THE DOG][the  dog] OR [NOT].\n\n[The dog]: /d",
        ),
        ("\ufeff# A dog", "\ufeff# A DOG"),
        ("\ufeff---\ntitle: a dog\n---", "\ufeff---\ntitle: a dog\n---"),
        (
            "Run:\n\n    npm install\n\n    An indented quote.",
            "RUN\n\n    npm install\n\n    AN INDENTED QUOTE.",
        ),
        ("::: warning\nA dog.\n:::\n!!! note", "::: warning\nA DOG.\n:::\n!!! note"),
        (
            'A <span translate="no">red <span>b</span> c</span> dog',
            'A <span translate="no">red <span>b</span> c</span> DOG',
        ),
        ('<p class="notranslate">a dog</p><p>a cat</p>', '<p class="notranslate">a dog</p><p>A CAT</p>'),
        ("Press <kbd>Ctrl</kbd>+<kbd>c</kbd> now.", "PRESS <kbd>Ctrl</kbd>+<kbd>c</kbd> NOW."),
        (
            "Open a.yaml in /etc/app/ with --force and v2.3.1 for @al or :count.",
            "OPEN a.yaml IN /etc/app/ WITH --force AND v2.3.1 FOR @al OR :count.",
        ),
        ("[home]: https://a.example 'a dog'", "[home]: https://a.example 'a dog'"),
    ],
)
def test_all_but_the_words_stays_in_its_place(source, wanted, copies):
    assert translated(source, copies=copies) == wanted


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("<b>Red dogs</b> chase [cats](c.md).", "[CATS](c.md) CHASE <b>DOGS RED</b>."),
        (
            '<nav><a id="a">a dog</a> | <a id="b">a man</a></nav>',
            '<nav><a id="a">DOG A</a> | <a id="b">MAN A</a></nav>',
        ),
        ("{% if a %}a dog{% else %}a man{% endif %}", "{% if a %}DOG A{% else %}MAN A{% endif %}"),
        ("{{#if a}}a dog{{else}}a man{{/if}}", "{{#if a}}DOG A{{else}}MAN A{{/if}}"),
        (r"A dog.\nA man.", r"DOG A.\nMAN A."),
        ("The <b>red</b> <i>dog</i> runs.", "RUNS <i>DOG</i> <b>RED</b> THE."),
        ("Dogs give {what} to {whom}.", "{whom} TO {what} GIVE DOGS."),
    ],
)
def test_marks_follow_their_words(source, wanted):
    assert translated(source, reverses=True) == wanted


def test_placeholders_that_are_filled_in_turn_keep_their_order_with_a_warning():
    faults = []
    assert translated("Give %s to %d dogs.", reverses=True, faults=faults) == "DOGS %s TO %d GIVE."
    assert len(faults) == 1 and "keep their order" in faults[0]


def test_a_wrapped_sentence_is_translated_whole_and_a_list_of_strings_is_not():
    wrapped = "> The small red dog runs beside the large green house and\n> sleeps under the tree."
    first, second = translated(wrapped, reverses=True).split("\n")
    assert first.startswith("> TREE THE") and second.startswith("> ") and second.endswith("SMALL THE.")
    assert translated("open file\nclose window", reverses=True) == "FILE OPEN\nWINDOW CLOSE"


LONG = "Two dogs are running through the snow in the large green park of"


@pytest.mark.parametrize(
    ("lines", "heights"),
    [
        ([LONG, "%s is riding a bike"], [1, 1]),
        ([LONG, "open the file", "Done."], [1, 1, 1]),
        (["Save", LONG, "A man sits."], [1, 1, 1]),
        (["{n, plural, one {# dog runs far and wide} other {# dogs run far}}", "A man sits."], [1, 1]),
        (["A dog {", "A cat runs.", "A man {"], [1, 1, 1]),
        (["A dog {n, plural,", "", "A cat runs."], [1, 1, 1]),
        ([f"<a>{LONG}</a>", "<a>A man sits.</a>"], [1, 1]),
        ([LONG, "====", "A man sits."], [1, 1, 1]),
        ([LONG, "London. They are", "tired.", "Good."], [3, 1]),
        ([LONG, "`a_name`."], [2]),
        (["If it rains,", "the dog sleeps."], [2]),
        (["- a dog that", "  runs", "- a cat"], [2, 1]),
    ],
)
def test_lines_are_joined_only_on_clear_signs_of_wrapping(lines, heights):
    assert [each.lines for each in passages(lines)] == heights


def test_a_repeated_term_replaces_each_of_the_models_equal_words():
    parts = sentences_of("a dog or dog", Glossary.of({"dog": "Köter"}), lambda _: True, splits=True)
    [sentence] = (each for each in parts if not isinstance(each, str))
    output = Shouted("a dog or dog", True, False)
    output.drops = lambda _: np.diag([5.0, 0, 5, 5]) + np.eye(4, k=1) * [0, 1, 0.5, 0]
    assert project(sentence, sentence.wordings[0], output)[0] == "A Köter OR Köter"


@pytest.mark.parametrize(
    ("output", "wanted"), [("<unk>ffnen", "<unk>ffnen"), ("Zo<unk>", "Zoë"), ("<unk>", "Open")]
)
def test_a_word_with_one_unknown_letter_is_replaced_only_by_its_like(output, wanted):
    pieces = re.split("(<unk>)", output)
    aligner = Aligner(None, None, lambda ids, _: "".join(pieces[each] for each in ids), ())
    translation = Translation(aligner, "Open Zoë", None, [0, 1, 2])
    translation.drops = lambda _: np.array([[0, 2.0, 0], [0, 1.0, 0]])
    translation.replace_unknowns(1)
    assert translation.text == wanted


@pytest.mark.parametrize("copies", [True, False])
def test_terms_take_the_place_of_the_models_own_words(copies):
    terms = {"dog": "Köter", "red house": "Bürohaus", "house": "Hütte"}
    source = "A Dog sees the **red house** and a house but no dogma."
    assert translated(source, terms, copies) == "A Köter SEES THE **Bürohaus** AND A Hütte BUT NO DOGMA."


def test_a_term_replaces_only_its_part_of_a_compound():
    parts = sentences_of("a sled dog", Glossary.of({"dog": "Köter"}), lambda _: True, splits=True)
    [sentence] = (each for each in parts if not isinstance(each, str))
    output = Shouted("", True, False)
    output.text, output.spans = "ein Schlittenhund", [(0, 3), (3, 13), (13, 17)]
    output.drops = lambda _: np.diag([3.0, 12.0, 4.0])
    assert project(sentence, sentence.wordings[0], output)[0] == "ein Schlitten-Köter"


def test_a_term_replaces_the_noun_and_not_the_preposition_that_goes_with_it():
    parts = sentences_of("wearing hat", Glossary.of({"hat": "Chapeau"}), lambda _: True, splits=True)
    [sentence] = (each for each in parts if not isinstance(each, str))
    output = Shouted("mit hut", True, False)
    output.drops = lambda _: np.array([[0, 4.0], [1.5, 6.0]])
    assert project(sentence, sentence.wordings[0], output)[0] == "MIT Chapeau"


def test_a_spreadsheets_column_of_notes_is_left_out(tmp_path):
    (tmp_path / "terms.csv").write_text("Source,Target,Comment\ndog,Köter,rude\n", "utf-8")
    assert Glossary.of(tmp_path / "terms.csv").terms_in("a dog") == [((2, 5), "Köter")]


def test_a_term_with_two_translations_is_refused(tmp_path):
    (tmp_path / "terms.tsv").write_text("dog\tHund\ndog\tKöter\n", "utf-8")
    with pytest.raises(UserError, match="`dog` is translated as `Hund` and as `Köter`"):
        Glossary.of(tmp_path / "terms.tsv")


MARKS = ["{a}", "%s", "<b>", "</b>", "<i>", "</i>", "`c d`", "<br>", "http://e.example/f ", "\n", "\t"]


@given(
    st.lists(st.sampled_from([*MARKS, " dog ", " cat", ". ", " ", "*"]), max_size=14),
    st.booleans(),
    st.booleans(),
)
def test_no_mark_or_line_is_ever_lost(pieces, copies, reverses):
    source = "".join(pieces)
    output = translated(source, {"cat": "Kätzchen"}, copies, reverses)
    marks = re.compile("|".join(re.escape(each.strip(" ")) for each in [*MARKS, "*"]))
    assert Counter(marks.findall(output)) == Counter(marks.findall(source))
