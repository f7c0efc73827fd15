"""A run that is short of memory makes the updates of one that is not, with dropout on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from logging.handlers import BufferingHandler
from pathlib import Path

import torch

import trainkit
from gpu_checks.cases import Bench, Case
from gpu_checks.corpora import Words
from gpu_checks.llamas import Llama
from gpu_checks.parity.training import BY_DTYPE, FP32, check_same_curve
from gpu_checks.runs import Keys, shared_run, write_recipe
from gpu_checks.small_recipes import lora
from trainkit.parallel.timing import peak_bytes
from trainkit.training.memory.planner import SPARE

_MIB = 2**20
_FAILING_TENSOR = 50


def cases(bench: Bench) -> Iterator[Case]:
    """With every block checkpointed, a pass still holds one block's activations."""
    under_one_block = 0.8 / _llama(bench).layers
    yield _case("checkpointing", 0.7, divides=False)
    yield _case("passes", under_one_block, divides=True)
    yield _case("passes, attention dropout", under_one_block, divides=True, attention_dropout=0.1)
    if bench.on_cuda:  # A CPU without bf16 units would take minutes over so many tokens.
        yield _case("passes, bf16", under_one_block, divides=True, compute_dtype="bf16")
    yield Case("out of memory", _run_out, alone=bench.on_cuda)


def _case(name: str, share: float, *, divides: bool, **keys: object) -> Case:
    return Case(name, partial(_run_within, share=share, divides=divides, keys=keys))


def _llama(bench: Bench) -> Llama:
    # A laptop's GPU would take minutes over the large one.
    return Llama(8, 1024, 8, 2, 2816, 8192) if bench.on_cuda else Llama(4, 32, 2, 1, 512, 96)


def _recipe(bench: Bench) -> Keys:
    llama, (rows, longest) = _llama(bench), (8, 1500) if bench.on_cuda else (64, 100)
    if bench.device == "webgpu" and not bench.on_gpu:  # A software adapter is many times slower than a CPU.
        rows, longest = 12, 40

    def write(folder: Path) -> None:
        words = Words(llama.vocabulary)
        words.write_chats(folder / "main.jsonl", 2 * rows, longest * 3 // 4, longest)
        words.write_chats(folder / "valid.jsonl", rows, longest // 5, longest)

    data = bench.once("long-chats", write)
    sizes = {
        "batch_size": rows,
        "bucket_size": 2 * rows,
        "micro_batches_per_step": 1,
        "context_length": longest,
    }
    keys = {"train_from": llama.folder(bench), "dropout": 0.1, "lora_dropout": 0.1}
    return {
        "data": {name: {"path": data / f"{name}.jsonl"} for name in ("main", "valid")},
        "training": lora(bench)["training"] | sizes | keys,
    }


def _bytes_with(bench: Bench, share: float, keys: Keys) -> int:
    """What the unlimited run is planned to need, with only that share of its activations."""
    planned = trainkit.check(write_recipe(bench.folder, _recipe(bench), bench.device, **keys))["memory_bytes"]
    needed = sum(planned.values()) - planned["heap"] - (1 - share) * planned["activations"]
    return round(needed / (1 - SPARE))


def _run_within(bench: Bench, share: float, divides: bool, keys: Keys) -> None:
    unlimited = shared_run(bench, _recipe(bench), bench.device, keys)
    limit = _bytes_with(bench, share, keys) / _MIB
    recipe = write_recipe(bench.folder, _recipe(bench), bench.device, memory_limit=f"{limit:.3f}MiB", **keys)
    plan = trainkit.check(recipe)
    fit = plan["fit"]
    bench.check(
        fit["passes"] > 1
        if divides
        else fit["passes"] == 1 and 0 < fit["checkpointed_blocks"] < fit["blocks"],
        f"{fit['checkpointed_blocks']} of {fit['blocks']} blocks, {fit['passes']} passes",
        "several passes" if divides else "some blocks, 1 pass",
        of="plan",
        **fit,
    )
    bench.clear_device()
    trainkit.train(recipe)
    check_same_curve(bench, bench.folder, unlimited, BY_DTYPE[keys.get("compute_dtype", "fp32")])
    if bench.on_cuda:  # On the CPU, the peak is that of all this process's cases.
        peak, planned = peak_bytes(torch.device("cuda")) / _MIB, sum(plan["memory_bytes"].values()) / _MIB
        measured = f"{peak:,.0f} MiB, and {planned:,.0f} planned"
        bench.check(peak <= limit, measured, f"<= {limit:,.0f} MiB", of="peak", **plan["memory_bytes"])


def _run_out(bench: Bench) -> None:
    unlimited = shared_run(bench, _recipe(bench), bench.device, {})
    log, logger = BufferingHandler(10_000), logging.getLogger("trainkit")
    logger.addHandler(log)
    bench.clear_device()
    with _capped_gpu(_bytes_with(bench, 0.4, {})) if bench.on_cuda else _one_failure():
        trainkit.train(write_recipe(bench.folder, _recipe(bench), bench.device))
    logger.removeHandler(log)
    retries = sum("ran out of memory" in each.getMessage() for each in log.buffer)
    bench.check(retries > 0, str(retries), "1 or more", of="retries")
    check_same_curve(bench, bench.folder, unlimited, FP32)


@contextmanager
def _capped_gpu(most_bytes: int) -> Iterator[None]:
    """The device still reports all of its memory as free, so the run's plan is too large."""
    torch.cuda.set_per_process_memory_fraction(most_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _one_failure() -> torch.autograd.graph.saved_tensors_hooks:
    """The CPU's stand-in: the error that a GPU would raise, in the middle of a forward pass."""
    numbers = count()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if next(numbers) == _FAILING_TENSOR:
            raise torch.OutOfMemoryError("raised by check-gpu")
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
