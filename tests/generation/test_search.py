"""The cached searches, against searches that run the padded model on the whole prefix at every step."""

from collections import Counter
from dataclasses import replace
from itertools import cycle, product

import numpy as np
import pytest
import torch

from tests.generation.support import BANNED, params_for, request_for
from tests.marks import quick_or_slow
from tests.padded import ARCHITECTURES, END, VARIANTS, make_batch, padded_logits, random_model
from trainkit.generation.generator import Generator


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def requests_for(model, limits=(7, 20, 3, 5), top=12):
    random = np.random.default_rng(1)
    inputs = [random.integers(4, top, size).tolist() for size in (4, 1, 9, 6)]
    return [request_for(model, ids, limit) for ids, limit in zip(inputs, limits, strict=False)]


def search(model, requests, **keys):
    """Each request's `n_best` completions."""
    requests = [replace(each, params=params_for(each.params.max_length, **keys)) for each in requests]
    if requests[0].params.beam_size > 1:
        return [[best, *best.runners_up] for best in Generator(model).generate(requests)]
    seeds = range(keys.get("n_best", 1))
    found = Generator(model).generate(replace(each, seed=seed) for each in requests for seed in seeds)
    return [found[start : start + len(seeds)] for start in range(0, len(found), len(seeds))]


def without_end(completion):
    return [token for token in completion.tokens if token != END]


def next_scores(model, request, ids):
    batch = make_batch([request.source] if model.encoder else None, [[*request.prompt[1:], *ids, 0]])
    scores = padded_logits(model, batch)[0, -1].log_softmax(-1)
    scores[BANNED] = -torch.inf
    return scores


def plain_beam(model, request, beam):
    """The best hypotheses by mean log-probability, as (score, ids)."""
    going, finished = [(0.0, [])], []
    for length in range(1, request.params.max_length + 1):
        candidates = sorted(
            (
                (total + score, [*ids, token])
                for total, ids in going
                for token, score in enumerate(next_scores(model, request, ids).tolist())
            ),
            reverse=True,
        )
        finished += [
            (total / length, ids)
            for total, ids in candidates[:beam]
            if ids[-1] == END or length == request.params.max_length
        ]
        going = [each for each in candidates if each[1][-1] != END][:beam]
        if len(finished) >= beam and max(finished)[0] >= going[0][0] / length:
            break
    return sorted(finished, reverse=True)


@pytest.mark.parametrize(
    ("architecture", "variant"),
    quick_or_slow(product(ARCHITECTURES, VARIANTS), *zip(cycle(ARCHITECTURES), VARIANTS)),
)
def test_greedy_and_beam_equal_uncached_searches(architecture, variant):
    model = random_model(architecture=architecture, vocabulary=12, **VARIANTS[variant])
    requests = requests_for(model)
    for beam in (1, 3):
        for request, (best,) in zip(requests, search(model, requests, beam_size=beam), strict=True):
            score, ids = plain_beam(model, request, beam)[0]
            assert best.tokens == ids
            assert best.score == pytest.approx(score, abs=1e-5)
            assert np.mean(best.logprobs) == pytest.approx(score, abs=1e-5)


@pytest.mark.parametrize("vocabulary", [640, 331])
def test_a_beam_over_many_blocks_of_tokens_equals_the_uncached_search(vocabulary):
    model = random_model(vocabulary=vocabulary)
    requests = requests_for(model, limits=(2, 5, 3, 4))
    for request, found in zip(requests, search(model, requests, beam_size=3, n_best=3), strict=True):
        scores, outputs = zip(*plain_beam(model, request, 3)[:3], strict=True)
        assert [each.tokens for each in found] == list(outputs)
        assert [each.score for each in found] == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_beam_in_fp32_finds_what_it_does_in_fp64(architecture, variant):
    # Only fp32 on the CPU has attention written out. The other tests, in fp64, go through the fused kernel.
    model = random_model(architecture=architecture, vocabulary=12, **VARIANTS[variant])
    written_out, fused = (
        search(model.to(dtype), requests_for(model), beam_size=3) for dtype in (torch.float32, torch.float64)
    )
    for (one,), (other,) in zip(written_out, fused, strict=True):
        assert one.tokens == other.tokens
        assert one.score == pytest.approx(other.score, abs=1e-4)


