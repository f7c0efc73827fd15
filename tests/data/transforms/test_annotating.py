"""`terminology`, `inlinetags` and `fuzzymatch` on single examples."""

import re
from collections import Counter
from functools import cache
from random import Random

import pytest

from tests.data.transforms.support import pipeline
from tests.support import sentence_pairs
from trainkit.config.sections.transforms import TransformsConfig
from trainkit.data.transforms.pair_lists import PairList
from trainkit.errors import UserError

SHORT = {"｟src_term_start｠": "[", "｟tgt_term_start｠": "=", "｟tgt_term_end｠": "]", "｟fuzzy｠": "|"}
TERMS = [("dog", "Hund"), ("dog", "Köter"), ("hot dog", "Würstchen"), ("IT", "EDV"), ("cat", "Katze")]
ALWAYS = {
    "terminology": {"term_corpus_ratio": 1, "term_example_ratio": 1},
    "inlinetags": {"tags_corpus_ratio": 1},
    "fuzzymatch": {"fuzzy_corpus_ratio": 1},
}


def rewriter(lists, predicts=False, **options):
    """Gives the sides as text, with short markers. A seed stands for training."""
    options = {name: ALWAYS[name] | options.get(name, {}) for name in lists}
    context = {
        "pair_lists": {name: PairList(pairs) for name, pairs in lists.items()},
        "markers": TransformsConfig(**options).markers(lists),
        "predicts": predicts,
    }
    own = pipeline(*lists, context=context, **options)

    def rewrite(source, target=None, seed=None):
        texts = {"src": source} | ({} if target is None else {"tgt": target})
        result = own.rewrite(texts, None if seed is None else Random(seed))[0]
        source = re.sub("|".join(SHORT), lambda found: SHORT[found[0]], result["src"])
        return source if result.get("tgt") == target else (source, result["tgt"])

    return rewrite


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("A Dog, a cat.", "A [ Dog = Hund ], a [ cat = Katze ]."),
        ("a hot  dog", "a [ hot  dog = Würstchen ]"),
        ("dogma, hotdog, dog-eared, dogs", "dogma, hotdog, dog-eared, dogs"),
        ("it is IT", "it is [ IT = EDV ]"),
        ("cat ｟fuzzy｠ dog", "[ cat = Katze ] | dog"),
        (
            "｟src_term_start｠ dog ｟tgt_term_start｠ cat ｟tgt_term_end｠ cat",
            "[ dog = cat ] [ cat = Katze ]",
        ),
        ("我的硬盘坏了", "我的[ 硬盘 = Festplatte ]坏了"),
        ("cafe\u0301 C++", "[ cafe\u0301 = Kaffee ] [ C++ = Cpp ]"),
    ],
)
def test_outside_training_every_whole_term_is_annotated_whatever_the_reference(source, expected):
    terms = [*TERMS, ("硬盘", "Festplatte"), ("café", "Kaffee"), ("C++", "Cpp")]
    rewrite = rewriter({"terminology": terms}, terminology={"term_corpus_ratio": 0})
    assert rewrite(source) == rewrite(source, "Köter") == expected


def test_training_annotates_only_translations_that_the_target_has_within_both_ratios():
    rewrite = rewriter({"terminology": TERMS})
    assert rewrite("cat and hot dog", "Mieze und heißer Köter", 0) == "cat and hot [ dog = Köter ]"
    ratios = {"term_corpus_ratio": 0.3, "term_example_ratio": 0.2}
    rewrite = rewriter({"terminology": TERMS}, terminology=ratios)
    counts = Counter(rewrite("dog cat " * 5, "Hund Katze", seed).count("[") for seed in range(600))
    assert counts == pytest.approx({0: 420, 2: 180}, abs=35)


