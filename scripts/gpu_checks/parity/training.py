"""A few steps on the device, beside the same steps on the CPU in fp32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import trainkit
from gpu_checks.cases import Bench, Case
from gpu_checks.runs import Keys, metrics, saved_tensors, shared_run, write_recipe
from gpu_checks.small_recipes import DROPOUT, POST_TRAINING, QLORA, RECIPES, STEPS


@dataclass(frozen=True)
class Tolerance:
    """loss: in nats, at any step or in validation.

    update: the distance between the two runs' changes to a tensor, over the length of the CPU's.
    """

    loss: float
    update: float | None


# A ReLU whose input rounds to the other side of 0 moves an update by about 1e-3, even in fp32.
FP32, FP16, BF16 = Tolerance(1e-4, 0.01), Tolerance(0.005, 0.1), Tolerance(0.03, 0.2)
BY_DTYPE = {"fp32": FP32, "bf16": BF16, "fp16": FP16}
_BITSANDBYTES = ("bitsandbytes",)


def cases(bench: Bench) -> Iterator[Case]:
    if not bench.on_cuda:  # CUDA has other masks than the CPU.
        for recipe in RECIPES:
            rates = DROPOUT | ({"lora_dropout": 0.1} if recipe == "lora" else {})
            yield case(f"{recipe}, dropout", recipe, FP32, both=rates)
    for dtype, tolerance in BY_DTYPE.items():
        for recipe in RECIPES:
            # In 16 bits some tokens go to other experts, whose updates then differ too.
            is_rerouted = recipe == "experts" and dtype != "fp32"
            allowed = Tolerance(BF16.loss, 0.5) if is_rerouted else tolerance
            yield case(f"{recipe}, {dtype}", recipe, allowed, compute_dtype=dtype)
        # Each device has its own kernel to quantize with, and a value near a boundary may take either code.
        yield case(f"qlora, {dtype}", "lora", BF16, both=QLORA, needs=_BITSANDBYTES, compute_dtype=dtype)
        yield case(f"dora, {dtype}", "lora", tolerance, both={"use_dora": True}, compute_dtype=dtype)
    for kind in ("bnb_8bit", "awq_gemm"):
        keys, needs = {"quant_layers": "all-linear", "quant_type": kind}, _BITSANDBYTES * ("bnb" in kind)
        yield case(f"qlora, {kind}", "lora", BF16, both=keys, needs=needs)
    for optim in () if bench.device == "webgpu" else ("adamw8bit", "pagedadamw8bit", "pagedadamw32bit"):
        tolerance = FP32 if "32" in optim else BF16
        yield case(optim, "language", tolerance, both={"optim": optim}, needs=_BITSANDBYTES)
    yield case("muon", "language", Tolerance(1e-3, 0.05), both={"optim": "muon"})
    # A norm's weight in bf16 rounds its whole update away, so only the losses can agree.
    yield case("bf16 weights", "language", Tolerance(0.03, None), compute_dtype="bf16", use_amp=False)
    for recipe in ("translation", "language"):
        yield case(f"{recipe}, tf32", recipe, FP16, allow_tf32=True)
        yield case(f"{recipe}, bf16, padded", recipe, BF16, compute_dtype="bf16", self_attn_backend="pytorch")
        yield case(f"{recipe}, fp32, compiled", recipe, FP32, torch_compile=True)
        yield case(f"{recipe}, bf16, compiled", recipe, BF16, compute_dtype="bf16", torch_compile=True)
        yield case(f"{recipe}, not deterministic", recipe, BF16, compute_dtype="bf16", deterministic=False)
    for dtype in ("fp32", "bf16"):
        name, both = f"transformers back end, {dtype}", {"backend": "transformers"}
        yield case(name, "lora", BY_DTYPE[dtype], both=both, needs=("transformers",), compute_dtype=dtype)
    for recipe in POST_TRAINING:
        # In 16 bits, GRPO would sample other tokens.
        for dtype in ("fp32",) if recipe == "grpo" else ("fp32", "bf16"):
            yield case(f"{recipe}, {dtype}", recipe, BY_DTYPE[dtype], compute_dtype=dtype)
    yield Case("compute_dtype: auto", _auto)
    yield case("checkpointed, bf16", "language", BF16, compute_dtype="bf16", use_ckpting=["block"])


def case(
    name: str,
    recipe: str,
    tolerance: Tolerance,
    *,
    both: Keys | None = None,
    needs: tuple[str, ...] = (),
    **keys: Any,
) -> Case:
    """`keys` go under `training:` on the device, and `both` on the CPU too."""
    return Case(name, partial(compare, recipe=recipe, tolerance=tolerance, both=both or {}, keys=keys), needs)


def _auto(bench: Bench) -> None:
    """It must be the very run that naming the type gives."""
    recipe = RECIPES["language"](bench)
    named = shared_run(bench, recipe, bench.device, {"compute_dtype": bench.auto_dtype})
    trainkit.train(write_recipe(bench.folder, recipe, bench.device, compute_dtype="auto"))
    check_same_curve(bench, bench.folder, named, Tolerance(0, 0))


def compare(bench: Bench, recipe: str, tolerance: Tolerance, both: Keys, keys: Keys) -> None:
    make = (RECIPES | POST_TRAINING)[recipe]
    reference = shared_run(bench, make(bench), "cpu", both)
    trainkit.train(write_recipe(bench.folder, make(bench), bench.device, **both, **keys))
    check_same_curve(bench, bench.folder, reference, tolerance)


def check_same_curve(bench: Bench, run: Path, reference: Path, tolerance: Tolerance) -> None:
    ours, theirs = losses(run), losses(reference)
    changes, errors = _changes(run), {}
    for name, wanted in _changes(reference).items():
        gap = (changes[name] - wanted).norm()
        errors[name] = float(gap / wanted.norm()) if gap else 0.0  # A fixed weight has no update.
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    update = {} if tolerance.update is None else {"update": (errors[worst], tolerance.update)}
    bench.check_errors(
        {"loss": (largest_gap(ours, theirs), tolerance.loss), **update},
        losses=ours,
        reference_losses=theirs,
        worst_tensor=worst,
        gradient_norms=[row["grad_norm"] for row in metrics(run)],
        reference_gradient_norms=[row["grad_norm"] for row in metrics(reference)],
    )


def losses(run: Path) -> list[float]:
    """Of each step, and then of validation."""
    rows = [*metrics(run), *metrics(run, "valid")]
    figures = (row["nll"] if "nll" in row else row["reward"] for row in rows)
    return [math.nan if each is None else each for each in figures]


def largest_gap(ours: list[float], theirs: list[float]) -> float:
    """NaN if any figure is, which the built-in `max` would pass over."""
    gaps = [abs(one - other) for one, other in zip(ours, theirs, strict=True)]
    return float(torch.tensor(gaps, dtype=torch.float64).max())


def _changes(run: Path) -> dict[str, torch.Tensor]:
    first, last = saved_tensors(run, 1), saved_tensors(run, STEPS)
    return {name: last[name].double() - first[name].double() for name in first}
