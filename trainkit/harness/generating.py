"""Runs a task's requests through a `Generator`, and refills its batch as they end."""

import math
from collections import deque
from collections.abc import Sequence

from trainkit.config.sections.inference import InferenceConfig
from trainkit.console import progress_bar
from trainkit.generation.generator import Generator
from trainkit.generation.request import Completion, Request
from trainkit.models.base import Model
from trainkit.models.transformer import NativeModel
from trainkit.records import common_length

# Few-shot prompts are long, so it is the KV cache that bounds a batch.
_CPU_CACHE_BYTES, _ACCELERATOR_CACHE_BYTES = 2**30, 2**32
# It bounds the activations of the pass that reads the prompts, which grow with the tokens too.
_MOST_TOKENS = 2**16
_TOKENS_OF_UNKNOWN_SIZE = 2**13
# Requests join once the batch is down to this share. Each joining copies the running ones' KV cache.
_REFILL_SHARE = 0.25
# They join over several steps, as a CPU reads more prompt tokens at once up to a third slower.
_CPU_PROMPT_TOKENS = 3072


def generate(model: Model, requests: Sequence[Request], config: InferenceConfig) -> list[Completion]:
    """Each request's completion, in the same order."""
    generator = Generator(model)
    budget = config.batch_size if config.given("batch_size") else _token_budget(model)
    sizes = [1 if config.batch_unit == "sents" else _cached_tokens(each) for each in requests]
    # Prompts of one length pad the cache least, and with the longest first, memory runs out at once or never.
    order = sorted(
        range(len(requests)), key=lambda each: (-len(requests[each].prompt), requests[each].prompt)
    )
    waiting, refill_at = deque(order), budget * _REFILL_SHARE * generator.shares_passes
    numbers, done, load = dict[int, int](), dict[int, Completion](), 0
    room = _CPU_PROMPT_TOKENS if model.device.type == "cpu" and generator.shares_passes else math.inf
    is_filling = True
    with progress_bar("Generating", len(requests)) as advance:
        while waiting or generator.has_requests:
            is_filling |= load <= refill_at
            read, previous = 0, list[int]()
            while is_filling and waiting and read < room:
                # A request over the budget goes alone.
                if is_filling := not load or load + sizes[waiting[0]] <= budget:
                    request = requests[number := waiting.popleft()]
                    numbers[generator.add(request)] = number
                    load += sizes[number]
                    read += len(request.prompt) - common_length(previous, request.prompt)
                    previous = request.prompt
            for delta in generator.step(streams=False):
                if delta.completion:
                    done[number := numbers.pop(delta.request_id)] = delta.completion
                    load -= sizes[number]
                    advance(1)
    return [done[number] for number in range(len(requests))]


def _cached_tokens(request: Request) -> int:
    return len(request.prompt) + request.params.beam_size * request.params.max_length


def _token_budget(model: Model) -> int:
    if not isinstance(model, NativeModel):
        return _TOKENS_OF_UNKNOWN_SIZE
    attentions = (each.attention for each in model.architecture.blocks("decoder"))
    values = sum(2 * each.kv_heads * each.head_dim for each in attentions)
    room = _CPU_CACHE_BYTES if model.device.type == "cpu" else _ACCELERATOR_CACHE_BYTES
    return min(room // (values * next(model.parameters()).itemsize), _MOST_TOKENS)
