"""`merge` and `quantize` on the device, beside the same command on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import trainkit
from gpu_checks.cases import Bench, Case
from gpu_checks.llamas import DTYPES
from gpu_checks.runs import tensors_in
from gpu_checks.small_recipes import longest, small_data, small_llama
from trainkit.formats.opening import open_model

# Weights in no simple ratio, so that a vote on 16-bit values is no tie for rounding to break.
_WEIGHTS = {"weights": [0.613, 0.379]}
_MERGES: dict[str, dict[str, Any]] = {
    "linear": _WEIGHTS,
    "ties": _WEIGHTS | {"density": 0.5},
    "dare_ties": _WEIGHTS | {"density": 0.5},
    "nuslerp": _WEIGHTS,
}
_ROUNDED, _CALIBRATED = ("rtn", "nf4", "int8", "fp8"), ("gptq", "awq", "w8a8", "tuned")


def cases(bench: Bench) -> Iterator[Case]:
    if bench.device == "webgpu":  # It neither merges nor quantizes.
        return
    for dtype in DTYPES:
        yield Case(f"merge, {dtype}", partial(_merge, dtype=dtype))
    yield Case("merge, extracting an adapter", _extract)
    for method in (*_ROUNDED, *_CALIBRATED):
        needs = ("bitsandbytes",) if method in ("nf4", "int8") else ()
        yield Case(f"quantize, {method}", partial(_quantize, method=method), needs)
    for method in ("gptq", "tuned"):
        yield Case(f"quantize, {method} with experts", partial(_quantize, method=method, experts=4))
    yield Case("quantize, gptq after a rotation", partial(_quantize, method="gptq", rotate=True))
    yield Case("quantize, rtn with the output layer", partial(_quantize, method="rtn", lm_head=True))


def _merge(bench: Bench, dtype: str) -> None:
    """`dtype` is the inputs'. A value counts as differing beyond 1e-5, which rounding does not reach."""
    base, *models = (small_llama(bench).folder(bench, dtype, seed) for seed in range(3))
    shares = {}
    for method, options in _MERGES.items():
        options = options | {"method": method, "dtype": "fp32", "base": None if method == "linear" else base}
        merged = []
        for output, device in _sides(bench, method):
            trainkit.merge(models, output, device=device, **options)
            merged.append(torch.cat([each.flatten() for _, each in sorted(tensors_in(output).items())]))
        shares[method] = float((~torch.isclose(*merged, rtol=0, atol=1e-5)).double().mean())
    bench.check_errors({"values that differ": (max(shares.values()), 1e-5)}, by_method=shares)


def _extract(bench: Bench) -> None:
    base, tuned = (small_llama(bench).folder(bench, "fp32", seed) for seed in range(2))
    ours, theirs = (
        trainkit.merge(tuned, output, base=base, extract_lora=8, device=device)["kept"]
        for output, device in _sides(bench, "adapter")
    )
    bench.check_errors({"share kept": (abs(ours - theirs), 1e-4)}, kept=ours, reference_kept=theirs)


def _quantize(bench: Bench, method: str, experts: int = 0, **flags: bool) -> None:
    """Calibrated methods pass each rounding on to the next, so only their quality can be compared."""
    model = replace(small_llama(bench), experts=experts).folder(bench)
    data, sides = small_data(bench), _sides(bench, method)
    options: dict[str, Any] = {
        "method": method,
        **flags,
        "eval": data / "tgt.txt",
        "window": longest(bench),
        "windows": 8,
    }
    options |= {"calibration": data / "src.txt"} if method in _CALIBRATED else {}
    ours, theirs = (
        trainkit.quantize(model, output, device=device, **options)["eval"] for output, device in sides
    )
    errors = {"divergence": (abs(ours["divergence"] / theirs["divergence"] - 1), 0.2)}
    if method in _ROUNDED and not flags:
        original, on_device, on_cpu = map(_unpacked, (model, *(output for output, _ in sides)))
        errors["weights"] = float((on_device - on_cpu).norm() / (on_cpu - original).norm()), 0.25
    bench.check_errors(errors, scores=ours, reference_scores=theirs)


def _sides(bench: Bench, name: str) -> list[tuple[Path, str]]:
    return [(bench.folder / name, bench.device), (bench.folder / f"{name}-reference", "cpu")]


def _unpacked(model: Path) -> torch.Tensor:
    weights = open_model(model).weights()
    return torch.cat([weights.read(name).flatten().float() for name in sorted(weights.meta_tensors)])
