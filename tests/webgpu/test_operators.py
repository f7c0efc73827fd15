"""torch's operators on WebGPU, against the CPU's, on odd, empty and strided tensors."""

import math

import pytest
import torch
from torch.nn import functional

from tests.marks import slow
from tests.webgpu.support import Draw, assert_as_on_cpu, webgpu
from trainkit.errors import UserError

SEEDS = [0, *map(slow, range(1, 8))]

UNARY = {
    "signs": lambda x: (-x, x.abs(), x.sign(), x.relu(), x.clone().relu_()),
    "rounding": lambda x: [each(4 * x) for each in (torch.floor, torch.ceil, torch.round, torch.trunc)],
    "roots": lambda x: [each(x * x + 0.1) for each in (torch.sqrt, torch.rsqrt, torch.reciprocal)],
    "powers": lambda x: (x**2, x**3, (x * x + 0.5) ** -1.3, 3.0**x, (x * x + 1) ** x),
    "exponentials": lambda x: (x.exp(), x.expm1(), (x * x + 0.01).log(), (x * x).log1p(), x.erf()),
    "waves": lambda x: (x.sin(), x.cos(), x.tanh(), x.sigmoid()),
    "gelu": lambda x: (functional.gelu(x), functional.gelu(x, approximate="tanh"), functional.silu(x)),
    "decomposed": lambda x: (functional.softplus(x), functional.logsigmoid(x), functional.leaky_relu(x)),
    "entropy": lambda x: torch.special.entr(x.abs() + 0.01),
    "clamp": lambda x: (x.clamp(-0.5, 0.7), x.clamp(min=0.1), x.clamp(max=0.1)),
    "fill": lambda x: (x.masked_fill(x > 0.3, -2), x.clone().fill_(3), x.clone().zero_()),
    "shapes": lambda x: (
        x.flip(0),
        functional.pad(x, (1, 2)),
        torch.cat([x, 2 * x], -1),
        torch.stack([x, x]),
    ),
}
BINARY = {
    "arithmetic": lambda x, y: (x + y, x.sub(y, alpha=3), x * y, x / (y * y + 1), 2 - x, x.clone().mul_(y)),
    "fused": lambda x, y: (x.addcmul(x, y, value=2), x.addcdiv(x, y * y + 1), x.lerp(y, 0.8), x.lerp(y, x)),
    "choices": lambda x, y: (x.maximum(y), x.minimum(y), x.where(x > y, y), x.logaddexp(y)),
    "comparisons": lambda x, y: (x == y, x != y, x < y, x <= y, x >= y, x > 0, (x > 0) & ~(y > 0)),
}
REDUCTIONS = {
    "sums": lambda x, at: (x.sum(at), x.sum(), x.mean(at, True), (x > 0).sum(at), x.cumsum(at)),
    "histogram": lambda x, _: x.detach().round().histc(3, -1, 1),
    "truths": lambda x, at: ((x > 1).any(at), (x > -1).all(at), (x > 2).any(), (x > -2).all()),
    "norms": lambda x, at: (x.norm(dim=at), x.norm(), x.norm(1, at)),
    "softmax": lambda x, at: (x.softmax(at), x.log_softmax(at)),
    "sort": lambda x, at: (x.round().sort(dim=at, stable=True), x.sort(dim=at, descending=True, stable=True)),
}
EXTREMES = {
    "values": lambda x, at: (x.amax(at), x.amin(at, True), x.max(), x.detach().aminmax(), x.logsumexp(at)),
    "places": lambda x, at: (x.round().argmax(at), x.argmin(), x.max(at), (3 * x).long().argmax(at, True)),
    "topk": lambda x, at: (
        x.topk(min(3, x.shape[at]), at),
        x.topk(1, at, largest=False),
        x.median(at),
        x.median(),
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_functions_of_one_tensor(seed):
    for name, function in UNARY.items():
        draw = Draw(f"{name} {seed}")
        assert_as_on_cpu(function, draw.floats(*draw.shape()))


@pytest.mark.parametrize("seed", SEEDS)
def test_functions_of_two_tensors_that_broadcast(seed):
    for name, function in BINARY.items():
        draw = Draw(f"{name} {seed}")
        assert_as_on_cpu(function, first := draw.floats(*draw.shape()), draw.like(first))


@pytest.mark.parametrize("seed", SEEDS)
def test_reductions(seed):
    for name, function in (REDUCTIONS | EXTREMES).items():
        draw = Draw(f"{name} {seed}")
        shape = draw.shape(least=int(name in EXTREMES))
        assert_as_on_cpu(function, draw.floats(*shape), draw.randrange(-1, len(shape)), tolerance=2e-4)


@pytest.mark.slow
def test_reductions_of_rows_that_take_several_passes():
    values = Draw(0).floats(3, 70_001)
    for function in (REDUCTIONS | EXTREMES).values():
        assert_as_on_cpu(function, values, 1, backward=False, tolerance=1e-3)


def test_empty_tensors():
    empty = torch.empty(3, 0, 2)
    for function in UNARY.values():
        assert_as_on_cpu(function, empty)
    for function in BINARY.values():
        assert_as_on_cpu(function, empty, torch.ones(2))
    for function in REDUCTIONS.values():
        assert_as_on_cpu(function, empty, 1)
    for shapes in ([(0, 3), (3, 2)], [(3, 0), (0, 2)], [(0, 3, 1), (0, 1, 2)]):
        assert_as_on_cpu(torch.matmul, *map(torch.ones, shapes))
    assert_as_on_cpu(functional.embedding, torch.zeros(0).long(), torch.ones(4, 3))


def test_nan_and_infinity_pass_as_on_the_cpu():
    values = torch.tensor(
        [[math.nan, 1, -math.inf], [math.inf, 0, -0.0], [-math.inf, -200, 200], [-2, 50, 1e-9]]
    )

    def functions(x):
        each = (
            x.exp(),
            x.log(),
            x.tanh(),
            x.sigmoid(),
            x.erf(),
            x.relu(),
            x.sin(),
            x.log1p(),
            x.expm1(),
            x**1.5,
        )
        tests = x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(), x == x, x < 1, x.bool()
        return (
            each,
            tests,
            x.amax(1),
            x.argmax(1),
            x.sort(stable=True),
            x.log_softmax(1),
            x.logsumexp(1),
            x.norm(),
        )

    assert_as_on_cpu(functions, values, backward=False)


def test_rotary_angles_of_any_size_keep_their_digits():
    angles = torch.logspace(-3, 30, 4001) * torch.tensor([[1], [-1]])
    assert_as_on_cpu(lambda x: (x.sin(), x.cos()), angles, backward=False, tolerance=2e-7)


@pytest.mark.parametrize("seed", SEEDS)
def test_integers_have_all_64_bits(seed):
    draw = Draw(seed)
    first, second = (draw.integers(-(2**62), 2**62, 9, 33) >> draw.integers(0, 62, 9, 33) for _ in range(2))

    def functions(a, b, count):
        divided = a // b, a % b, a.div(b, rounding_mode="trunc")
        bits = a ^ b, a & 2**40 - 1, ~a, a << count, a >> count, a >> 33
        others = a < b, a.maximum(b), a.abs(), a.sum(1), a.amax(0), a.sort(stable=True), a.float()
        return (
            a + b,
            a - 2**50,
            a * b,
            divided,
            bits,
            others,
            torch.arange(2**40, 7, -(2**37), device=a.device),
        )

    assert_as_on_cpu(functions, first, second | 1, draw.integers(0, 64, 9, 33))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "int16", "int8", "uint8", "bool"])
