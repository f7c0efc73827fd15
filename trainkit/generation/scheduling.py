"""Feeds many requests to a `Generator`, shortest first and within a batch size."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from trainkit.config.sections.inference import InferenceConfig
from trainkit.generation.generator import Generator
from trainkit.generation.request import Completion, Request

USUAL_OUTPUT = 250
# However short a line is, each of its hypotheses needs a row of logits.
_LEAST_LINE_COST = 8
# Lines join once the batch is down to this share. Joining one by one, each would need a pass for its prompt.
_REFILL_SHARE = 0.25


def generate_all(
    generator: Generator,
    groups: Sequence[Sequence[Request]],
    config: InferenceConfig,
    is_stopped: Callable[[], bool],
) -> list[list[Completion]]:
    """The outputs of each group, which is the samples of one prompt or its one search."""
    usual = config.max_length or USUAL_OUTPUT
    lengths = [
        len(each.source) if each.source else len(each.prompt) + min(each.params.max_length, usual)
        for each, *_ in groups
    ]
    costs = np.maximum(np.array(lengths, np.int64), _LEAST_LINE_COST)
    waiting = deque(np.argsort(costs, kind="stable").tolist())
    # A batch size that suits a beam would not hold dozens of samples for each line.
    costs *= max(config.mbr // 4, 1)
    sizes = costs.tolist() if config.batch_unit == "tokens" else [1] * len(groups)
    refill_at = config.batch_size * _REFILL_SHARE * generator.shares_passes
    ids: list[list[int]] = [[] for _ in groups]
    owners, done, load = dict[int, int](), dict[int, Completion](), 0
    while (waiting or generator.has_requests) and not is_stopped():
        is_refilled = load <= refill_at
        # A line over the budget goes alone.
        while is_refilled and waiting and (not load or load + sizes[waiting[0]] <= config.batch_size):
            index = waiting.popleft()
            ids[index] = [generator.add(each) for each in groups[index]]
            owners |= dict.fromkeys(ids[index], index)
            load += sizes[index]
        for delta in generator.step(streams=False):
            if delta.completion:
                done[delta.request_id], index = delta.completion, owners[delta.request_id]
                load -= sizes[index] * all(each in done for each in ids[index])
    bests = ([done[each] for each in samples if each in done] for samples in ids)
    return [[each for best in found for each in (best, *best.runners_up)] for found in bests]
