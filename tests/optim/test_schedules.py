import math

import pytest

from trainkit.config.sections.optimizer import SCHEDULES, OptimizerConfig
from trainkit.optim.schedules import LearningRate, value_at

W, T, D = 10, 50, 64


def stair(t):
    return 0.7 ** math.floor(max(t - 20 + 7, 0) / 7)


def noam(t):
    return D**-0.5 * min(t**-0.5, t * W**-1.5)


def late(t):
    """The last step takes the rate from half a step before the end, where it is still above 0."""
    return min(t, T - 0.5)


FORMULAS = {
    "none": stair,
    "noam": noam,
    "noamwd": lambda t: noam(t) * stair(t),
    "rsqrt": lambda t: 1 / math.sqrt(max(t, W)),
    "cosine": lambda t: t / W if t < W else (1 + math.cos(math.pi * (late(t) - W) / (T - W))) / 2,
    "linear": lambda t: t / W if t < W else (T - late(t)) / (T - W),
    "wsd": lambda t: t / W if t < W else 1 if t <= 35 else (T - late(t)) / 15,
}


def rates(method, **keys):
    stairs = {"learning_rate_decay": 0.7, "start_decay_steps": 20, "decay_steps": 7}
    defaults = {"learning_rate": 2.0, "warmup_steps": W, "cooldown_ratio": 0.3, **stairs}
    rate = LearningRate(OptimizerConfig(decay_method=method, **defaults | keys), D, T)
    return [rate(t) for t in range(1, T + 1)]


@pytest.mark.parametrize("method", SCHEDULES)
def test_each_schedule_equals_its_formula(method):
    expected = pytest.approx([2.0 * FORMULAS[method](t) for t in range(1, T + 1)], rel=1e-12, abs=1e-15)
    assert rates(method) == expected
    assert rates(method, warmup_steps=4000, warmup_ratio=W / T) == expected


@pytest.mark.parametrize("warmup", [0, T, T + 5])
@pytest.mark.parametrize("method", SCHEDULES)
def test_each_schedule_is_defined_for_any_warm_up(method, warmup):
    found = rates(method, warmup_steps=warmup)
    assert all(0 <= rate <= 2 for rate in found)
    assert found[0] > 0


def test_the_floor_holds_after_the_warm_up():
    plain, floored = rates("linear"), rates("linear", min_learning_rate=0.5)
    assert floored == plain[: W - 1] + [max(rate, 0.5) for rate in plain[W - 1 :]]
    assert floored[-1] == 0.5


def test_an_entry_holds_for_the_steps_after_its_start():
    assert "".join(value_at(t, "abc", [0, 2, 5]) for t in range(1, 8)) == "aabbbcc"
