"""`SequenceParallelism` on models that are not ours, against the same models on the whole sequence."""

import subprocess
import sys
import weakref
from copy import deepcopy
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import CheckpointError, checkpoint

from tests.marks import slow
from tests.ranks import free_port, on_ranks
from trainkit import SequenceParallelConfig, SequenceParallelism, UserError
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.sequence import tiles

PATTERNS = ("ring", "all_to_all", "hierarchical", "tree_reduce", "point_to_point")
STRATEGIES = ("equal_chunks", "attention_based", "complexity_based", "semantic_boundaries", "dynamic")
LENGTH, DOCUMENTS, WINDOW, BATCH, WIDTH = 29, [4, 13, 1, 11], 5, 2, 24


class Grouped(nn.Module):
    """12 heads share `key_heads`. The values are narrower than the keys if `value_width` says so."""

    def __init__(self, causal, key_heads=4, value_width=4, dropout=0.0):
        super().__init__()
        self.causal, self.key_heads, self.dropout = causal, key_heads, dropout
        self.query, self.key = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 4 * key_heads)
        self.value, self.out = nn.Linear(WIDTH, value_width * key_heads), nn.Linear(12 * value_width, WIDTH)

    def forward(self, hidden, mask=None):
        query, key, value = (
            layer(hidden).unflatten(2, (heads, -1)).transpose(1, 2)
            for layer, heads in ((self.query, 12), (self.key, self.key_heads), (self.value, self.key_heads))
        )
        causal = self.causal and mask is None
        attended = scaled_dot_product_attention(
            query, key, value, mask, self.dropout, causal, scale=0.7, enable_gqa=True
        )
        return self.out(attended.transpose(1, 2).flatten(2))


def joined(**options):
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    tiles.CPU_TILE = (6, 4)
    config = SequenceParallelConfig(overlap_size=WINDOW + 1, **options)
    return SequenceParallelism(config, distributed.get_rank(), distributed.get_world_size(), None)


def visible(causal, window=0, documents=(LENGTH,)):
    """By brute force, as [queries, keys]."""
    owners = [number for number, length in enumerate(documents) for _ in range(length)]
    return torch.tensor(
        [
            [
                owners[i] == owners[j] and (j <= i or not causal) and (abs(i - j) < window or not window)
                for j in range(LENGTH)
            ]
            for i in range(LENGTH)
        ]
    )


def assert_exact(split, model, whole_forward, mask=None):
    """The output, the input's gradient and every parameter's."""
    model, inputs = model.double(), torch.randn(BATCH, LENGTH, WIDTH, dtype=torch.float64, requires_grad=True)
    weights, twin, (chunk,) = torch.randn_like(inputs), deepcopy(model), split.local_chunks
    expected = whole_forward(twin, inputs)
    (expected * weights).sum().backward()
    own = inputs.detach()[:, chunk.positions].requires_grad_()
    output = split.forward_chunk(chunk.id, own, mask, attention=model)
    (output * weights[:, chunk.positions]).sum().backward()
    summed = split.synchronize_gradients({name: each.grad for name, each in model.named_parameters()})
    torch.testing.assert_close(
        [output, own.grad, summed],
        [
            expected[:, chunk.positions],
            inputs.grad[:, chunk.positions],
            {name: each.grad for name, each in twin.named_parameters()},
        ],
        atol=1e-9,
        rtol=0,
    )


