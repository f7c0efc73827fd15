"""Each layout on two ranks, beside one process on the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gpu_checks.cases import Bench, Case, Skipped
from gpu_checks.parity.training import BY_DTYPE, compare
from gpu_checks.runs import Keys


def cases(_bench: Bench) -> Iterator[Case]:
    yield _case("data parallel", "translation", "fp32")
    yield _case("ZeRO 3", "translation", "fp32", zero_stage=3)
    yield _case("tensor", "translation", "fp32", tensor_parallel_size=2)
    yield _case("pipeline", "language", "fp32", pipeline_parallel_size=2)
    yield _case("LoRA, tensor", "lora", "fp32", tensor_parallel_size=2)
    yield _case("LoRA, pipeline", "lora", "fp32", pipeline_parallel_size=2)
    yield _case("sequence", "language", "fp32", sequence_parallel_size=2)
    yield _case("sequence", "translation", "bf16", sequence_parallel_size=2)
    yield _case("expert", "experts", "fp32", expert_parallel_size=2)


def _case(name: str, recipe: str, dtype: str, **layout: Any) -> Case:
    keys = layout | {"world_size": 2, "compute_dtype": dtype}
    return Case(f"{name}, {dtype}", partial(_on_two_ranks, recipe=recipe, keys=keys))


def _on_two_ranks(bench: Bench, recipe: str, keys: Keys) -> None:
    if bench.on_cuda and torch.cuda.device_count() < 2:
        raise Skipped("needs a second GPU")
    compare(bench, recipe, BY_DTYPE[keys["compute_dtype"]], {}, keys)
