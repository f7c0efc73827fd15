"""Training all weights of Llama 3.2 1B's shape on windows of 2,048 tokens."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch

from gpu_checks.cases import Bench, Case
from gpu_checks.corpora import Words
from gpu_checks.llamas import LLAMA_1B, TINY_TIED_LLAMA, Llama, in_transformers
from gpu_checks.runs import Keys
from gpu_checks.speed.plain_loop import SAME_UPDATE, causal_loss, plain_step
from gpu_checks.speed.workload import Figures, Peer, PeerStep, Workload, judge_speed

H100_FLOPS = 989e12
_LEAST_SHARE_OF_PEAK, _LEAST_SPEED = 0.45, 1.2
_WINDOWS = 256


def cases(bench: Bench) -> Iterator[Case]:
    variants = {
        "compiled": {"torch_compile": True},
        "compiled, not deterministic": {"torch_compile": True, "deterministic": False},
        "eager": {},
    }
    peer = Peer("transformers", _start_transformers, _judge_beside_peer, ("transformers",))
    warm, timed = bench.sized(gpu=(3, 8), cpu=(1, 1))
    return Workload("pretrain", _recipe, variants, warm, timed, _judge_share_of_peak, peer).cases(bench)


def _shape(bench: Bench) -> tuple[Llama, int]:
    return bench.sized(gpu=(LLAMA_1B, 2048), cpu=(TINY_TIED_LLAMA, 16))


def _recipe(bench: Bench) -> Keys:
    """Each line fills a window, with its start token. The peer is then compiled for one shape."""
    llama, window = _shape(bench)

    def write(folder: Path) -> None:
        Words(llama.vocabulary).write_lines(folder / "lines.txt", _WINDOWS, window - 1, window - 1)

    sizes = {"batch_size": 4, "micro_batches_per_step": bench.sized(gpu=4, cpu=2), "bucket_size": _WINDOWS}
    start = {"train_from": llama.folder(bench), "context_length": window, "num_workers": 0}
    return {
        "data": {"main": {"path_src": bench.once("windows", write) / "lines.txt"}},
        "chat_template": "none",
        "training": SAME_UPDATE | sizes | start | {"dropout": 0, "attention_dropout": 0},
    }


def _start_transformers(bench: Bench) -> PeerStep:
    model = in_transformers(bench, _shape(bench)[0], torch.float32)
    # On the CPU, making a whole model's kernels would take minutes.
    compiled = torch.compile(model, backend=bench.sized(gpu="inductor", cpu="eager"))
    return plain_step(bench, model, causal_loss(bench, compiled))


def _judge_share_of_peak(bench: Bench, ours: Figures) -> None:
    """Six FLOPs for each weight of a product, and twelve for each channel of an unmasked query-key pair."""
    llama, window = _shape(bench)
    _, *blocks = llama.shards()
    weights = sum(math.prod(shape) for block in blocks for shape in block.values() if len(shape) == 2)
    per_token = (
        6 * (weights + llama.vocabulary * llama.hidden) + 12 * llama.layers * llama.hidden * (window + 1) / 2
    )
    flops = per_token * ours.tokens_per_second
    bench.target(
        flops >= _LEAST_SHARE_OF_PEAK * H100_FLOPS,
        f"{flops / H100_FLOPS:.1%}, {flops / 1e12:.0f} TFLOP/s",
        f">= {_LEAST_SHARE_OF_PEAK:.0%}",
        of="of an H100's peak",
        flops_per_second=flops,
    )


def _judge_beside_peer(bench: Bench, ours: Figures, theirs: Figures) -> None:
    judge_speed(bench, ours, theirs, _LEAST_SPEED)
    loss, norm = ours.losses[0] - theirs.losses[0], ours.gradient_norms[0] / theirs.gradient_norms[0] - 1
    bench.check_errors({"loss": (abs(loss), 0.03), "gradient norm": (abs(norm), 0.05)}, of="same first step")
