import json
from itertools import pairwise
from random import Random

import pytest

import trainkit
from tests.support import RUNNING_TEXT, sentence_pairs, write_lines
from tests.tuning import write_rows
from trainkit.cli.main import run
from trainkit.errors import UserError
from trainkit.filtering.duplicates import Repeats, fingerprint
from trainkit.filtering.numbers import numbers_differ

CLEAN = [
    (f"The {noun} is standing in the garden {when}.", f"{german} steht {wann} im Garten hinter dem Haus.")
    for noun, german in (
        ("old man", "Der alte Mann"),
        ("little girl", "Das kleine Mädchen"),
        ("dog", "Der Hund"),
    )
    for when, wann in (("today", "heute"), ("every morning", "jeden Morgen"), ("again", "schon wieder"))
]
HELD_OUT = ("A woman is reading a newspaper on the train.", "Eine Frau liest im Zug eine Zeitung.")
TESTED = "Two children are playing with a red ball."
DIRT = {
    "empty": (CLEAN[0][0], " "),
    "leak": (HELD_OUT[0].upper(), "Eine Dame liest während der Fahrt die Zeitung."),
    "duplicate": (f" {CLEAN[1][0].lower()}", CLEAN[1][1].replace(".", "!")),
    "language": ("The boy is eating an apple in the kitchen.", "Le garçon mange une pomme dans la cuisine."),
    "numbers": ("The house was built in the year 1950.", "Das Haus wurde im Jahr 1970 gebaut."),
}


def pairs_in(folder, name="main"):
    sides = ((folder / f"{name}.{side}").read_text("utf-8").splitlines() for side in ("src", "tgt"))
    return list(zip(*sides, strict=True))


@pytest.fixture
def dirty(project):
    project.write_pairs(
        "train", [*CLEAN[:5], *DIRT.values(), (TESTED, "Zwei Kinder spielen mit einem Ball."), *CLEAN[5:]]
    )
    project.write_pairs("valid", [HELD_OUT])
    write_lines(project.folder / "test.src", [TESTED])
    return project


def test_each_rule_drops_its_dirt_and_the_result_trains(dirty, capfd):
    assert run(["filter", "-c", "recipe.yaml", "-o", "clean", "--test", "test.src"]) == 0
    folder = dirty.folder / "clean"
    assert pairs_in(folder) == CLEAN and "main: kept 9 of 15, en to de" in capfd.readouterr().out
    rules = json.loads((folder / "report.json").read_text())["corpora"]["main"]["rules"]
    assert {rule: each["dropped"] for rule, each in rules.items()} == dict.fromkeys(DIRT, 1) | {"leak": 2}
    assert {
        rule: (each["examples"][0]["src"], each["examples"][0]["tgt"]) for rule, each in rules.items()
    } == DIRT
    assert json.loads(dirty.lines("clean/dropped.jsonl")[0])["where"].endswith("train.src:6")
    plan = trainkit.check(folder / "recipe.yaml")
    assert (plan["corpora"]["main"]["lines"], plan["model_path"]) == (9, str(folder / "run"))


def test_rules_can_be_skipped_and_languages_named(dirty):
    trainkit.filter(dirty.recipe_file, "clean", skip=["numbers", "duplicate"], tgt_lang=["de", "fr"])
    assert set(DIRT.values()) - set(pairs_in(dirty.folder / "clean")) == {DIRT["empty"], DIRT["leak"]}


def test_tables_scores_and_tags_carry_over_and_repeats_count_across_corpora(dirty):
    rows = [
        {"en": source, "de": target, "qe": 0.5}
        for source, target in (CLEAN[0], ("Two\nlines", "Zwei\nZeilen"))
    ]
    write_rows(dirty.folder / "more.jsonl", rows)
    table = {"path": "more.jsonl", "fields": {"src": "en", "tgt": "de", "score": "qe"}}
    tagged = table | {"transforms": ["prefix"], "src_prefix": "<bt>", "valid_fraction": 0.4}
    trainkit.filter(dirty.recipe_file, "clean", {"data.more": table, "data.tagged": tagged})
    assert pairs_in(dirty.folder / "clean", "more") == [("Two｟newline｠lines", "Zwei｟newline｠Zeilen")]
    assert dirty.lines("clean/tagged.sco") == ["0.5", "0.5"]
    corpus = trainkit.load_recipe("clean/recipe.yaml").data["tagged"]
    assert (corpus.src_prefix, corpus.valid_fraction, corpus.path) == ("<bt>", 0.4, None)


