import math
from collections import Counter
from random import Random

import pytest

from tests.data.transforms.support import pipeline
from trainkit.readers.words import NEWLINE
from trainkit.tokenization.vocabulary import Vocabulary, filler

SOUND = "the small dog sleeps", "der kleine Hund schläft"


def rejection(own, source, target=None):
    return own.apply({"src": source} | ({"tgt": target} if target else {})).rejection


def text(own, source, generator=None):
    return " ".join(own.apply({"src": source}, generator).tokens["src"])


def test_the_length_filters_keep_their_very_limits():
    own = pipeline(
        "filtertooshort",
        "filtertoolong",
        filtertooshort={"src_seq_length": 2, "tgt_seq_length": 3},
        filtertoolong={"src_seq_length": 3, "tgt_seq_length": 4},
    )
    verdicts = {(m, n): rejection(own, "a " * m, "a " * n) for m in range(1, 6) for n in range(1, 6)}
    assert [lengths for lengths, verdict in verdicts.items() if not verdict] == [
        (2, 3),
        (2, 4),
        (3, 3),
        (3, 4),
    ]
    assert (verdicts[1, 3], verdicts[2, 5]) == ("filtertooshort", "filtertoolong")


@pytest.mark.parametrize(
    ("source", "target", "rule", "strict", "lenient"),
    [
        (SOUND[0], SOUND[0], "src_eq_tgt", True, False),
        ("the smaaaall dog sleeps", SOUND[1], "same_char", True, False),
        (SOUND[0], "der Hund Hund Hund", "same_word", True, False),
        ("the dog the dog the dog", SOUND[1], "same_word", True, False),
        (SOUND[0], "собака крепко спит", "scripts_ok", ["Latin", "Common"], ["Latin", "Cyrillic", "Common"]),
        (SOUND[0], "собака крепко спит", "scripts_ok", ["Latin", "Common"], []),
        ("sleeps", SOUND[1], "src_tgt_ratio", 2, 2.5),
        (SOUND[0], "schläft", "src_tgt_ratio", 2, 2.5),
        ("a b c d", SOUND[1], "avg_tok_min", 3, 1),
        ("internationalisation" * 2, SOUND[1], "avg_tok_max", 20, 40),
    ],
)
def test_each_rule_of_clean_can_be_eased_for_all_or_for_a_corpus(source, target, rule, strict, lenient):
    assert rejection(pipeline("clean", clean={rule: strict}), source, target) == f"clean.{rule}"
    assert rejection(pipeline("clean", clean={rule: lenient}), source, target) is None
    assert rejection(pipeline("clean", clean={rule: strict}, keys={rule: lenient}), source, target) is None


def test_what_clean_lets_pass():
    for source in (
        SOUND[0],
        "about 10000 dogs",
        "very very small dog",
        "cafe\u0301 for dogs",
        "yes, sooo small!",
    ):
        assert rejection(pipeline("clean"), source, SOUND[1]) is None
    banning = pipeline("clean", clean={"scripts_ok": [], "scripts_nok": "Han"})
    assert rejection(banning, "small 猫猫 sleeps") == "clean.scripts_nok"
    assert rejection(banning, "собака спит") is None


def test_normalize_follows_each_sides_language():
    own = pipeline("normalize", normalize={"src_lang": "en", "tgt_lang": "en"}, keys={"tgt_lang": "de"})
    tokens = own.apply(dict.fromkeys(("src", "tgt"), "„Ja“, 1\u00a0000 ( so ) …")).tokens
    assert " ".join(tokens["src"]) == '"Ja," 1.000 (so) ...'
    assert " ".join(tokens["tgt"]) == '"Ja", 1,000 (so) ...'
    assert text(pipeline("normalize", keys={"pre_replace_unicode_punct": True}), "１？") == "1?"


def test_uppercase_takes_its_share_of_whole_examples_in_training_only():
    own, generator = pipeline("uppercase", uppercase={"upper_corpus_ratio": 0.25}), Random(1)
    outcomes = Counter(str(own.apply({"src": "é", "tgt": "ß"}, generator).tokens) for _ in range(2000))
    assert len(outcomes) == 2 and 440 < outcomes[str({"src": ["E"], "tgt": ["SS"]})] < 560
    always = pipeline(
        "uppercase", uppercase={"upper_corpus_ratio": 1}, context={"specials": frozenset(["</s>"])}
    )
    assert text(always, f"καλό {NEWLINE} </s> 한글 कुल", generator) == f"ΚΑΛΟ {NEWLINE} </s> 한글 कुल"
    assert text(always, "dog") == "dog"


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@pytest.mark.parametrize("name", ["switchout", "tokendrop", "tokenmask"])
def test_the_number_of_corrupted_tokens_follows_the_formula(name, temperature):
    words, specials, draws = list("abcde"), ["<unk>", "</s>"], 3000
    vocabulary = Vocabulary([*specials, *words, "f", "<mask>", filler(9)], "<unk>")
    context = {"vocabularies": {"src": vocabulary, "tgt": vocabulary}, "specials": frozenset(specials)}
    own, generator = (
        pipeline(name, context=context, **{name: {f"{name}_temperature": temperature}}),
        Random(4),
    )
    outcomes = [own.apply(dict.fromkeys(("src", "tgt"), "a b c d e"), generator).tokens for _ in range(draws)]
    weights = [math.exp(-k * temperature) for k in range(5)]
    for side in ("src",) if name == "tokenmask" else ("src", "tgt"):
        lost = [
            [
                word
                for at, word in enumerate(words)
                if word not in (each[side] if name == "tokendrop" else each[side][at : at + 1])
            ]
            for each in outcomes
        ]
        counts, places = Counter(map(len, lost)), Counter(word for each in lost for word in each)
        assert [counts[k] / draws for k in range(6)] == pytest.approx(
            [*(w / sum(weights) for w in weights), 0], abs=0.03
        )
        assert max(places.values()) < 1.25 * min(places.values())
    new = {token for each in outcomes for token in each["src"]} - set(words)
    assert new == {"switchout": {"f"}, "tokendrop": set(), "tokenmask": {"<mask>"}}[name]
    assert name != "tokenmask" or all(each["tgt"] == words for each in outcomes)
    assert text(own, "a b c d e") == "a b c d e"


def test_an_affix_is_text_before_the_tokenizer_and_whole_tokens_after_it():
    keys = {"src_prefix": "<a>", "tgt_prefix": "<b>", "tgt_suffix": "!"}
    before, after = (
        pipeline(*names, keys=keys)
        for names in (["prefix", "suffix", "characters"], ["characters", "prefix", "suffix"])
    )
    example = {"src": "x", "tgt": " y"}
    assert after.apply(example).tokens == {"src": ["<a>", "x"], "tgt": ["<b>", "｟space｠", "y", "!"]}
    assert before.apply(example).tokens["src"] == [*"<a>", "｟space｠", "x"]
    for own in (before, after):
        assert own.restore(own.apply(example).tokens["tgt"], "tgt") == " y"
        assert own.restore(["z"], "tgt") == "z"


def test_a_corpus_with_one_prefix_leaves_the_other_side_bare():
    own = pipeline("prefix", prefix={"src_prefix": "a", "tgt_prefix": "b"}, keys={"src_prefix": "c"})
    assert own.apply({"src": "x", "tgt": "y"}).tokens == {"src": ["c", "x"], "tgt": ["y"]}
