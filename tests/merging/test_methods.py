"""Each method against its formula, written out on whole arrays in fp64."""

from itertools import combinations

import numpy as np
import pytest
import torch
from numpy.linalg import norm

from tests.fake_cuda import fake_cuda
from trainkit.merging.methods import METHODS, Undefined, operands
from trainkit.merging.methods.operands import Operands

WEIGHTS = [0.5, 1.2, -0.3]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that these tensors, too, are cut into several parts and a shorter last one."""
    monkeypatch.setattr(operands, "CHUNK_VALUES", 100)


def drawn(count, shape=(13, 40), spread=0.3):
    random = np.random.default_rng(count)
    base, drift = random.normal(size=(2, *shape))
    models = [base + spread * (1 + each) * (random.normal(size=shape) + drift) for each in range(count)]
    return base.astype(np.float32).astype(float), np.float32(models).astype(float)


def merged(name, base, models, seeds=(1, 2, 3), device="cpu", **given):
    method = METHODS[name]
    values = {key: given.get(key, each.default) for key, each in method.parameters.items()}
    assert given.keys() <= values.keys()
    for key, value in values.items():
        if method.parameters[key].per_model and not isinstance(value, list):
            values[key] = [value] * len(models)
    tensors = [torch.tensor(each, dtype=torch.float32) for each in models]
    base = None if base is None else torch.tensor(base, dtype=torch.float32)
    return method(Operands(tensors, base, seeds, device=torch.device(device)), values).numpy()


def band(delta, density, gamma=0.0):
    kept = int(density * delta.size)
    skipped = min(int(gamma * delta.size), delta.size - kept)
    mask = np.zeros(delta.size)
    mask[np.argsort(-np.abs(delta).ravel(), kind="stable")[skipped : skipped + kept]] = 1
    return delta * mask.reshape(delta.shape)


def summed(base, deltas, weights, consensus=False, normalize=False, scale=1.0):
    weights = np.reshape(weights, (-1, *[1] * base.ndim))
    terms = weights * np.array(deltas)
    counted = np.sign(terms) == np.where(terms.sum(0) >= 0, 1, -1) if consensus else np.ones_like(terms)
    divisor = (weights * counted).sum(0) if normalize else 1
    return base + scale * (terms * counted).sum(0) / np.where(divisor == 0, 1, divisor)


def arc(one, other, t, axis=None):
    products = [(x * y).sum(axis, keepdims=True) for x, y in ((one, other), (one, one), (other, other))]
    angle = np.arccos(products[0] / np.sqrt(products[1] * products[2]))
    return (np.sin((1 - t) * angle) * one + np.sin(t * angle) * other) / np.sin(angle)


def mean_direction(tensors, weights):
    direction = sum(weight * each / norm(each) for weight, each in zip(weights, tensors, strict=True))
    return direction / norm(direction) * np.dot(weights, [norm(each) for each in tensors])


def karcher(models, rounds):
    units = [each / norm(each) for each in models]
    mean = sum(units) / norm(sum(units))
    for _ in range(rounds):
        angles = [np.arccos((mean * each).sum()) for each in units]
        step = np.mean(
            [a / np.sin(a) * (e - np.cos(a) * mean) for a, e in zip(angles, units, strict=True)], 0
        )
        mean = mean * np.cos(norm(step)) + step * np.sinc(norm(step) / np.pi)
    return mean * np.mean([norm(each) for each in models])


def stock(base, models, axis=None):
    units = [each / np.sqrt((each**2).sum(axis, keepdims=True)) for each in models - base]
    cosine = np.mean([(x * y).sum(axis, keepdims=True) for x, y in combinations(units, 2)], 0)
    t = len(models) * cosine / (1 + (len(models) - 1) * cosine)
    return t * models.mean(0) + (1 - t) * base


def sce(base, models, share):
    deltas = (models - base) * (band((models - base).var(0), share) != 0)
    energies = (deltas**2).reshape(len(models), -1).mean(1).reshape(-1, *[1] * base.ndim)
    counted = energies * (np.sign(deltas) == np.where(deltas.sum(0) >= 0, 1, -1)) / energies.sum()
    return base + (counted * deltas).sum(0) / np.maximum(counted.sum(0), 1e-6)


def fusion(base, model):
    ours, theirs = (np.exp(each) / np.exp(each).sum(-1, keepdims=True) + 1e-8 for each in (model, base))
    scores = np.abs(model - base) * (ours * np.log(ours / theirs)).sum(-1, keepdims=True)
    lower, median, upper = np.quantile(scores, [0.25, 0.5, 0.75], method="lower")
    return np.where(scores >= median + 1.5 * (upper - lower), model, base)


def ram(base, models, epsilon, r=0.0, alpha=0.0):
    active = np.abs(models - base) > epsilon
    count, total = active.sum(0), np.zeros_like(base)
    for own, delta in zip(active, models - base, strict=True):
        boost = 1 + r * min((own & (count > 1)).sum() / max((own & (count == 1)).sum(), 1), alpha)
        total += own * delta * np.where(count == 1, boost, 1)
    return base + total / np.maximum(count, 1)


def rescaled(delta, density):
    return band(delta, density) * np.abs(delta).sum() / np.abs(band(delta, density)).sum()


W, PAIR, SPLIT = {"weight": WEIGHTS}, {"weight": [1, 3]}, {"nuslerp_flatten": False}
# The method, how many models, whether it gets the base, its parameters, and the formula of base and models.
CASES = [
    ("linear", 3, False, W, lambda b, x: np.average(x, 0, WEIGHTS)),
    ("linear", 3, False, W | {"normalize": False}, lambda b, x: np.tensordot(WEIGHTS, x, 1)),
    ("passthrough", 1, False, {"scale": 0.5}, lambda b, x: x[0] / 2),
    ("slerp", 1, True, {"t": 0.3}, lambda b, x: arc(b, x[0], 0.3)),
    ("nuslerp", 2, False, PAIR, lambda b, x: arc(*x, 0.75)),
    ("nuslerp", 2, False, {"weight": 0}, lambda b, x: arc(*x, 0.5)),
    ("nuslerp", 2, True, PAIR, lambda b, x: b + arc(*(x - b), 0.75)),
    ("nuslerp", 2, True, PAIR | SPLIT, lambda b, x: b + arc(*(x - b), 0.75, -1)),
    ("nuslerp", 2, False, PAIR | SPLIT | {"nuslerp_row_wise": True}, lambda b, x: arc(*x, 0.75, 0)),
    ("multislerp", 3, False, W, lambda b, x: mean_direction(x, np.divide(WEIGHTS, sum(WEIGHTS)))),
    (
        "multislerp",
        3,
        True,
        W | {"normalize_weights": False},
        lambda b, x: b + mean_direction(x - b, WEIGHTS),
    ),
    ("karcher", 3, False, {"tol": 1e-7}, lambda b, x: karcher(x, 10)),
    ("karcher", 3, False, {"max_iter": 0}, lambda b, x: karcher(x, 0)),
    ("model_stock", 3, True, {}, stock),
    ("model_stock", 3, True, {"filter_wise": True}, lambda b, x: stock(b, x, -1)),
    ("sce", 3, True, {}, lambda b, x: sce(b, x, 1)),
    ("sce", 3, True, {"select_topk": 0.3}, lambda b, x: sce(b, x, 0.3)),
    ("nearswap", 1, True, {"t": 0.2}, lambda b, x: b + np.clip(x[0] - b, -0.2, 0.2)),
    ("arcee_fusion", 1, True, {}, lambda b, x: fusion(b, x[0])),
    ("ram", 3, True, {"epsilon": 0.5}, lambda b, x: ram(b, x, 0.5)),
    ("ramplus_tl", 3, True, {"epsilon": 0.9}, lambda b, x: ram(b, x, 0.9, 0.1, 0.2)),
    ("ramplus_tl", 3, True, {"epsilon": 0.9, "r": 0.5, "alpha": 9}, lambda b, x: ram(b, x, 0.9, 0.5, 9)),
    ("task_arithmetic", 3, True, W | {"lambda": 0.7}, lambda b, x: summed(b, x - b, WEIGHTS, scale=0.7)),
    ("task_arithmetic", 3, True, W | {"normalize": True}, lambda b, x: np.average(x, 0, WEIGHTS)),
    ("ties", 3, True, W, lambda b, x: summed(b, x - b, WEIGHTS, True, True)),
    (
        "ties",
        2,
        True,
        PAIR | {"density": [0.2, 0.7], "normalize": False, "rescale": True},
        lambda b, x: summed(b, [rescaled(x[0] - b, 0.2), rescaled(x[1] - b, 0.7)], [1, 3], True),
    ),
    (
        "breadcrumbs",
        3,
        True,
        W | {"density": 0.5, "gamma": [0, 0.1, 0.9]},
        lambda b, x: summed(b, [band(d, 0.5, g) for d, g in zip(x - b, (0, 0.1, 0.9), strict=True)], WEIGHTS),
    ),
    (
        "breadcrumbs_ties",
        3,
        True,
        W | {"density": 0.5},
        lambda b, x: summed(b, [band(each, 0.5, 0.01) for each in x - b], WEIGHTS, True),
    ),
    ("dare_linear", 3, True, W, lambda b, x: summed(b, x - b, WEIGHTS)),
    ("dare_ties", 3, True, W, lambda b, x: summed(b, x - b, WEIGHTS, True)),
    ("della", 3, True, W, lambda b, x: summed(b, x - b, WEIGHTS, True, True)),
    ("della_linear", 3, True, W, lambda b, x: summed(b, x - b, WEIGHTS)),
]
RANDOM = [name for name, method in METHODS.items() if method.is_random]


@pytest.mark.parametrize("name", METHODS)
def test_each_method_has_a_formula_here(name):
    assert name in {case[0] for case in CASES}


@pytest.mark.parametrize("shape", [(13, 40), (230,), (5, 6, 11)], ids=str)
@pytest.mark.parametrize(("name", "count", "has_base", "given", "formula"), CASES, ids=[c[0] for c in CASES])
def test_each_method_follows_its_formula(name, count, has_base, given, formula, shape):
    base, models = drawn(count, shape)
    found = merged(name, base if has_base else None, models, **given)
    np.testing.assert_allclose(found, formula(base, models), atol=1e-5, rtol=0)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("name", "count", "has_base", "given", "formula"), CASES, ids=[c[0] for c in CASES])
def test_a_gpu_gives_the_cpu_s_result(name, count, has_base, given, formula):
    base, models = drawn(count)
    given = given | ({"density": 0.5} if name in RANDOM else {})
    ours, theirs = (
        merged(name, base if has_base else None, models, device=device, **given)
        for device in (torch.accelerator.current_accelerator().type, "cpu")
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("name", "count", "has_base", "given", "formula"), CASES, ids=[c[0] for c in CASES])
def test_a_fake_gpus_larger_parts_give_the_cpu_s_result(name, count, has_base, given, formula, monkeypatch):
    monkeypatch.setattr(operands, "ACCELERATOR_CHUNKS", 4)
    base, models = drawn(count)
    given = given | ({"density": 0.5} if name in RANDOM else {})
    with fake_cuda() as gpu:
        ours = merged(name, base if has_base else None, models, device="cuda", **given)
    np.testing.assert_allclose(
        ours, merged(name, base if has_base else None, models, **given), atol=1e-6, rtol=0
    )
    assert {each.partition(" at ")[0] for each in gpu.waits} == {"a copy to the host"}


def test_a_gpu_waits_once_for_each_of_its_parts():
    models = [torch.full((300, 100), each, dtype=torch.bfloat16) for each in (1, 2)]
    with fake_cuda() as gpu:
        mean = Operands(models, dtype=torch.bfloat16, device=torch.device("cuda")).combined([0.5, 0.5])
    assert (mean == 1.5).all() and len(gpu.waits) == 3  # The CPU would take 300 parts.


@pytest.mark.parametrize("name", METHODS)
def test_a_tensor_that_no_model_changed_stays_as_it_is(name):
    method = METHODS[name]
    given = {key: 0.5 for key in ("weight", "t", "density", "select_topk") if key in method.parameters}
    for base in (drawn(1)[0], np.zeros(7), np.float64(2)):
        own = given | ({"density": 1} if base.size == 1 and "density" in given else {})
        models = [base] * int(min(method.models[1], 3))
        found = merged(name, None if method.base == "unused" else base, models, **own)
        np.testing.assert_allclose(found, base, atol=1e-6, rtol=1e-6)


def test_slerp_is_a_straight_line_between_nearly_parallel_tensors():
    base, (model,) = drawn(1, spread=0.01)
    np.testing.assert_allclose(merged("slerp", base, [2 * model], t=0.25), 0.75 * base + model / 2, atol=1e-6)


def test_opposite_models_give_a_finite_result_or_an_error():
    base, (model,) = drawn(1)
    np.testing.assert_allclose(merged("multislerp", None, [model, -model], weight=1), 0, atol=1e-6)
    np.testing.assert_array_equal(merged("model_stock", 0 * base, [model, -model]), 0)
    with pytest.raises(Undefined):
        merged("multislerp", None, [model, model, -model], weight=[1, 1, 2])


def test_sce_keeps_its_weights_however_small_the_differences():
    _, models = drawn(3)
    large, small = (merged("sce", 0 * models[0], scale * models) / scale for scale in (1, 2**-20))
    np.testing.assert_allclose(small, large, atol=1e-5)


@pytest.mark.parametrize("density", [0.01, 0.3, 0.5, 0.99])
def test_of_equal_magnitudes_exactly_the_earlier_ones_are_kept(density):
    delta = np.random.default_rng(0).choice([-3.0, -2, -1, 1, 2, 3], (13, 40))
    for name, gamma in (("ties", {}), ("breadcrumbs", {"gamma": 0.1})):
        found = merged(name, 0 * delta, [delta], weight=1, density=density, **gamma)
        np.testing.assert_array_equal(found, band(delta, density, **gamma))


def test_a_drawn_vote_goes_to_plus():
    found = merged("ties", np.zeros(3), [np.array([1.0, -2, 0]), np.array([-1.0, 2, -4])], weight=1)
    assert found.tolist() == [1, 2, -4]


@pytest.mark.parametrize("name", RANDOM)
def test_random_methods_keep_their_share_and_the_norm_and_repeat_from_a_seed(name):
    delta = np.random.default_rng(0).normal(size=(400, 50))
    first, again, other = (
        merged(name, 0 * delta, [delta], seeds=[seed], weight=1, density=0.3) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    kept = first != 0
    assert kept.mean() == pytest.approx(0.3, abs=0.01)
    assert np.abs(first).sum() == pytest.approx(np.abs(delta).sum(), rel=1e-5)
    assert np.ptp(first[kept] / delta[kept]) < 1e-5
    assert (kept & (other != 0)).mean() == pytest.approx(0.09, abs=0.02)
    assert len({each.tobytes() for each in kept}) == len(kept)
    by_rank = np.take_along_axis(kept, np.abs(delta).argsort(1), 1).mean(0)
    slope, start = np.polyfit(np.linspace(0, 1, 50), by_rank, 1)
    assert (start, slope) == pytest.approx((0.15, 0.3) if "della" in name else (0.3, 0), abs=0.03)


def test_without_rescaling_the_kept_values_are_unchanged():
    _, (delta,) = drawn(1)
    found = merged("dare_linear", 0 * delta, [delta], weight=1, density=0.5, rescale=False)
    np.testing.assert_array_equal(found[found != 0], delta[found != 0])