def test_narrow_types_round_alike_and_leave_their_neighbours_alone(dtype):
    draw, dtype = Draw(0), getattr(torch, dtype)
    values = draw.floats(37, 33) * (10.0 ** draw.integers(-9, 7, 37, 33) if dtype.is_floating_point else 20)
    values = values.abs() if dtype == torch.uint8 else values

    def function(x):
        narrow = x.to(dtype)
        narrow[1::3, 1::2] = narrow[0, 1]
        return narrow, narrow.float(), narrow[3, 1:4], narrow[5, 5]

    assert_as_on_cpu(function, values, backward=False, tolerance=0)
    on_device = torch.ones(11, dtype=dtype, device=webgpu())
    on_device[1:6] = torch.zeros(5, dtype=dtype)
    assert on_device.tolist() == [1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1]


def _products(left, right, bias):
    added = bias.expand(len(left[0]), -1).clone().addmm_(left[0], right[0], alpha=0.5, beta=2)
    return left @ right, functional.linear(left[0], right[0].T, bias), added, left[0] @ right[0].sum(1)


@pytest.mark.parametrize("seed", SEEDS)
def test_matrix_products(seed):
    draw = Draw(seed)
    batch, (rows, depth, columns) = draw.randint(1, 3), draw.shape(3, least=1)
    inputs = draw.floats(batch, rows, depth), draw.floats(batch, depth, columns), draw.floats(columns)
    assert_as_on_cpu(_products, *inputs, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(3, 70_001, 2), slow((131, 2100, 70))])
def test_a_deep_product_is_summed_in_parts(shape):
    draw, (rows, depth, columns) = Draw(0), shape
    inputs = draw.floats(columns), draw.floats(rows, depth) / depth**0.5, draw.floats(depth, columns)
    assert_as_on_cpu(torch.addmm, *inputs, backward=False)


