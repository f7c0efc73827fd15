from types import SimpleNamespace

import pytest
import torch
from torch import nn

from trainkit.checkpoint.state import TrainingState
from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.optim import factories
from trainkit.optim import optimizer as optimizer_module
from trainkit.optim.optimizer import Optimizer, WeightAverage
from trainkit.optim.schedules import GROWTH_INTERVAL, LossScale


def by_formula(name, weight, gradients, rate, decay):
    mean = square = 0
    for t, gradient in enumerate(gradients, start=1):
        if name == "adamw":
            weight = weight * (1 - rate * decay)
        else:
            gradient = gradient + decay * weight
        mean, square = 0.8 * mean + 0.2 * gradient, 0.9 * square + 0.1 * gradient**2
        adam_step = mean / (1 - 0.8**t) / ((square / (1 - 0.9**t)).sqrt() + 0.01)
        weight = weight - rate * (gradient if name == "sgd" else adam_step)
    return weight


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_updates_follow_the_formulas_and_spare_vectors_the_decay(name):
    torch.manual_seed(0)
    first = {"matrix": torch.randn(4, 3), "vector": torch.randn(4)}
    gradients = {key: [torch.randn_like(each) for _ in range(5)] for key, each in first.items()}
    parameters = {key: nn.Parameter(each.clone()) for key, each in first.items()}
    config = OptimizerConfig(optim=name, adam_beta1=0.8, adam_beta2=0.9, adam_eps=0.01, weight_decay=0.3)
    optimizer = Optimizer(parameters, config)
    for step in range(5):
        for key, parameter in parameters.items():
            parameter.grad = 4 * gradients[key][step]
        optimizer.step(0.1, gradient_scale=0.25)
    for key, decay in (("matrix", 0.3), ("vector", 0.0)):
        torch.testing.assert_close(
            parameters[key].data, by_formula(name, first[key], gradients[key], 0.1, decay)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_updates_too_small_for_16_bits_add_up(name, dtype):
    weight = nn.Parameter(torch.ones(2, 2, dtype=dtype))
    optimizer = Optimizer({"weight": weight}, OptimizerConfig(optim=name))
    for step in range(1, 401):
        weight.grad = torch.ones_like(weight)
        optimizer.step(1e-5)
        if step == 100:
            exact = weight.float() + optimizer.state()["weight.compensation"]
            assert (1 - exact).mean().item() == pytest.approx(1e-3, rel=0.2)
    assert weight.dtype == dtype
    assert (weight < 1).all()


def test_the_average_follows_its_formula_and_leaves_the_weights_alone():
    weight = nn.Parameter(torch.zeros(1))
    average, expected = WeightAverage({"weight": weight}, decay=0.2, every=3), 0.0
    for step in range(1, 61):
        weight.data.fill_(step)
        average.update(step)
        if step % 3 == 0:
            share = max(0.2, 9 / (step + 10))
            expected = (1 - share) * expected + share * step
    assert average.tensors["weight"].item() == pytest.approx(expected)
    assert weight.item() == 60


def test_an_average_that_is_off_keeps_no_copy():
    assert WeightAverage({"weight": nn.Parameter(torch.ones(1))}, decay=0, every=1).tensors == {}


def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_calm():
    scale = LossScale(8.0, steady_steps=5).after(overflowed=True)
    assert scale == LossScale(4.0, 0)
    for _ in range(GROWTH_INTERVAL):
        assert scale.value == 4
        scale = scale.after(overflowed=False)
    assert scale == LossScale(8.0, 0)


def test_the_norm_of_a_large_gradient_is_exact():
    weight = nn.Parameter(torch.empty(8000, 2048))
    weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    norm = Optimizer({"weight": weight}, OptimizerConfig()).gradient_norm()
    assert norm == pytest.approx(weight.grad.double().norm().item(), rel=2e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sgd", "adamw", "adagrad", "adadelta", "adafactor"])
def test_16_bit_weights_are_updated_in_bounded_rounds_as_if_one_by_one(monkeypatch, name, dtype):
    torch.manual_seed(0)
    monkeypatch.setattr(factories, "CPU_ROUND", 100)
    shapes = [(5, 7), (7,), (8, 7), (30, 9), (3,), (4, 4), (9,)]
    weights = {str(at): nn.Parameter(torch.randn(shape).to(dtype)) for at, shape in enumerate(shapes)}
    config = OptimizerConfig(optim=name, weight_decay=0.1)
    wide = {key: nn.Parameter(each.detach().float()) for key, each in weights.items()}
    together, alone = Optimizer(weights, config), {key: Optimizer({key: wide[key]}, config) for key in wide}
    widened, (rule,) = [], together._factories
    rule.optimizer.register_step_pre_hook(
        lambda *_: widened.append(sum(each.numel() for each in together._stepped.values()))
    )
    for scale in (1.0, 0.3, 0.7):
        for key in list(weights)[:-1]:
            weights[key].grad = torch.randn_like(weights[key])
            wide[key].grad = weights[key].grad.float()
            alone[key].step(0.01, scale)
        together.step(0.01, scale)
        for key, exact in wide.items():
            rounded = exact.detach().to(dtype)
            rest = (exact.detach() - rounded).bfloat16()
            assert torch.equal(weights[key], rounded)
            assert torch.equal(together.state()[f"{key}.compensation"], rest)
            exact.data = rounded.float() + rest
    assert widened == [35 + 7 + 56, 270, 3 + 16] * 3


@pytest.fixture(params=["as on the CPU", "as on an accelerator"])
def either_norm(request, monkeypatch):
    if request.param == "as on an accelerator":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)


def test_norms_are_wide_and_in_order(either_norm):
    torch.manual_seed(0)
    kinds = [
        (torch.float16, 40),
        (torch.float32, 3),
        (torch.bfloat16, 0),
        (torch.float16, 9),
        (torch.float64, 1),
    ]
    tensors = [(1e4 * torch.randn(rows, 5)).to(dtype) for dtype, rows in kinds]
    assert optimizer_module.l2_norms(tensors) == pytest.approx(
        [each.double().norm().item() for each in tensors], rel=1e-6
    )


@pytest.mark.parametrize(
    ("value", "is_finite"), [(1, True), (3e38, True), (torch.inf, False), (torch.nan, False)]
)
def test_one_weight_decides_whether_all_are_finite(either_norm, value, is_finite):
    weights = {"a": torch.ones(3), "b": torch.tensor([[1.0, value]]), "empty shard": torch.ones(0, 2)}
    state = TrainingState(None, SimpleNamespace(trained=weights), None, None, {})
    assert state.weights_are_finite() is is_finite
