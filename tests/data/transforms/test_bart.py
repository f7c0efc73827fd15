import math
from collections import Counter
from itertools import groupby, permutations
from random import Random

import pytest

from tests.data.transforms.support import BPE, ONMT, pipeline, write_codes
from tests.support import SUBWORDS
from trainkit.readers.words import NEWLINE
from trainkit.tokenization.vocabulary import Vocabulary

MASK = "<mask>"
WORDS = [f"w{number}" for number in range(30)]


def noised(words=WORDS, draws=200, **options):
    vocabulary = Vocabulary(["<unk>", "</s>", MASK, "other"], "<unk>")
    context = {
        "vocabularies": {"src": vocabulary, "tgt": vocabulary},
        "specials": frozenset(["<unk>", "</s>"]),
    }
    own, text = pipeline("bart", context=context, bart=options), " ".join(words)
    assert own.apply({"src": text}).tokens == {"src": words}
    results = [own.apply({"src": text, "tgt": text}, Random(seed)).tokens for seed in range(draws)]
    assert all(each["tgt"] == words for each in results)
    return [each["src"] for each in results]


def is_in_order(tokens):
    return [each for each in WORDS if each in tokens] == [each for each in tokens if each in WORDS]


def test_exactly_the_ratio_is_masked_and_every_place_as_often():
    results = noised(mask_ratio=0.1, draws=1000)
    assert {(len(each), each.count(MASK)) for each in results} == {(30, 3)}
    places = Counter(place for each in results for place, token in enumerate(each) if token == MASK)
    assert all(65 < places[place] < 135 for place in range(30))
    assert all(len(each) == 27 and is_in_order(each) for each in noised(mask_ratio=0.1, replace_length=0))
    assert {len(each) for each in noised(mask_ratio=1, replace_length=0)} == {1}


def test_span_lengths_follow_the_poisson_distribution():
    words = [f"w{number}" for number in range(3000)]
    spans = {"mask_length": "span-poisson", "poisson_lambda": 2, "replace_length": 1}
    lengths = Counter()
    for tokens in noised(words, draws=30, mask_ratio=0.05, **spans):
        assert len(tokens) - tokens.count(MASK) == 2850
        for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
            if token == MASK and MASK not in (before, after):
                lengths[int(after[1:]) - int(before[1:]) - 1] += 1
    for length in range(5):
        chance = math.exp(-2) * 2**length / math.factorial(length)
        assert lengths[length] / lengths.total() == pytest.approx(chance, abs=0.03)


def test_insertions_are_masks_or_ordinary_tokens():
    results = noised(insert_ratio=0.2, random_ratio=0.25)
    assert all(len(each) == 36 and is_in_order(each) for each in results)
    added = Counter(token for each in results for token in each if token not in WORDS)
    assert set(added) == {MASK, "other"} and added["other"] / 1200 == pytest.approx(0.25, abs=0.04)


def test_a_rotation_starts_anywhere():
    results = Counter(map("".join, noised(list("abc"), draws=900, rotate_ratio=0.5)))
    assert results == pytest.approx({"abc": 600, "bca": 150, "cab": 150}, abs=45)


def test_sentences_are_shuffled_whole_and_line_breaks_stay_between_them():
    results = noised(["a", "3.5", ".", "b?", NEWLINE, "c"], permute_sent_ratio=1)
    orders = permutations(["a 3.5 .", "b?", "c"])
    assert set(map(" ".join, results)) == {f"{one} {two} {NEWLINE} {three}" for one, two, three in orders}


@pytest.mark.parametrize(
    "keys",
    [(*SUBWORDS, "src_vocab_size=28"), BPE, ONMT, ("transforms=[characters]",)],
    ids=lambda keys: keys[0],
)
def test_a_word_is_masked_with_all_its_pieces(project, keys):
    write_codes(project, merges=5)
    listed, text = keys[0].replace("]", ", bart]"), "garden beside house sleeps"
    options = "transforms_configs.bart={mask_ratio: 0.25, mask_length: word, replace_length: 1}"
    with project.stream(*keys, listed, options) as (_, codec):
        own = codec.pipeline([codec.tokenizer_name, "bart"])
    assert len(own.split(text, "src")) > 4
    found = set()
    for seed in range(30):
        tokens = own.apply({"src": text}, Random(seed)).tokens["src"]
        runs = groupby(tokens, MASK.__eq__)
        found.add(" ".join("_" if masks else own.restore(list(run), "src").strip() for masks, run in runs))
    assert found == {text.replace(word, "_") for word in text.split()}