def check_every_pair(key_heads):
    torch.manual_seed(0)
    for number, (pattern, strategy, causal) in enumerate(product(PATTERNS, STRATEGIES, (True, False))):
        split = joined(
            communication_pattern=pattern,
            splitting_strategy=strategy,
            attention_communication_opt=number % 3 > 0,
            memory_optimization=("medium", "high", "extreme", "none")[number // 2 % 4],
        )
        window = WINDOW if pattern == "point_to_point" else 0
        documents = DOCUMENTS if number % 4 < 2 else [LENGTH]
        split.split_sequence(LENGTH, documents=documents, causal=causal, window=window)
        mask, model = (
            visible(causal, window, documents),
            Grouped(causal, key_heads, value_width=3 + bool(number % 7)),
        )
        assert_exact(split, model, lambda twin, inputs, mask=mask: twin(inputs, mask))


@pytest.mark.parametrize(("size", "key_heads"), [(3, 3), slow(4, 2), slow(6, 6)])
def test_each_pattern_and_strategy_is_exact(size, key_heads):
    on_ranks(size, check_every_pair, key_heads)


def check_masks():
    torch.manual_seed(0)
    near, padding = visible(False, WINDOW), torch.arange(LENGTH) < torch.tensor([[LENGTH], [7]])
    scattered = (torch.rand(BATCH, 12, LENGTH, LENGTH) < 0.3) & near  # Some queries see nothing at all.
    biased = torch.randn(LENGTH, LENGTH, dtype=torch.float64).masked_fill(~near, -torch.inf)
    for pattern in PATTERNS:
        split = joined(communication_pattern=pattern, splitting_strategy="attention_based")
        split.split_sequence(LENGTH)
        for given, full in (
            (near, near),
            (scattered, scattered),
            (biased, biased),
            (padding.long(), padding[:, None, None]),
        ):
            if pattern != "point_to_point" or given.dtype != torch.int64:
                assert_exact(split, Grouped(False), lambda twin, inputs, full=full: twin(inputs, full), given)
        assert_exact(split, Grouped(True), lambda twin, inputs: twin(inputs, near.tril()), near)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 16, dropout=0.0, batch_first=True)
        stack = nn.TransformerEncoder(layer, 2)
        assert_exact(split, stack, lambda twin, inputs: twin(inputs, ~near), near)


def test_masks_are_honoured_in_our_layers_and_in_torch_s_transformer():
    on_ranks(4, check_masks)


def dropped_weights(pattern):
    """With one-hot values the output is the weights themselves, so it shows which ones were dropped."""
    split = joined(
        communication_pattern=pattern, splitting_strategy="attention_based", memory_optimization="high"
    )
    split.split_sequence(LENGTH, window=WINDOW)
    torch.manual_seed(0)
    query, key, weights = (torch.randn(1, 4, LENGTH, size, dtype=torch.float64) for size in (3, 3, LENGTH))
    value, (chunk,) = torch.eye(LENGTH, dtype=torch.float64).repeat(1, 4, 1, 1), split.local_chunks
    own = [each[:, :, chunk.positions].requires_grad_() for each in (query, key, value)]
    output = split.forward_chunk(
        chunk.id,
        own,
        attention=lambda parts: scaled_dot_product_attention(*parts, dropout_p=0.25, is_causal=True),
    )
    (output * weights[:, :, chunk.positions]).sum().backward()
    return chunk.positions, [output.detach(), *(each.grad for each in own)], (query, key, value, weights)


def dropped_in_each_pattern():
    return [dropped_weights(pattern) for pattern in PATTERNS]


def test_the_backward_pass_drops_what_the_forward_pass_dropped():
    for ranks in zip(*on_ranks(4, dropped_in_each_pattern), strict=True):
        order, (*inputs, weights) = torch.cat([each[0] for each in ranks]).argsort(), ranks[0][2]
        found = [torch.cat(parts, 2)[:, :, order] for parts in zip(*(each[1] for each in ranks), strict=True)]
        query, key, value = (each.requires_grad_() for each in inputs)
        kept, seen = found[0] != 0, visible(True, WINDOW)
        scores = (query @ key.mT / 3**0.5).masked_fill(~seen, -torch.inf)
        expected = (scores.softmax(-1) * kept / 0.75) @ value
        (expected * weights).sum().backward()
        torch.testing.assert_close(found, [expected, query.grad, key.grad, value.grad], atol=1e-9, rtol=0)
        assert kept[..., seen].double().mean() == pytest.approx(0.75, abs=0.07)
        assert len({tuple(head[seen].tolist()) for head in kept[0]}) == 4


def most_keys_at_once():
    """Own keys, and those of other ranks that are still in memory."""
    arrived, counts, send_recv = [], [], ActivationComm.send_recv

    def watched(line, sent, received, **options):
        arrived.extend(map(weakref.ref, received.values()))
        counts.append(sum(len(each()) for each in arrived if each() is not None))
        return send_recv(line, sent, received, **options)

    ActivationComm.send_recv, split = watched, joined()
    own = len(split.split_sequence(24)[split.rank].positions)
    split.forward_chunk(split.rank, torch.randn(1, own, WIDTH), attention=Grouped(False))
    return own + max(counts)


