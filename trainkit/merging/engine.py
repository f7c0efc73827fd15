"""Computes a plan's tensors in order. While one is merged, the next is read and the last is written."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.formats.weights import is_finite
from trainkit.merging.methods.method import Undefined
from trainkit.merging.operands import Operands
from trainkit.merging.plan import Entry, Plan
from trainkit.seeds import derive_seed

Item = TypeVar("Item")
Result = TypeVar("Result")


def merged_tensors(plan: Plan, device: torch.device) -> Generator[Tensor]:
    with closing(_ahead(partial(_read, plan), plan.entries)) as read:
        yield from _ahead(partial(_merge, plan, device), read)


def _ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """Like `map`, but a thread works on the next result while this one is used."""
    results = map(function, items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(lambda: list(islice(results, 1)))
        while ready := coming.result():
            coming = thread.submit(lambda: list(islice(results, 1)))
            # Taken out of its list, so that nothing here keeps a large tensor alive.
            yield ready.pop()


def _read(plan: Plan, entry: Entry) -> tuple[Entry, list[Tensor]]:
    tensors = [each.source.read(each.name) for each in entry.ingredients]
    for each, tensor in zip(entry.ingredients, tensors, strict=True):
        if not is_finite(tensor):
            hint = "if its training diverged, name an earlier step"
            raise UserError(f"{each.source.label}: {each.name} holds NaN or infinity; {hint}")
    if entry.side:
        tables = [(each.source, tensor) for each, tensor in zip(entry.ingredients, tensors, strict=True)]
        base = entry.base.source if entry.base else plan.inputs.base
        tensors = plan.vocabulary.aligned(entry.name, entry.side, tables, base)
    return entry, tensors


def _merge(plan: Plan, device: torch.device, read: tuple[Entry, list[Tensor]]) -> Tensor:
    (entry, tensors), seed = read, plan.request.recipe.seed
    count, dtype = len(entry.models), entry.outline.dtype
    if entry.values is None:
        result = tensors[0].to(dtype).contiguous()
    else:
        seeds = [derive_seed(seed, "merge", place, entry.name) for place in range(count)]
        operands = Operands(tensors[:count], tensors[count] if entry.base else None, seeds, dtype, device)
        try:
            result = plan.method(operands, entry.values)
        except Undefined as error:
            raise UserError(f"for {entry.name}, {error}") from error
    if not is_finite(result):
        hint = "choose --dtype bf16 or fp32" if dtype == torch.float16 else "lower the weights"
        raise UserError(
            f"the merged {entry.name} is too large for {str(dtype).removeprefix('torch.')}; {hint}"
        )
    return result
