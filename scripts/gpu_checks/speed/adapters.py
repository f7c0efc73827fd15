"""LoRA and QLoRA on Llama 3.1 8B's shape, with chats of 200 to 2,000 tokens."""

from collections.abc import Iterator
from pathlib import Path

import torch

from gpu_checks.cases import Bench, Case
from gpu_checks.corpora import Words
from gpu_checks.llamas import LLAMA_8B, TINY_LLAMA, Llama, in_transformers
from gpu_checks.runs import Keys
from gpu_checks.small_recipes import QLORA
from gpu_checks.speed.plain_loop import SAME_UPDATE, causal_loss, plain_step
from gpu_checks.speed.workload import GIB, Figures, Peer, PeerStep, Workload, judge_speed

_RANK, _ALPHA, _CHATS = 16, 32, 128
_LEAST_SPEED, _MOST_SHARE_OF_MEMORY, _MOST_QLORA_GIB = 1.8, 0.5, 10


def lora_cases(bench: Bench) -> Iterator[Case]:
    variants = {
        "eager": {},
        "not deterministic": {"deterministic": False},
        "compiled": {"torch_compile": True},
    }
    peer = Peer("PEFT", _start_peft, _judge_beside_peft, ("transformers", "peft"))
    return Workload("lora", _recipe, variants, *_steps(bench), peer=peer).cases(bench)


def qlora_cases(bench: Bench) -> Iterator[Case]:
    """Unless it is given a limit, a run spends the memory that is free on speed."""
    limit = f"{_MOST_QLORA_GIB}GiB"
    variants = {f"limit of {limit}": QLORA | {"memory_limit": limit}, "no limit": QLORA}
    return Workload("qlora", _recipe, variants, *_steps(bench), _judge_qlora).cases(bench)


def _steps(bench: Bench) -> tuple[int, int]:
    return bench.sized(gpu=(2, 8), cpu=(1, 1))


def _llama(bench: Bench) -> Llama:
    return bench.sized(gpu=LLAMA_8B, cpu=TINY_LLAMA)


def _recipe(bench: Bench) -> Keys:
    """A micro-batch of twice the tokens would take PEFT past 80 GB, by estimate."""
    llama, (shortest, longest, tokens) = _llama(bench), bench.sized(gpu=(200, 2000, 4096), cpu=(8, 24, 48))

    def write(folder: Path) -> None:
        Words(llama.vocabulary).write_chats(folder / "chats.jsonl", _CHATS, shortest, longest)

    sizes = {
        "batch_type": "tokens",
        "batch_size": tokens,
        "micro_batches_per_step": 2,
    }
    start = {"train_from": llama.folder(bench), "context_length": longest, "bucket_size": _CHATS}
    return {
        "extends": "lora",
        "data": {"main": {"path": bench.once("chats", write) / "chats.jsonl"}},
        "training": SAME_UPDATE | sizes | start | {"lora_rank": _RANK, "lora_alpha": _ALPHA},
    }


def _start_peft(bench: Bench) -> PeerStep:
    import peft

    config = peft.LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules="all-linear")
    model = peft.get_peft_model(in_transformers(bench, _llama(bench), torch.bfloat16), config)
    return plain_step(bench, model, causal_loss(bench, model))


def _judge_beside_peft(bench: Bench, ours: Figures, theirs: Figures) -> None:
    judge_speed(bench, ours, theirs, _LEAST_SPEED)
    share, most = ours.peak_bytes / theirs.peak_bytes, _MOST_SHARE_OF_MEMORY
    bench.target(share <= most, f"{share:.2f}x", f"<= {most}x", of="trainkit's memory", ratio=share)
    # An adapter adds nothing at first, however it was drawn.
    bench.check_errors({"loss": (abs(ours.losses[0] - theirs.losses[0]), 0.03)}, of="same first step")


def _judge_qlora(bench: Bench, ours: Figures) -> None:
    peak = ours.peak_bytes / GIB
    bench.target(peak < _MOST_QLORA_GIB, f"{peak:.2f} GiB", f"< {_MOST_QLORA_GIB} GiB", of="peak")