def _indexed(table, rows, columns, distinct):
    updates, grid = table[: len(distinct)] * 2, columns.expand(len(table), table.shape[1], -1)
    written = table.clone()
    written[distinct, :, 0] = updates[:, :, 0]
    return (
        functional.embedding(rows, table[:, 0], padding_idx=0),
        table.index_select(2, columns),
        table[rows - len(table)],
        table[rows[:, None], :, columns],
        table[:, :, columns],
        table[table > 0.5],
        table.gather(2, grid),
        table.scatter(0, distinct[:, None, None].expand_as(updates), updates),
        table.index_copy(0, distinct, updates),
        table.index_fill(0, distinct, -1),
        table.index_add(0, rows, table[rows], alpha=2),
        table.tril(1) + table.triu(-1),
        written,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_indexing(seed):
    draw = Draw(seed)
    table = draw.floats(*draw.shape(3, least=1))
    rows, columns = (draw.integers(0, table.shape[each], draw.size(least=int(seed == 0))) for each in (0, 2))
    distinct = torch.tensor(draw.sample(range(len(table)), draw.randint(1, len(table))))
    assert_as_on_cpu(_indexed, table, rows, columns, distinct, tolerance=2e-4)


def test_an_embeddings_gradient_has_the_cpus_bits_however_often_a_token_occurs():
    draw = Draw(0)
    ids = draw.integers(0, 40, 70_000).clamp(max=3)
    assert_as_on_cpu(functional.embedding, ids, draw.floats(5, 2), tolerance=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_binary_search(seed):
    draw = Draw(seed)
    ordered, values = draw.floats(3, draw.size()).round().sort().values, draw.floats(3, draw.size()).round()

    def function(ordered, values):
        ordered, values = ordered.contiguous(), values.contiguous()
        return torch.searchsorted(ordered, values, right=True), torch.searchsorted(
            ordered[0].long(), values.long()
        )

    assert_as_on_cpu(function, ordered, values, backward=False)


def test_a_running_sum_never_moves_at_a_zero():
    weights = Draw(0).floats(5, 3000).relu()
    steps = weights.to(webgpu()).cumsum(1).cpu().diff()
    assert not steps[weights[:, 1:] == 0].any()


@pytest.mark.parametrize("seed", SEEDS)
def test_layer_norm(seed):
    draw = Draw(seed)
    shape = [*draw.shape(draw.randint(1, 2)), draw.size(least=5)]
    inputs = draw.floats(*shape), draw.floats(shape[-1]), draw.floats(shape[-1])
    assert_as_on_cpu(lambda x, *rest: functional.layer_norm(x, x.shape[-1:], *rest), *inputs, tolerance=2e-4)


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_fused_adam(kind):
    def function(weights, gradients):
        weights = weights.contiguous()
        optimizer = getattr(torch.optim, kind)([weights], 0.01, (0.8, 0.999), weight_decay=0.1, fused=True)
        for gradient in gradients:
            weights.grad = gradient.contiguous()
            optimizer.step()
        return weights, optimizer.state[weights]

    draw = Draw(0)
    assert_as_on_cpu(function, draw.floats(7, 13), draw.floats(9, 7, 13), backward=False, tolerance=1e-6)


@pytest.mark.small_bindings
def test_a_tensor_may_exceed_one_binding():
    draw = Draw(0)
    table, ids = torch.randn(131, 37, generator=draw.generator), draw.integers(0, 131, 29)

    def function(table, ids):
        logits = functional.embedding(ids, table) @ table.T
        return logits.log_softmax(1), table.bfloat16()[40:].float().sum(0), table.long().mul_(3), table[100]

    assert len(table.to(webgpu()).untyped_storage().block.pages) == 5
    assert_as_on_cpu(function, table, ids, tolerance=1e-4)
    with pytest.raises(UserError, match=r"take \d+ bindings, and this WebGPU adapter has \d+"):
        torch.zeros(2**21, device=webgpu()).sum()


def test_an_operator_that_is_missing_is_named():
    values = torch.ones(3, 3, device=webgpu())
    with pytest.raises(UserError, match="the webgpu device has no operator aten::linalg_cholesky"):
        torch.linalg.cholesky(values)
    with pytest.raises(UserError, match="no operator aten::convolution"):
        functional.conv1d(values[None], values[None])
    with pytest.raises(UserError, match=r"no tensors of torch\.float64"):
        values.double()


def test_a_tensor_left_on_the_cpu_is_an_error_as_on_cuda():
    values = torch.ones(3, 3, device=webgpu())
    for function in (torch.add, torch.matmul, lambda *both: torch.cat(both)):
        with pytest.raises(RuntimeError, match="same device"):
            function(values, torch.ones(3, 3))
    assert (values * torch.tensor(2.0)).sum().item() == 18


def test_an_index_out_of_range_is_an_error_at_the_next_download():
    table = torch.ones(3, 2, device=webgpu())
    for index in (3, -1, 2**32):
        with pytest.raises(IndexError, match="out of range"):
            functional.embedding(torch.tensor([index], device=table.device), table).cpu()
    assert table.sum().item() == 6
