"""Requests that join and leave a running batch, against the same requests alone."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.generation.support import request_for
from tests.padded import ARCHITECTURES, END, LONGROPE, VARIANTS, random_model
from trainkit.generation.generator import Generator
from trainkit.records import Batch

SETTINGS = [
    {"beam_size": 1},
    {"beam_size": 3, "n_best": 2, "min_length": 4},
    {"top_k": 6, "temperature": 1.5, "repetition_penalty": 1.3, "block_ngram_repeat": 2},
    {"beam_size": 2, "block_ngram_repeat": 3, "stop": lambda tokens: tokens[-2:] == [5, 7]},
]
MODELS = {"plain": {}, "window": VARIANTS["llama"] | {"sliding_window": 4}}


def model_of(architecture, **keys):
    model = random_model(architecture=architecture, vocabulary=12, **keys)
    if model.generator.bias is not None:
        model.generator.bias.data[END] -= 2  # Most outputs should last until others have joined.
    return model


def requests_for(model, count):
    random = np.random.default_rng(2)
    return [
        request_for(
            model,
            random.integers(4, 12, random.integers(1, 10)).tolist(),
            int(random.integers(7, 15)),
            seed=index,
            **SETTINGS[index % len(SETTINGS)],
        )
        for index in range(count)
    ]


def run(generator, deltas, steps):
    for _ in range(steps):
        for delta in generator.step():
            deltas[delta.request_id].append(delta)


def assert_as_alone(model, request, deltas):
    (alone,) = Generator(model).generate([request])
    assert [token for each in deltas for token in each.tokens] == alone.tokens
    assert [value for each in deltas for value in each.logprobs] == pytest.approx(alone.logprobs, abs=1e-9)
    assert [each.finish_reason for each in deltas] == [None] * (len(deltas) - 1) + [alone.finish_reason]
    found = deltas[-1].completion
    for ours, theirs in zip([found, *found.runners_up], [alone, *alone.runners_up], strict=True):
        assert (ours.tokens, ours.score) == (theirs.tokens, pytest.approx(theirs.score, abs=1e-9))


@pytest.mark.parametrize("keys", MODELS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_request_that_joins_midway_gets_what_it_gets_alone(architecture, keys):
    model = model_of(architecture, **MODELS[keys])
    generator, deltas, requests = Generator(model), defaultdict(list), {}
    for request in requests_for(model, 16):
        requests[generator.add(request)] = request
        run(generator, deltas, 1)
    run(generator, deltas, 15)
    assert not generator.has_requests
    for request_id, request in requests.items():
        assert_as_alone(model, request, deltas[request_id])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_abort_leaves_the_others_unchanged(architecture):
    model = model_of(architecture)
    generator, deltas = Generator(model), defaultdict(list)
    requests = {generator.add(each): each for each in requests_for(model, 12)}
    # One that has not started, the first of three with equal settings, a beam, and all three of another.
    for steps, aborted in ((0, [6]), (1, [0, 5]), (1, [3, 7, 11])):
        run(generator, deltas, steps)
        for request_id in aborted:
            generator.abort(request_id)
            del requests[request_id]
            assert not any(each.completion for each in deltas.pop(request_id, ()))
    run(generator, deltas, 15)
    generator.abort(1)  # It has finished.
    assert deltas.keys() == requests.keys()
    for request_id, request in requests.items():
        assert_as_alone(model, request, deltas[request_id])


def test_a_sample_depends_on_its_seed_and_not_on_its_place():
    model = model_of("transformer_lm")
    request = request_for(model, [4, 5], 9, temperature=3, min_length=9)
    first, other, again = Generator(model).generate(replace(request, seed=seed) for seed in (1, 2, 1))
    assert first.tokens == again.tokens != other.tokens


def test_the_cache_of_a_batch_that_never_empties_stays_small(monkeypatch):
    model, slots, attention = model_of("transformer_lm"), [], torch.nn.functional.scaled_dot_product_attention

    def recording(query, key, *others, **keys):
        slots.append(key.shape[-2])
        return attention(query, key, *others, **keys)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    generator = Generator(model)
    for _ in range(20):
        generator.add(request_for(model, [4, 5], 6, beam_size=1, min_length=6))
        run(generator, defaultdict(list), 3)
        assert generator.has_requests
    assert max(slots) <= 3 + 6  # One prompt and one output.


def test_misuse_is_refused():
    model = model_of("transformer")
    generator, request = Generator(model), request_for(model, [4], 3)
    for bad in (replace(request, prompt=[]), replace(request, source=None), request_for(model, [4], 0)):
        with pytest.raises(ValueError, match="a request needs"):
            generator.add(bad)
    assert generator.step() == []
    generator.add(request)
    with pytest.raises(RuntimeError, match="running"):
        generator.generate([request])


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_request_that_outgrows_longrope_s_short_table_follows_the_uncached_model(architecture, window):
    rope = LONGROPE["rope_config"] | {"original_max_position_embeddings": 7}
    model = model_of(
        architecture, **LONGROPE | {"rope_config": rope, "head_dim": 4, "sliding_window": window}
    )
    generator, deltas, requests = Generator(model), defaultdict(list), {}
    for number in range(12):
        ids, keys = (
            np.arange(4, 5 + number % 8).tolist(),
            [{"beam_size": 1}, {"beam_size": 3, "n_best": 3}, {"top_k": 5}],
        )
        request = request_for(model, ids, 10, seed=number, min_length=9, **keys[number % 3])
        requests[generator.add(request)] = request
        run(generator, deltas, number % 2)
    run(generator, deltas, 10)
    for request_id, request in requests.items():
        found = deltas[request_id][-1].completion
        assert len(found.tokens) > 8
        for each in (found, *found.runners_up):
            for place, (token, logprob) in enumerate(zip(each.tokens, each.logprobs, strict=True)):
                batch = Batch.of(
                    *[[[*request.prompt, *each.tokens[:place]]]] * 2, request.source and [request.source]
                )
                expected = model.lm_head.logits(model(batch))[-1].log_softmax(0)[token]
                assert logprob == pytest.approx(expected.item(), abs=1e-6)


@pytest.mark.parametrize("keys", [{}, MODELS["window"], VARIANTS["llama"] | {"attention_softcap": 2.0}])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("joins_at", [None, 3])
def test_samples_that_share_a_prompt_get_what_they_get_alone(architecture, keys, joins_at):
    """They end at different steps, and so do their groups. With `joins_at`, more join while they run."""
    model = model_of(architecture, **keys)
    generator, deltas, requests = Generator(model), defaultdict(list), {}
    prompts = [([4, 5, 6, 7, 8], 3, 4), ([9], 4, 3), ([5, 5, 7], 9, 4), ([6, 4], 5, 2)]
    for step in range(22):
        for settings in SETTINGS[1:3] if step in (0, joins_at) else []:
            for number in range(4):
                for ids, length in ((ids, length) for ids, length, samples in prompts if number < samples):
                    request = request_for(model, ids, length + number, seed=len(requests), **settings)
                    requests[generator.add(request)] = request
        run(generator, deltas, 1)
    for request_id, request in requests.items():
        assert_as_alone(model, request, deltas[request_id])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_samples_of_a_prompt_hold_its_keys_and_values_once(architecture):
    def held(samples):
        model = model_of(architecture)
        generator, request = Generator(model), request_for(model, [4, 5] * 100, 4, top_k=3, min_length=4)
        for seed in range(samples):
            generator.add(replace(request, seed=seed))
        run(generator, defaultdict(list), 1)
        return bytes_within(generator._running)

    assert held(8) < 1.5 * held(1)


def bytes_within(found):
    if isinstance(found, torch.Tensor):
        return found.nbytes
    if type(found).__module__.startswith(("trainkit.generation", "trainkit.models")):
        found = vars(found)
    parts = found.values() if isinstance(found, dict) else found if isinstance(found, list | tuple) else ()
    return sum(map(bytes_within, parts))


@pytest.mark.parametrize("keys", MODELS)
def test_what_prompts_begin_with_is_computed_once(keys):
    model, rows = model_of("transformer_lm", **MODELS[keys]), []
    prompts = [[4, 5, 6, 7, 8], [4, 5, 6, 9], [4, 5], [10, 5, 6]]
    requests = [request_for(model, each, 5, beam_size=1) for each in prompts]
    model.decoder.layers[0].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    generator, deltas = Generator(model), defaultdict(list)
    for each in requests:
        generator.add(each)
    run(generator, deltas, 5)
    assert rows[0] == len(
        {tuple(each.prompt[: end + 1]) for each in requests for end in range(len(each.prompt))}
    )
    for number, each in enumerate(requests):
        assert_as_alone(model, each, deltas[number])


@pytest.mark.parametrize("keys", MODELS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_groups_that_stay_apart_until_they_shrink_get_what_they_get_alone(architecture, keys, monkeypatch):
    monkeypatch.setattr("trainkit.generation.generator._MERGED_BELOW", 3)
    model = model_of(architecture, **MODELS[keys])
    generator, deltas, requests = Generator(model), defaultdict(list), {}
    for number, request in enumerate(requests_for(model, 32)):
        requests[generator.add(request)] = request
        run(generator, deltas, 3 * (number == 15))
    run(generator, deltas, 1)
    assert len(generator._running) > len(SETTINGS)
    run(generator, deltas, 15)
    for request_id, request in requests.items():
        assert_as_alone(model, request, deltas[request_id])


@pytest.mark.parametrize(
    ("keys", "beam_size", "most"), [("plain", 5, 200), ("window", 1, 4), ("window", 5, 20)]
)
def test_slots_that_no_hypothesis_sees_are_used_again(keys, beam_size, most):
    """Without that, a beam of 5 would have 300 by then."""
    model = model_of("transformer_lm", **MODELS[keys])
    generator = Generator(model)
    generator.add(request_for(model, [4, 5, 6, 7, 8, 9], 70, beam_size=beam_size, min_length=70))
    run(generator, defaultdict(list), 60)
    (cache,) = generator._running[0].cache.self_attention.values()
    assert cache._own_slots <= most


def test_no_slot_is_read_before_it_is_written(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *shape: like.new_full(shape, torch.nan))
    model = model_of("transformer_lm")
    completions = Generator(model).generate(requests_for(model, 12))
    assert np.isfinite([each.score for each in completions]).all()
