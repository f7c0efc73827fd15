"""Training transformer-base on sentences of 5 to 60 tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import trainkit
from gpu_checks.cases import Bench, Case
from gpu_checks.corpora import Words, write_tokenizer
from gpu_checks.runs import Keys
from gpu_checks.speed.plain_loop import SAME_UPDATE, is_real, padded, plain_step
from gpu_checks.speed.workload import Peer, PeerStep, Workload, judge_speed
from trainkit.records import IGNORED

_DROPOUT, _SMOOTHING, _LEAST_SPEED = 0.1, 0.1, 2


@dataclass(frozen=True)
class _Sizes:
    layers: int
    hidden: int
    heads: int
    feed_forward: int
    vocabulary: int
    longest: int
    batch_tokens: int
    pairs: int


def _sizes(bench: Bench) -> _Sizes:
    return bench.sized(
        gpu=_Sizes(6, 512, 8, 2048, 32_000, 60, 16_384, 32_000), cpu=_Sizes(1, 32, 2, 64, 96, 12, 48, 64)
    )


def cases(bench: Bench) -> Iterator[Case]:
    """Attention dropout rules out fused attention, so the fast paths are set beside a run without it."""
    fused = {"attention_dropout": 0}
    variants = {
        "eager": {},
        "not deterministic": {"deterministic": False},
        "no attention dropout": fused,
        "the same, padded attention": fused | {"self_attn_backend": "pytorch"},
        "the same, compiled": fused | {"torch_compile": True},
        "the same, tf32": fused | {"compute_dtype": "fp32", "allow_tf32": True},
        "the same, fp32": fused | {"compute_dtype": "fp32"},
    }
    peer = Peer("nn.Transformer", _start_peer, partial(judge_speed, least=_LEAST_SPEED))
    return Workload("translate", _recipe, variants, *bench.sized(gpu=(10, 30), cpu=(1, 1)), peer=peer).cases(
        bench
    )


def _recipe(bench: Bench) -> Keys:
    sizes = _sizes(bench)

    def write(folder: Path) -> None:
        write_tokenizer(folder, sizes.vocabulary)
        Words(sizes.vocabulary).write_pairs(folder, sizes.pairs, 5, sizes.longest)

    data = bench.once("pairs", write)
    batches = {
        "batch_type": "tokens",
        "batch_size": sizes.batch_tokens,
        "bucket_size": sizes.pairs,
        "num_workers": 0,
    }
    noise = {"dropout": _DROPOUT, "attention_dropout": _DROPOUT, "label_smoothing": _SMOOTHING}
    return {
        "extends": "transformer-base",
        "data": {"main": {"path_src": data / "src.txt", "path_tgt": data / "tgt.txt"}},
        "transforms": ["huggingface_tokenize"],
        "transforms_configs": {"huggingface_tokenize": {"path": data}},
        "model": {
            "layers": sizes.layers,
            "hidden_size": sizes.hidden,
            "heads": sizes.heads,
            "transformer_ff": sizes.feed_forward,
        },
        "training": SAME_UPDATE | batches | noise,
    }


class _Translator(nn.Module):
    """Pre-norm, with no biases and one table for both sides and the output, like `transformer-base`."""

    def __init__(self, sizes: _Sizes) -> None:
        super().__init__()
        self.table = nn.Embedding(sizes.vocabulary, sizes.hidden)
        nn.init.xavier_uniform_(self.table.weight)
        self.positions = nn.Buffer(_sinusoids(sizes.longest + 2, sizes.hidden))
        shape = sizes.hidden, sizes.heads, sizes.layers, sizes.layers, sizes.feed_forward
        self.core = nn.Transformer(*shape, _DROPOUT, batch_first=True, norm_first=True, bias=False)

    def forward(self, source: Tensor, is_padding: Tensor, target: Tensor) -> Tensor:
        """A target's padding comes last, so the causal mask hides it."""
        hidden = self.core(
            self._embedded(source),
            self._embedded(target),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device),
            src_key_padding_mask=is_padding,
            memory_key_padding_mask=is_padding,
            tgt_is_causal=True,
        )
        return functional.linear(hidden, self.table.weight)

    def _embedded(self, ids: Tensor) -> Tensor:
        scaled = self.table(ids) * self.table.embedding_dim**0.5
        return functional.dropout(scaled + self.positions[: ids.shape[1]], _DROPOUT)


def _sinusoids(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def _start_peer(bench: Bench) -> PeerStep:
    model = _Translator(_sizes(bench)).to(bench.device)

    def summed_loss(batch: trainkit.Batch) -> Tensor:
        sources, targets = batch.source_lengths, batch.target_lengths
        logits = model(
            padded(bench, batch.source, sources),
            ~is_real(bench, sources),
            padded(bench, batch.inputs, targets),
        )
        labels = padded(bench, batch.labels, targets, IGNORED).flatten()
        return functional.cross_entropy(
            logits.flatten(0, 1), labels, reduction="sum", label_smoothing=_SMOOTHING
        )

    return plain_step(bench, model, summed_loss)