def test_files_as_windows_saves_them_give_the_same(dirty):
    trainkit.filter(dirty.recipe_file, "plain", test=["test.src"])
    for name, encoding in (("train.src", "utf-8-sig"), ("train.tgt", "utf-16"), ("test.src", "utf-8-sig")):
        (dirty.folder / name).write_bytes(
            "".join(f"{each}\r\n" for each in dirty.lines(name)).encode(encoding)
        )
    trainkit.filter(dirty.recipe_file, "saved", test=["test.src"])
    assert pairs_in(dirty.folder / "saved") == pairs_in(dirty.folder / "plain")


def test_a_model_finds_misaligned_pairs(project, trained):
    pairs = list(dict.fromkeys(each for each in sentence_pairs(200, seed=9) if len(each[0].split()) > 3))
    crossed = [(one[0], other[1]) for one, other in zip(pairs[:10], pairs[10:20], strict=True)]
    project.write_pairs("train", [*pairs[20:], *crossed, ("dog " * 30, "Hund")])
    report = trainkit.filter(project.recipe_file, "clean", model=trained.run, skip=["language", "leak"])
    kept = set(pairs_in(project.folder / "clean"))
    assert (
        len(kept & set(crossed)) <= 3
        and kept >= set(pairs[20:])
        and report["corpora"]["main"]["unjudged"] == 1
    )
    project.write_pairs("train", [(one[0], other[1]) for one, other in pairwise(pairs)])
    with pytest.raises(UserError, match="check that the sides are in step"):
        trainkit.filter(project.recipe_file, "shifted", model=trained.run, skip=["language"])


def test_nothing_of_the_users_is_replaced(dirty):
    trainkit.filter(dirty.recipe_file, "clean")
    with pytest.raises(UserError, match="pass --force"):
        trainkit.filter(dirty.recipe_file, "clean")
    trainkit.filter(dirty.recipe_file, "clean", force=True)
    (dirty.folder / "clean" / "run").mkdir()
    for recipe, output, message in (
        ("recipe.yaml", "clean", "holds run, so even --force"),
        ("clean/recipe.yaml", "clean", "holds an input"),
        ("recipe.yaml", ".", "holds an input"),
    ):
        with pytest.raises(UserError, match=message):
            trainkit.filter(recipe, output, force=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["duplicates"]}, "did you mean `duplicate`"),
        ({"min_gain": 0.5}, "--min-gain has no effect without --model"),
        ({"skip": ["leak"], "test": ["test.src"]}, "--test has no effect with --skip leak"),
        ({"src_lang": ["english"]}, "`english` cannot be identified"),
        ({"test": ["absent"]}, "no such file"),
        ({"overrides": RUNNING_TEXT}, "holds running text"),
        ({"src_lang": ["ja"], "tgt_lang": ["ko"]}, "nothing of corpus main would be left"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(dirty, options, message):
    with pytest.raises(UserError, match=message):
        trainkit.filter(dirty.recipe_file, "clean", **options)
    assert not list(dirty.folder.glob("*clean*"))


def test_repeats_are_those_that_a_set_finds(tmp_path):
    random = Random(0)
    hashes = random.choices([random.getrandbits(64) for _ in range(50_000)], k=70_001)
    repeats, firsts = Repeats(hashes, tmp_path), {}
    assert all(
        (number in repeats) == (firsts.setdefault(each, number) != number)
        for number, each in enumerate(hashes)
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "target", "differ"),
    [
        ("1,000.5 km", "1.000,5 km", False),
        ("12 000 or 7", "12000 oder sieben", False),
        ("2 men", "Zwei Männer", False),
        ("at 3:30 pm", "um 15.30 Uhr", False),
        ("03/04/2020", "4.3.2020", False),
        ("page 25", "صفحة ٢٥", False),
        ("3 of 40", "3 von 400", True),
        ("5 cats", "6 Katzen", True),
    ],
)
def test_numbers_may_be_written_in_each_languages_way(source, target, differ):
    assert numbers_differ(source, target) == differ


def test_a_decade_and_a_sharp_are_no_dirt():
    assert not numbers_differ("Music of the 1980s", "Musik der 80er") and numbers_differ("1980", "1880")
    assert fingerprint(["Learn C#"]) != fingerprint(["Learn C"])