@pytest.mark.parametrize("size", [slow(2), 3])
def test_no_rank_of_a_ring_holds_all_keys(size):
    assert max(on_ranks(size, most_keys_at_once)) <= 18


def accumulated_over_micro_batches():
    found = {}
    for syncs in (True, False):
        split, gradient = joined(sync_gradients=syncs), torch.zeros(3)
        for number in range(3):
            gradient += split.rank + number
            split.synchronize_gradients(
                {"tied": gradient, "twin": gradient, "frozen": None}, last=number == 2
            )
        once = split.synchronize_gradients({"weight": torch.ones(1)})["weight"]
        found[syncs] = gradient.tolist(), once.item(), split.get_statistics()["bytes_sent"]
    split.config = SequenceParallelConfig()
    with pytest.raises(UserError, match="still holds an earlier sum"):
        split.synchronize_gradients({"tied": gradient.add_(1)})
    assert split.synchronize_gradients({"tied": gradient.zero_().add_(1)})["tied"].tolist() == [2] * 3
    with pytest.raises(UserError, match="different names or shapes"):
        joined().synchronize_gradients({f"weight {split.rank}": torch.ones(1)})
    split.split_sequence(8, documents=[2 + split.rank, 6 - split.rank])
    with pytest.raises(UserError, match="the ranks differ"):
        split.forward_chunk(split.rank, torch.randn(1, 4, WIDTH), attention=Grouped(True))
    return found


def test_gradients_are_summed_after_each_micro_batch_or_left_to_the_caller():
    assert (
        on_ranks(2, accumulated_over_micro_batches) == [{True: ([9] * 3, 2, 40), False: ([9] * 3, 1, 12)}] * 2
    )


def statistics_after_a_pass():
    split = joined()
    split.split_sequence(8, causal=False)
    split.forward_chunk(split.rank, torch.randn(1, 4, WIDTH), attention=Grouped(True))
    for size in (10, 70, 30):
        split.update_memory_usage(1, size)
    return split.get_statistics()


def test_statistics():
    statistics, _ = on_ranks(2, statistics_after_a_pass)
    assert statistics.pop("seconds_computing") > 0 and statistics.pop("seconds_exchanging") > 0
    assert statistics == {
        "chunks": 2,
        "tokens": [4, 4],
        "attention_pairs": [1 + 2 + 3 + 4, 5 + 6 + 7 + 8],
        "token_imbalance": 0,
        "pair_imbalance": 16 / 18,
        "bytes_sent": 2 * 4 * 16 * 4,
        "memory": {0: {"current_bytes": 0, "peak_bytes": 0}, 1: {"current_bytes": 30, "peak_bytes": 70}},
    }


def test_chunks_are_planned_without_a_process_group():
    config = SequenceParallelConfig(communication_pattern="point_to_point", overlap_size=2)
    split = SequenceParallelism(config, 1, 3, None)
    assert split.local_chunks == [] and split.config is config
    chunks = split.split_sequence(10, causal=False)
    assert [(each.id, each.rank, each.positions.tolist(), each.overlap.tolist()) for each in chunks] == [
        (0, 0, [0, 1, 2, 3], [4, 5]),
        (1, 1, [4, 5, 6], [2, 3, 7, 8]),
        (2, 2, [7, 8, 9], [5, 6]),
    ]
    assert split.local_chunks == [chunks[1]] == [split.get_chunk(1)]
    assert split.get_chunk(3) is split.get_chunk(-1) is None
    with pytest.raises(UserError, match=r"3,334 of 10,000 tokens.*sequence_parallel_size of 5"):
        split.split_sequence(10000)
    with pytest.raises(UserError, match="belongs to rank 0"):
        split.forward_chunk(0, None)


def causally(hidden, mask):
    return nn.MultiheadAttention(WIDTH, 2, batch_first=True)(
        hidden, hidden, hidden, attn_mask=mask, is_causal=True
    )[0]


def test_plain_causal_masks_and_finite_ones_that_leave_a_key_are_taken():
    split, hidden = SequenceParallelism(SequenceParallelConfig(), 0, 1), torch.randn(1, 9, WIDTH)
    split.split_sequence(9)
    future, padding = (
        nn.Transformer.generate_square_subsequent_mask(9),
        torch.tensor([[0.0] * 6 + [-1e9] * 3]),
    )
    torch.manual_seed(0)
    found = split.forward_chunk(0, hidden, padding, attention=lambda own: causally(own, future))
    torch.manual_seed(0)
    torch.testing.assert_close(found, causally(hidden, future + padding))