@pytest.mark.slow
def test_a_language_lets_inflected_forms_match(caplog):
    languages = {"src_spacy_language_model": "en_core_web_sm", "tgt_spacy_language_model": "de"}
    terms = [("mouse", "Maus"), ("red card", "rote Karte"), ("building", "Haus")]
    rewrite = rewriter({"terminology": terms}, terminology=languages)
    assert rewrite("Mice built red cards", "Mäuse bauten ein Haus aus roten Karten", 0) == (
        "[ Mice = Maus ] built [ red cards = rote Karte ]"
    )
    with pytest.raises(UserError, match="has no lemmas for `zh`"):
        rewriter({"terminology": terms}, terminology={"src_spacy_language_model": "zh_core_web_sm"})


def test_tags_mark_a_phrase_and_its_translation_and_change_nothing_else():
    rewrite = rewriter({"inlinetags": TERMS}, inlinetags={"max_tags": 2})
    pair = "IT: cat, hot dog, dog dog.", "Würstchen, Hund, EDV, Katze."
    assert rewrite(*pair) == pair[0]
    tagged, kinds = re.compile(r"｟ph_(\d)_(?:std｠ (hot dog|\w+)|(beg)｠ (.*?) ｟ph_\1_end｠)"), Counter()
    for seed in range(300):
        sides = rewrite(*pair, seed)
        assert tuple(re.sub(r"｟ph_\d_(beg|std)｠ | ｟ph_\d_end｠", "", each) for each in sides) == pair
        source, target = ({(n, kind): a + b for n, a, kind, b in tagged.findall(each)} for each in sides)
        assert len(source) == 2 and source.keys() == target.keys()
        assert all((source[key], target[key]) in TERMS[2:] for key in source)
        kinds.update(source.keys())
    assert {number for number, _ in kinds} == set("123")
    assert sum(count for (_, kind), count in kinds.items() if kind) == pytest.approx(450, abs=35)
    assert rewrite("｟ph_1_std｠ cat", "Katze", 0) == "｟ph_1_std｠ cat"


def test_the_three_leave_each_others_additions_alone():
    lists = {"fuzzymatch": [("dog and cats", "cat dog")], "terminology": TERMS[:1], "inlinetags": TERMS}
    source, target = rewriter(lists)("dog and cat", "Hund und Katze", 1)
    tag = r"｟ph_\d+_\w+｠"
    assert re.fullmatch(rf"\[ dog = Hund \] and {tag} cat( {tag})? \| cat dog", source)
    assert re.fullmatch(rf"Hund und {tag} Katze( {tag})?", target)


def similarity(one, other):
    @cache
    def common(i, j):
        if not (i and j):
            return 0
        return (
            common(i - 1, j - 1) + 1
            if one[i - 1] == other[j - 1]
            else max(common(i - 1, j), common(i, j - 1))
        )

    return 200 * common(len(one), len(other)) / (len(one) + len(other))


def test_the_match_is_the_most_similar_other_sentence_but_prediction_takes_an_equal_one():
    memory = sentence_pairs(40, seed=1)
    options = {"fuzzy_threshold": 62.1, "fuzzymatch_min_length": 5, "fuzzymatch_max_length": 30}
    rewrite, matched = rewriter({"fuzzymatch": memory}, fuzzymatch=options), 0
    usable = [pair for pair in memory if 5 <= len(pair[0]) <= 30]
    for source, _ in memory[:20]:
        best = max(
            (pair for pair in usable if pair[0] != source), key=lambda pair: similarity(source, pair[0])
        )
        is_match = 5 <= len(source) <= 30 and similarity(source, best[0]) >= 62.1
        assert rewrite(source) == rewrite(source, "x", 0) == (f"{source} | {best[1]}" if is_match else source)
        matched += is_match
    assert 3 < matched < 17
    predict = rewriter({"fuzzymatch": memory}, predicts=True, fuzzymatch=options | {"fuzzy_corpus_ratio": 0})
    assert predict(usable[0][0]) == " | ".join(usable[0]) and predict(usable[0][0], "x", 0) == usable[0][0]
