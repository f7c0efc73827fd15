"""Each optimizer against torch's or bitsandbytes' own, on a plain model."""

from copy import deepcopy

import pytest
import torch
from torch import nn, optim

from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.errors import UserError
from trainkit.kernels.quantized import bitsandbytes
from trainkit.optim.optimizer import Optimizer, state_bytes

KEYS = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-3, "weight_decay": 0.3}
ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}
THEIRS = {
    "adagrad": lambda groups: optim.Adagrad(groups, initial_accumulator_value=0.2),
    "adadelta": optim.Adadelta,
    "adafactor": optim.Adafactor,
    "sparseadam": lambda groups: optim.Adam(groups, **ADAM),
    "adamw8bit": lambda groups: bitsandbytes().optim.AdamW8bit(groups, **ADAM),
    "pagedadamw8bit": lambda groups: bitsandbytes().optim.PagedAdamW8bit(groups, **ADAM),
    "pagedadamw32bit": lambda groups: bitsandbytes().optim.PagedAdamW32bit(groups, **ADAM),
}
RATES = (0.05, 0.02, 0.0, 0.03, 0.01)


class Plain(nn.Module):
    """The matrices are large enough for 8 bits, and end in the middle of a block."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embeddings, self.output = nn.Embedding(90, 50), nn.Linear(50, 90)

    def learn(self, step):
        """Leaves gradients. Each step reads a few rows, some of them twice."""
        self.zero_grad()
        ids = torch.randint(30, (12,), generator=torch.Generator().manual_seed(step))
        nn.functional.cross_entropy(self.output(self.embeddings(ids)).float(), ids).backward()


def config_of(name):
    return OptimizerConfig(optim=name, adagrad_accumulator_init=0.2, **KEYS)


def train_ours(model, optimizer, steps):
    for step in steps:
        model.learn(step)
        optimizer.step(RATES[step])


def their_optimizers(name, model):
    matrices = [model.output.weight] + [model.embeddings.weight] * (name != "sparseadam")
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": [model.output.bias], "weight_decay": 0}]
    if name != "sparseadam":
        return [THEIRS[name](groups)]
    model.embeddings.sparse = True
    return [THEIRS[name](groups), optim.SparseAdam([model.embeddings.weight], **ADAM)]


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", THEIRS)
def test_updates_equal_the_library_s_own(name):
    ours, theirs = Plain(), Plain()
    train_ours(ours, Optimizer(dict(ours.named_parameters()), config_of(name)), range(5))
    optimizers = their_optimizers(name, theirs)
    for step, rate in enumerate(RATES):
        theirs.learn(step)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)
    assert not ours.output.weight.equal(Plain().output.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", THEIRS)
def test_filling_the_state_restores_it_and_its_size_is_foretold(name, dtype):
    first = Plain().to(dtype)
    optimizer = Optimizer(dict(first.named_parameters()), config_of(name))
    train_ours(first, optimizer, range(2))
    second = deepcopy(first)
    restored = Optimizer(dict(second.named_parameters()), config_of(name))
    for key, tensor in restored.state().items():
        tensor.copy_(optimizer.state()[key])
    train_ours(first, optimizer, range(2, 5))
    train_ours(second, restored, range(2, 5))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert sum(each.nbytes for each in optimizer.state().values() if each.ndim) == sum(
        state_bytes(config_of(name), each.shape, each.itemsize) for each in first.parameters()
    )


@pytest.mark.parametrize("name", THEIRS)
def test_16_bit_weights_with_their_compensation_follow_fp32_ones(name):
    narrow = Plain().half()
    wide = deepcopy(narrow).float()
    ours, theirs = (Optimizer(dict(each.named_parameters()), config_of(name)) for each in (narrow, wide))
    for step, rate in enumerate(RATES):
        narrow.learn(step)
        for own, other in zip(narrow.parameters(), wide.parameters(), strict=True):
            other.grad = own.grad.float()
        for optimizer in (ours, theirs):
            optimizer.step(rate, gradient_scale=0.5)
    for key, weight in narrow.named_parameters():
        exact = weight.float() + ours.state()[f"{key}.compensation"]
        torch.testing.assert_close(exact, wide.get_parameter(key), atol=3e-5, rtol=0)


def test_sparseadam_on_runs_of_rows_equals_it_on_the_table():
    whole, config = Plain(), config_of("sparseadam")
    # The third is never read, and the last has no rows.
    parts = [each.detach().clone() for each in whole.embeddings.weight.split([3, 27, 60, 0])]
    optimizers = [
        Optimizer({"embeddings.weight": each}, config) for each in (whole.embeddings.weight, *parts)
    ]
    for step, rate in enumerate(RATES):
        whole.learn(step)
        for part, gradient in zip(parts, whole.embeddings.weight.grad.split([3, 27, 60, 0]), strict=True):
            part.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step(rate)
    assert torch.cat(parts).equal(whole.embeddings.weight)
    assert parts[2].equal(Plain().embeddings.weight[30:])
    assert [each.state()["embeddings.weight.step"].item() for each in optimizers] == [5] * 5


@pytest.mark.parametrize("name", ["sgd", "adam", *THEIRS])
def test_a_wholly_frozen_stage_has_nothing_to_step(name):
    optimizer = Optimizer({}, config_of(name))
    optimizer.step(0.1, gradient_scale=0.5)
    assert (optimizer.state(), optimizer.gradient_norm()) == ({}, 0)


def test_paging_on_the_cpu_is_a_stated_fallback(caplog):
    Optimizer(dict(Plain().named_parameters()), config_of("pagedadamw32bit"))
    assert "makes the same updates without paging" in caplog.text


def test_a_device_without_a_kernel_is_refused(monkeypatch):
    def missing(*_, **__):
        raise NotImplementedError("no kernel for this backend")

    monkeypatch.setattr(bitsandbytes().functional, "optimizer_update_8bit_blockwise", missing)
    with pytest.raises(UserError, match=r"adamw8bit, but bitsandbytes .* cannot run it on cpu; .* adamw"):
        Optimizer(dict(Plain().named_parameters()), config_of("adamw8bit"))


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", *THEIRS])
def test_exactly_the_keys_that_change_nothing_get_a_notice(name):
    def trained(**keys):
        model = Plain()
        train_ours(
            model, Optimizer(dict(model.named_parameters()), OptimizerConfig(optim=name, **keys)), [0, 1]
        )
        return model.output.weight

    keys, plain = KEYS | {"adagrad_accumulator_init": 0.2}, trained()
    noticed = {each.key for each in OptimizerConfig(optim=name, learning_rate=0.1, **keys).warnings()}
    assert noticed == {key for key, value in keys.items() if trained(**{key: value}).equal(plain)}
