"""Split attention through CUDA's fused kernels: on one GPU, on fake tensors, and emulated on the CPU."""

from contextlib import contextmanager, nullcontext
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from torch import distributed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.parallel.cuda_attention import emulated
from tests.ranks import on_ranks
from trainkit import SequenceParallelConfig, SequenceParallelism
from trainkit.comm import Meter
from trainkit.kernels.device import deterministic_kernels
from trainkit.kernels.dropout import Dropout
from trainkit.parallel.sequence import cuda, tiles
from trainkit.parallel.sequence.partition import KeyRanges, Work, split
from trainkit.parallel.sequence.tiles import AttentionOptions, Tiles, empty_result, split_result

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
HEADS, SCALE = 4, 0.3


def visible(key_ranges):
    """From the lengths alone, as [queries, keys]."""
    key_lengths = key_ranges.lengths if key_ranges.key_lengths is None else key_ranges.key_lengths
    rows, columns = (np.repeat(np.arange(len(each)), each) for each in (key_ranges.lengths, key_lengths))
    behind = np.arange(len(rows))[:, None] - np.arange(len(columns))
    near = (abs(behind) < (key_ranges.window or np.inf)) & ((behind >= 0) | (not key_ranges.causal))
    return torch.from_numpy((rows[:, None] == columns) & near)