def test_a_checkpoint_around_a_chunk_is_refused_once_the_split_has_changed():
    split = SequenceParallelism(SequenceParallelConfig(), 0, 1, attention=Grouped(True))

    def loss(documents):
        split.split_sequence(9, documents=documents)
        return checkpoint(split.forward_chunk, 0, torch.randn(1, 9, WIDTH), use_reentrant=False).sum()

    (loss([4, 5]) + loss([4, 5])).backward()
    with pytest.raises(UserError, match="changed the split"):
        (loss([4, 5]) + loss([5, 4])).backward()


NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
def test_the_tiles_of_an_accelerator_agree_with_torch_s_attention(monkeypatch, device):
    monkeypatch.setattr(tiles, "_can_fuse", lambda *_: False)
    monkeypatch.setattr(tiles, "CPU_TILE", (6, 4))
    monkeypatch.setattr(tiles, "ACCELERATOR_TILE", (6, 4))
    split = SequenceParallelism(SequenceParallelConfig(), 0, 1)
    split.split_sequence(LENGTH, documents=DOCUMENTS)
    with torch.device(device):
        mask = visible(True, 0, DOCUMENTS)
        assert_exact(split, Grouped(True), lambda twin, inputs: twin(inputs, mask))


def check_compiled():
    torch.manual_seed(0)
    split, model = joined(), Grouped(True)
    split.split_sequence(LENGTH)
    model.compile(backend="aot_eager")
    model(torch.randn(1, 5, WIDTH))
    assert_exact(split, model, lambda twin, inputs: twin.forward(inputs))


@pytest.mark.slow
def test_a_compiled_layer_is_exact():
    on_ranks(2, check_compiled)


@pytest.mark.parametrize(
    ("pattern", "layer", "mask", "message"),
    [
        ("ring", None, None, "no layer to run"),
        ("ring", nn.Linear(WIDTH, WIDTH), None, "this rank's tokens alone"),
        ("ring", lambda hidden: Grouped(False)(hidden, torch.ones(9, 9)), None, "own mask"),
        ("ring", lambda hidden: Grouped(False)(hidden[:, :4]), None, "self-attention over this chunk"),
        ("ring", Grouped(False), torch.ones(BATCH, 4).bool(), "whole sequence"),
        ("ring", Grouped(False), torch.ones(BATCH, 9), r"mask\.bool"),
        ("ring", Grouped(False), torch.zeros(9, 9, requires_grad=True), "no gradient"),
        ("ring", Grouped(True), torch.tensor([[-1e9] + [0.0] * 8]), "large finite number"),
        (
            "ring",
            lambda hidden: checkpoint(Grouped(True), hidden.requires_grad_(), use_reentrant=True),
            None,
            "of its own",
        ),
        ("ring", lambda hidden: causally(hidden, torch.rand(9, 9)), None, "more than causal"),
        ("point_to_point", Grouped(True), None, "overlap_size"),
        ("point_to_point", Grouped(False), torch.ones(9, 9).tril().triu(-3).bool(), "overlap_size"),
    ],
)
def test_what_would_be_wrong_is_refused(pattern, layer, mask, message):
    config = SequenceParallelConfig(communication_pattern=pattern, overlap_size=2)
    split = SequenceParallelism(config, 0, 1, None, attention=layer)
    split.split_sequence(9)
    with pytest.raises(UserError, match=message):
        split.forward_chunk(0, torch.randn(BATCH, 9, WIDTH), mask)


def test_a_layer_that_recomputes_outside_the_split_fails_loudly():
    split, layer = SequenceParallelism(SequenceParallelConfig(), 0, 1), Grouped(True)
    split.split_sequence(9)
    output = split.forward_chunk(
        0, torch.randn(1, 9, WIDTH), attention=lambda x: checkpoint(layer, x, use_reentrant=False)
    )
    with pytest.raises(CheckpointError):
        output.sum().backward()


@pytest.mark.slow
def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples" / "sequence_parallel.py"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    ]
    shown = subprocess.run([*launcher, example], check=True, capture_output=True, text=True).stdout
    assert float(shown.split()[1]) < 0.1
