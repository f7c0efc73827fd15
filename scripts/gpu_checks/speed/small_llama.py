"""A Llama of 12.5 million parameters in fp32: on the CPU, on CUDA if there is that, and on the device."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from gpu_checks.cases import Bench, Case, Skipped
from gpu_checks.corpora import Words
from gpu_checks.llamas import TINY_TIED_LLAMA, Llama
from gpu_checks.runs import Keys, unsaved, write_recipe
from gpu_checks.speed.clock import seconds_of
from gpu_checks.speed.plain_loop import SAME_UPDATE

_LEAST_SHARE_OF_CUDA = 1 / 3
_WINDOWS = 8


def cases(bench: Bench) -> Iterator[Case]:
    """torch takes one accelerator in a process, so each has its own."""
    for device in dict.fromkeys(["cpu", "cuda", bench.device]):
        yield Case(
            f"small llama on {device}", partial(_time, device=device), seconds=200, alone=device != "cpu"
        )


def _recipe(bench: Bench) -> Keys:
    llama, window = bench.sized(
        gpu=(Llama(6, 384, 6, 2, 1024, 8000, is_tied=True), 512), cpu=(TINY_TIED_LLAMA, 16)
    )

    def write(folder: Path) -> None:
        Words(llama.vocabulary).write_lines(folder / "lines.txt", 32 * _WINDOWS, window - 1, window - 1)

    sizes = {"batch_size": _WINDOWS, "micro_batches_per_step": 1, "context_length": window, "num_workers": 0}
    plain = {"compute_dtype": "fp32", "dropout": 0, "attention_dropout": 0, "train_steps": 1000}
    return {
        "data": {"main": {"path_src": bench.once("small-windows", write) / "lines.txt"}},
        "chat_template": "none",
        "report_every": 1000,
        "training": SAME_UPDATE | sizes | plain | {"train_from": llama.folder(bench, "fp32")},
    }


def _time(bench: Bench, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise Skipped("needs a CUDA device")
    with unsaved(write_recipe(bench.folder, _recipe(bench), device)) as trainer:
        batches, tokens = trainer.batches(), list[int]()

        def take(count: int) -> None:
            for _ in range(count):
                step = next(batches)
                trainer.step(step)
                tokens.append(sum(len(each.inputs) for each in step))

        take(2)
        seconds = seconds_of(bench, partial(take, bench.sized(gpu=8, cpu=1)), device)
    bench.keep(f"small llama on {device}", speed := sum(tokens[2:]) / seconds)
    on_cpu, on_cuda = (bench.kept(f"small llama on {each}") for each in ("cpu", "cuda"))
    beside = f", {speed / on_cpu:.2f}x the CPU" if on_cpu and device != "cpu" else ""
    bench.measure(f"{speed:,.0f} tokens/s{beside}", tokens_per_second=speed)
    if device == "webgpu" and on_cuda:
        share = speed / on_cuda
        bench.target(
            share >= _LEAST_SHARE_OF_CUDA, f"{share:.2f}x", ">= 0.33x", of="beside CUDA", ratio=share
        )