def plain_attention(query, key, value, gradient, bias):
    """The output and the three gradients in fp64. All are [tokens, batch, heads, width]."""
    query, key, value = inputs = [each.detach().double().requires_grad_() for each in (query, key, value)]
    key, value = (each.repeat_interleave(query.shape[2] // each.shape[2], 2) for each in (key, value))
    scores = torch.einsum("qbhw,kbhw->bhqk", query, key) * SCALE + bias
    is_blind = scores.isneginf().all(-1, keepdim=True)
    output = torch.einsum("bhqk,kbhw->qbhw", scores.masked_fill(is_blind, 0).softmax(-1) * ~is_blind, value)
    return [output.detach(), *torch.autograd.grad(output, inputs, gradient.double())]


def assert_near(found, expected):
    for own, exact in zip(found, expected, strict=True):
        assert (own.double() - exact).abs().max() <= TOLERANCES[found[0].dtype] * exact.abs().max()


def test_flash_s_calls_cover_each_visible_pair_once():
    random = np.random.default_rng(0)
    for trial in range(300):
        lengths, key_lengths = random.integers(1, 12, (2, random.integers(1, 5)))
        key_ranges = [
            KeyRanges(lengths, True),
            KeyRanges(lengths),
            KeyRanges(lengths, key_lengths=key_lengths),
        ][trial % 3]
        whole = visible(key_ranges).numpy()
        queries, keys = (np.flatnonzero(random.random(size) < random.random() * 1.3) for size in whole.shape)
        counts = np.zeros((len(queries), len(keys)), int)
        for call in cuda.flash_calls(key_ranges, queries, keys, torch.device("cpu")):
            rows, columns = torch.arange(len(queries))[call.rows], torch.arange(len(keys))[call.columns]
            assert (rows.diff() > 0).all() and (columns.diff() > 0).all()
            bounds = (pairwise(side.bounds.tolist()) for side in (call.queries, call.keys))
            for (top, bottom), (left, right) in zip(*bounds, strict=True):
                shape = bottom - top, right - left
                seen = np.tri(*shape, shape[1] - shape[0] if call.causal else shape[1], dtype=int)
                counts[np.ix_(rows[top:bottom].numpy(), columns[left:right].numpy())] += seen
        assert np.array_equal(counts, whole[np.ix_(queries, keys)])


def test_the_number_of_flash_s_calls_does_not_grow_with_the_sequences():
    key_ranges = KeyRanges(np.random.default_rng(0).integers(1, 60, 100), causal=True)
    shares = split(Work(key_ranges, 1), 4, SequenceParallelConfig(splitting_strategy="attention_based"))
    for queries, keys in product(shares, shares):
        assert len(list(cuda.flash_calls(key_ranges, queries, keys, torch.device("cpu")))) <= 2


# The type, the widths of keys and values, the key heads, what is seen, and the kernel that a Hopper takes.
CASES = [
    (torch.bfloat16, (64, 64), 2, "causal", "flash"),
    (torch.float16, (128, 128), 4, "causal", "flash"),
    (torch.float16, (8, 8), 1, "all", "flash"),
    (torch.float16, (16, 16), 2, "cross", "flash"),
    (torch.float32, (64, 64), 2, "causal", "efficient"),
    (torch.float32, (8, 8), 4, "cross", "efficient"),
    (torch.float16, (12, 5), 2, "causal", "efficient"),
    (torch.bfloat16, (16, 16), 2, "window", "efficient"),
    (torch.float16, (16, 16), 1, "mask", "efficient"),
    (torch.float32, (16, 16), 2, "lowest", "efficient"),
]
each_case = pytest.mark.parametrize(("dtype", "widths", "key_heads", "kind", "kernel"), CASES)


def problem(dtype, widths, key_heads, kind, device, size=1):
    """The rules, and query, key, value and the output's gradient."""
    lengths = np.array([4 * size, 23 * size, 1, 11 * size + 1])
    key_lengths = lengths[::-1] + 2 if kind == "cross" else None
    key_ranges = KeyRanges(lengths, kind in ("causal", "window"), 5 * size * (kind == "window"), key_lengths)
    queries, keys, mask = len(key_ranges.first), int(key_ranges.stop[-1]), None
    if kind == "mask":  # Some queries see nothing at all.
        mask = torch.rand(2, HEADS, queries, keys, device=device) < 0.3
    if kind == "lowest":  # As `transformers` hides keys. Here it hides all of a query's on some ranks.
        is_hidden = ~torch.eye(keys, dtype=torch.bool) & (torch.rand(queries, keys) < 0.8)
        mask = (is_hidden * torch.finfo(dtype).min)[None, None]
    shapes = (queries, HEADS, 0), (keys, key_heads, 0), (keys, key_heads, 1), (queries, HEADS, 1)
    tensors = [
        torch.randn(rows, 2, heads, widths[at], dtype=dtype, device=device) for rows, heads, at in shapes
    ]
    return AttentionOptions(key_ranges, SCALE, Dropout(), True, Meter(), mask), tensors


def in_turn(rules, query, key, value, gradient, checked=nullcontext):
    """What three ranks of a ring compute, on one device."""
    config = SequenceParallelConfig(splitting_strategy="attention_based", max_sequence_length_per_device=9999)
    key_ranges, pairs = rules.key_ranges, torch.cat([key, value], -1)
    key_sight = key_ranges if key_ranges.key_lengths is None else KeyRanges(key_ranges.key_lengths)
    query_shares, key_shares = (split(Work(each, 1), 3, config) for each in (key_ranges, key_sight))
    output, for_query, for_pairs = (torch.zeros_like(each) for each in (gradient, query, pairs.float()))
    for queries in query_shares:
        rows = torch.tensor(queries).to(query.device)
        visits = [(Tiles(rules, queries, keys), torch.tensor(keys).to(query.device)) for keys in key_shares]
        own, result = query[rows], empty_result(query[rows], pairs)
        for visit, columns in visits:
            with checked():
                visit.attend(own, pairs[columns], result)
        outcome, own_gradient = (
            (gradient[rows], *split_result(result, query.dtype)),
            torch.zeros_like(own.float()),
        )
        for visit, columns in visits:
            with checked():
                for_pairs[columns] += visit.backward(own, pairs[columns], outcome, own_gradient)
        output[rows], for_query[rows] = outcome[1], own_gradient.to(query.dtype)
    return [output, for_query, *for_pairs.split([key.shape[-1], value.shape[-1]], -1)]


def expected_of(rules, tensors):
    device = tensors[0].device
    bias = visible(rules.key_ranges).to(device).double().log()
    if rules.mask is not None:
        mask = rules.mask.to(device).double()
        bias = bias + (mask.log() if rules.mask.dtype == torch.bool else mask)
    return plain_attention(*tensors, bias)


@each_case
def test_emulated_kernels_give_plain_attention(monkeypatch, dtype, widths, key_heads, kind, kernel):
    torch.manual_seed(0)
    monkeypatch.setattr(tiles, "CPU_TILE", (6, 4))
    rules, tensors = problem(dtype, widths, key_heads, kind, "cpu")
    with emulated() as calls:
        found = in_turn(rules, *tensors)
    assert calls.keys() == {kernel, f"{kernel} backward"}
    assert_near(found, expected_of(rules, tensors))


@pytest.mark.parametrize(
    ("capability", "dtype", "changes", "kernels"),
    [
        ((7, 5), torch.float16, {}, {"efficient"}),
        ((7, 5), torch.bfloat16, {}, set()),
        ((9, 0), torch.float64, {}, set()),
        ((9, 0), torch.bfloat16, {"allows_flash": False}, {"efficient"}),
        ((9, 0), torch.bfloat16, {"dropout": Dropout(attention_rate=0.1)}, set()),
    ],
)
def test_a_kernel_is_taken_only_where_it_can_be(capability, dtype, changes, kernels):
    rules, tensors = problem(dtype, (8, 8), 2, "causal", "cpu")
    with emulated(capability) as calls:
        in_turn(AttentionOptions(**vars(rules) | changes), *tensors)
    assert {each.split()[0] for each in calls} == kernels


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@NEEDS_GPU
@each_case
@pytest.mark.parametrize("size", [1, 40])
def test_on_a_gpu_the_kernels_give_plain_attention_repeatably_and_never_wait(
    monkeypatch, dtype, widths, key_heads, kind, kernel, size
):
    torch.manual_seed(0)
    monkeypatch.setattr(tiles, "ACCELERATOR_TILE", (300, 170))
    rules, tensors = problem(dtype, widths, key_heads, kind, "cuda", size)
    with deterministic_kernels(tensors[0].device):
        found, again = (in_turn(rules, *tensors, never_waiting) for _ in range(2))
    assert_near(found, expected_of(rules, tensors))
    assert all(map(torch.equal, found, again))


class Operators(TorchDispatchMode):
    """Notes their names, and refuses copies from the host that would wait for the device."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten._to_copy.default and args[0].is_cuda != result.is_cuda:
            assert args[0].is_cpu and kwargs.get("non_blocking")
        return result


@each_case
def test_on_fake_cuda_tensors_the_calls_fit_torch_s_own_shapes(
    monkeypatch, dtype, widths, key_heads, kind, kernel
):
    device = "cuda" if torch.backends.cuda.is_built() else "cpu"
    if device == "cpu":  # A build without CUDA has the same shape functions.
        monkeypatch.setattr(tiles, "_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (9, 0))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    operators = Operators()
    with FakeTensorMode(allow_non_fake_inputs=True):
        rules, tensors = problem(dtype, widths, key_heads, kind, device)
        found = in_turn(rules, *tensors, lambda: operators)
    assert [each.shape for each in found] == [each.shape for each in (tensors[3], *tensors[:3])]
    assert sum(f"_{kernel}_attention" in name for name in operators.names) == 2  # One for each pass.
    assert not operators.names & {"bmm", "_local_scalar_dense", "nonzero"}


def check_patterns():
    torch.manual_seed(0)
    distributed.init_process_group("gloo")
    patterns = ("ring", "all_to_all", "hierarchical", "tree_reduce", "point_to_point")
    for pattern, dtype in product(patterns, (torch.float16, torch.float32)):
        rules, tensors = problem(
            dtype, (8, 8), 2, "window" if pattern == "point_to_point" else "causal", "cpu"
        )
        config = SequenceParallelConfig(
            communication_pattern=pattern, splitting_strategy="attention_based", overlap_size=6
        )
        ranks = SequenceParallelism(config, distributed.get_rank(), distributed.get_world_size())
        key_ranges = rules.key_ranges
        own = ranks.split_sequence(
            len(key_ranges.first), documents=key_ranges.lengths, window=key_ranges.window
        )[ranks.rank]
        *inputs, gradient = (each[own.positions].permute(1, 2, 0, 3).requires_grad_() for each in tensors)

        def attention(parts):
            return torch.nn.functional.scaled_dot_product_attention(
                *parts, is_causal=True, scale=SCALE, enable_gqa=True
            )

        with emulated() as calls:
            output = ranks.forward_chunk(own.id, inputs, attention=attention)
            found = [output, *torch.autograd.grad(output, inputs, gradient)]
        assert ("flash" if dtype == torch.float16 and not key_ranges.window else "efficient") in calls
        expected = [each[own.positions].permute(1, 2, 0, 3) for each in expected_of(rules, tensors)]
        assert_near(found, expected)


def test_each_pattern_gives_plain_attention_through_emulated_kernels():
    on_ranks(4, check_patterns)
