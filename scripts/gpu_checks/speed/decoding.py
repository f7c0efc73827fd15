"""Greedy decoding of Llama 3.2 1B's shape in bf16: 128 new tokens after prompts of 128."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

import trainkit
from gpu_checks.cases import Bench, Case
from gpu_checks.corpora import END_ID, START_ID, Words, ids_of
from gpu_checks.llamas import LLAMA_1B, TINY_TIED_LLAMA, Llama, in_transformers
from gpu_checks.speed.clock import report_kernels, seconds_of

Decoding = Callable[[], list[list[int]]]
Prepare = Callable[[list[str], int], Decoding]
"""Does what is not timed, given the prompts and the number of tokens to write for each."""

_BATCHES, _LEAST_SPEED = (1, 64), 3


def cases(bench: Bench) -> Iterator[Case]:
    yield Case(
        "predict", lambda bench: _time(bench, partial(_prepare_predict, bench)), (), 200, bench.on_cuda
    )
    yield Case("generate", _time_generate, ("transformers",), 200, bench.on_cuda)


def _llama(bench: Bench) -> Llama:
    return bench.sized(gpu=LLAMA_1B, cpu=TINY_TIED_LLAMA)


def _prepare_predict(bench: Bench, prompts: list[str], length: int) -> Decoding:
    """`predict` loads the model at once, and decodes when its lines are asked for."""
    lines = trainkit.predict(
        _llama(bench).folder(bench),
        prompts,
        device=bench.device,
        compute_dtype="bf16",
        chat=False,
        beam_size=1,
        min_length=length,
        max_length=length,
        batch_size=len(prompts),
    )
    # Asking past the last line would free the model and the tokenizer, on the clock.
    return lambda: [ids_of(next(lines)) for _ in prompts]


def _time_generate(bench: Bench) -> None:
    model = in_transformers(bench, _llama(bench), torch.bfloat16).eval()

    def prepare(prompts: list[str], length: int) -> Decoding:
        ids = torch.tensor([[START_ID, *ids_of(each)] for each in prompts], device=bench.device)
        options = {
            "do_sample": False,
            "min_new_tokens": length,
            "max_new_tokens": length,
            "pad_token_id": END_ID,
        }
        return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
            :, ids.shape[1] :
        ].tolist()

    _time(bench, prepare, is_peer=True)


def _time(bench: Bench, prepare: Prepare, *, is_peer: bool = False) -> None:
    """The first call also builds kernels. The figure is the median of the later ones."""
    length, repeats, profiled = bench.sized(gpu=(128, 3, 16), cpu=(3, 1, 2))
    words = Words(_llama(bench).vocabulary)
    prompts = [words.line(length - 1) for _ in range(max(_BATCHES))]
    for batch in _BATCHES:
        first, *later = (_seconds(bench, prepare, prompts[:batch], length) for _ in range(1 + repeats))
        speed, name = batch * length / median(later), f"batch of {batch}"
        measured = f"{speed:,.0f} tokens/s, and {batch * length / first:,.0f} at first"
        bench.measure(measured, of=name, tokens_per_second=speed, seconds=[first, *later])
        if not is_peer:
            bench.keep(f"predict-{batch}", speed)
        elif ours := bench.kept(f"predict-{batch}"):
            ratio, of = ours / speed, f"trainkit's speed, {name}"
            bench.target(ratio >= _LEAST_SPEED, f"{ratio:.2f}x", f">= {_LEAST_SPEED}x", of=of, ratio=ratio)
    usual = _seconds(bench, prepare, prompts[:1], profiled)
    report_kernels(bench, prepare(prompts[:1], profiled), usual, of=f"kernels of {profiled} tokens")


def _seconds(bench: Bench, prepare: Prepare, prompts: list[str], length: int) -> float:
    decode, outputs = prepare(prompts, length), []
    seconds = seconds_of(bench, lambda: outputs.extend(decode()))
    if (lengths := list(map(len, outputs))) != [length] * len(prompts):
        raise AssertionError(f"each output should have {length} tokens, but they have {lengths}")
    return seconds