@pytest.mark.parametrize(
    ("penalty", "alpha", "formula"),
    [("avg", 0.7, lambda n: n**0.7), ("wu", 2.0, lambda n: ((5 + n) / 6) ** 2), ("none", 1.0, lambda n: 1)],
)
def test_a_wide_beam_finds_the_best_of_all_outputs(penalty, alpha, formula):
    model = random_model(vocabulary=6, spread=0.5)
    (request,) = requests_for(model, limits=[3], top=6)
    outputs = [[*ids, END] for size in range(3) for ids in product([0, 4, 5], repeat=size)]
    outputs += map(list, product([0, 4, 5], repeat=3))
    totals = [
        sum(next_scores(model, request, ids[:at])[ids[at]].item() for at in range(len(ids)))
        for ids in outputs
    ]
    ranked = sorted(
        ((total / formula(len(ids)), ids) for total, ids in zip(totals, outputs, strict=True)), reverse=True
    )
    (found,) = search(model, [request], beam_size=64, n_best=8, length_penalty=penalty, alpha=alpha)
    assert [each.tokens for each in found] == [ids for _, ids in ranked[:8]]
    assert [each.score for each in found] == pytest.approx([score for score, _ in ranked[:8]], abs=1e-5)


@pytest.mark.parametrize("keys", [{"beam_size": 1}, {"beam_size": 3, "n_best": 3}, {"top_k": 5, "n_best": 3}])
def test_length_and_repeat_rules_hold(keys):
    model = random_model(vocabulary=12)
    requests = requests_for(model, limits=[9] * 4)

    def outputs(end_bias, **rules):
        model.generator.bias[END] = end_bias
        return [without_end(each) for found in search(model, requests, **keys, **rules) for each in found]

    assert {len(ids) for ids in outputs(50, min_length=4)} == {4}
    assert {len(ids) for ids in outputs(-50)} == {9}
    for size in (1, 2):
        for ids in outputs(-50, block_ngram_repeat=size):
            runs = [tuple(ids[at : at + size]) for at in range(len(ids) - size + 1)]
            assert len(set(runs)) == len(runs) > 0


def test_a_beam_that_meets_nan_does_not_return_what_ended_before():
    model = random_model(vocabulary=12, embeddings={"position_encoding_type": "Learned", "n_positions": 30})
    model.decoder.position_embeddings.weight[3] = torch.nan
    (cut,), (short,) = search(model, requests_for(model, limits=[9, 2]), beam_size=40)
    assert np.isnan(cut.score) and np.isfinite(short.score)


def test_blocking_every_token_ends_the_output():
    model = random_model(vocabulary=6)
    ((only,),) = search(
        model, requests_for(model, [9], top=6), beam_size=2, block_ngram_repeat=1, min_length=8
    )
    assert sorted(without_end(only)) == [0, 4, 5]


@pytest.mark.parametrize(
    "keys",
    [{"temperature": 2.0}, {"top_k": 3}, {"top_p": 0.7}, {"top_k": 4, "top_p": 0.8, "temperature": 0.6}],
)
def test_samples_follow_the_shaped_distribution(keys):
    model = random_model(vocabulary=12)
    (request,) = requests_for(model, limits=[1])
    shaped = (next_scores(model, request, []) / keys.get("temperature", 1)).softmax(-1).tolist()
    ranked = Counter(dict(enumerate(shaped))).most_common(keys.get("top_k"))
    kept = {}
    for token, chance in ranked:
        if sum(kept.values()) < keys.get("top_p", 2) * sum(each for _, each in ranked):
            kept[token] = chance
    (found,) = search(model, [request], n_best=3000, **keys)
    drawn = Counter(each.tokens[0] for each in found)
    assert set(drawn) <= set(kept) - set(BANNED)
    assert [drawn[token] / 3000 for token in kept] == pytest.approx(
        [each / sum(kept.values()) for each in kept.values()], abs=0.03
    )
