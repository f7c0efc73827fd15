import math
from collections import Counter
from functools import cache
from random import Random

import pytest
import sentencepiece

from tests.support import sentence_pairs
from trainkit.tokenization.sentencepiece import train_subword_model

TEXTS = [source for source, _ in sentence_pairs(300, seed=3)]


@cache
def model(kind="unigram", byte_fallback=False):
    size = 320 if byte_fallback else 64
    options = {"character_coverage": 1.0, "byte_fallback": byte_fallback, "symbols": ["<tag>"]}
    return train_subword_model(TEXTS, size=size, model_type=kind, **options)


def all_splits(text, scores):
    if not text:
        yield ()
    for end in range(1, len(text) + 1):
        if text[:end] in scores:
            yield from ((text[:end], *rest) for rest in all_splits(text[end:], scores))


def frequencies(draw, count=4000):
    return {split: seen / count for split, seen in Counter(tuple(draw(n)) for n in range(count)).items()}


def distance(one, other):
    return sum(abs(one.get(key, 0) - other.get(key, 0)) for key in {*one, *other}) / 2


@pytest.mark.parametrize("nbest", [-1, 3])
def test_unigram_samples_follow_the_brute_force_distribution(nbest):
    processor = sentencepiece.SentencePieceProcessor(model_proto=model().serialized)
    scores = {piece: processor.get_score(processor.piece_to_id(piece)) for piece in model().pieces()}
    weights = {
        split: math.exp(0.05 * sum(map(scores.get, split))) for split in all_splits("▁garden▁dog", scores)
    }
    assert len(weights) > 3
    weights = dict(Counter(weights).most_common(None if nbest < 0 else nbest))
    expected = {split: weight / sum(weights.values()) for split, weight in weights.items()}
    assert (
        distance(frequencies(lambda n: model().sample("garden dog", nbest, 0.05, Random(n))), expected) < 0.05
    )


def test_bpe_dropout_follows_sentencepiece():
    bpe = model("bpe")
    processor = sentencepiece.SentencePieceProcessor(model_proto=bpe.serialized)
    assert all(bpe.sample(text, -1, 1e-12, Random(0)) == bpe.split(text) for text in TEXTS[:50])
    assert bpe.sample("red dog", -1, 1.0, Random(0)) == list("▁red▁dog")
    theirs = frequencies(
        lambda _: processor.encode("cat", out_type=str, enable_sampling=True, alpha=0.3), 20000
    )
    assert distance(frequencies(lambda n: bpe.sample("cat", -1, 0.3, Random(n))), theirs) < 0.05


@pytest.mark.parametrize(("kind", "alpha"), [("unigram", 0.02), ("bpe", 0.2)])
def test_samples_keep_the_text_its_symbols_and_its_bytes(kind, alpha):
    subwords, text = model(kind, byte_fallback=True), "green<tag>house 猫 sleeps"
    samples = [subwords.sample(text, -1, alpha, Random(seed)) for seed in range(30)]
    assert len(set(map(tuple, samples))) > 1
    for pieces in samples:
        assert "<tag>" in pieces
        assert set(pieces) <= set(subwords.pieces())
        assert subwords.join(pieces).strip() == text


def test_training_twice_gives_the_same_bytes():
    assert model.__wrapped__().serialized == model().serialized
