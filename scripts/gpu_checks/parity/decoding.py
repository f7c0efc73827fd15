"""Searches on the device. The CPU scores each output again, in fp32, in one pass and with no cache.

Texts are not compared: where two tokens are nearly as likely, rounding may choose either.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import trainkit
from gpu_checks.cases import Bench, Case
from gpu_checks.corpora import SPECIAL_TOKENS, Words, ids_of
from gpu_checks.parity.training import BY_DTYPE
from gpu_checks.runs import shared_run
from gpu_checks.small_recipes import longest, small_data, small_llama, translation
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model

_SEARCHES: dict[str, dict[str, Any]] = {
    "greedy": {"beam_size": 1},
    "beam": {"beam_size": 4},
    "sampled": {"top_k": 8, "seed": 1},
    "grouped": {"top_k": 8, "seed": 1, "n_best": 3},
    "min-p": {"min_p": 0.2, "temperature": 0.7, "seed": 1},
}
# In nats for each token. A score is printed with four decimals.
_TOLERANCES = {"fp32": 2e-4, "fp16": 0.01, "bf16": 0.06}


def cases(_bench: Bench) -> Iterator[Case]:
    for dtype in _TOLERANCES:
        for kind in ("llama", "translation"):
            yield Case(f"decode {kind}, {dtype}", partial(_decode, kind=kind, dtype=dtype))
        yield Case(f"evaluate, {dtype}", partial(_evaluate, dtype=dtype))
    yield Case("ensemble and coverage penalty", _ensemble)
    yield Case("a document with a glossary", _document)
    yield Case("repetition penalty", _repetition_penalty)
    yield Case("a bf16 model's default type", _default_type)


def _decode(bench: Bench, kind: str, dtype: str) -> None:
    model = small_llama(bench).folder(bench) if kind == "llama" else _translation_model(bench)
    length, words = bench.sized(gpu=24, cpu=4), Words(small_llama(bench).vocabulary, seed=1)
    lines = [words.line(max(1, (longest(bench) - length - 2) // each)) for each in (1, 2, 3, 7, 100)]
    fixed = {"min_length": length, "max_length": length, "length_penalty": "none", "with_score": True}
    fixed |= {"chat": False, "device": bench.device, "compute_dtype": dtype}
    scorer, errors = _Scorer(model), {}
    for name, search in _SEARCHES.items():
        gaps, asked = [], [line for line in lines for _ in range(search.get("n_best", 1))]
        for line, output in zip(asked, trainkit.predict(model, lines, **search, **fixed), strict=True):
            text, score = output.split("\t")
            chosen, best = scorer.log_probabilities(ids_of(line), ids_of(text))
            if len(chosen) != length:
                raise AssertionError(f"{name} search wrote {len(chosen)} tokens, not {length}")
            gaps.append((chosen.sum() - float(score)).abs() / length)
            if name == "greedy":
                gaps.append((best - chosen).mean())
        errors[name] = float(torch.stack(gaps).max()), _TOLERANCES[dtype]
    bench.check_errors(errors)


def _ensemble(bench: Bench) -> None:
    """A model with itself scores as it does alone on the CPU."""
    model, lines = _translation_model(bench), ["w7 w9 w11", "w8"]
    options: dict[str, Any] = {"min_length": 3, "max_length": 3, "with_score": True, "compute_dtype": "fp32"}
    options |= {"coverage_penalty": "wu", "beta": 0.2}
    ours = trainkit.predict(model, lines, ensemble=[model], device=bench.device, **options)
    theirs = trainkit.predict(model, lines, device="cpu", **options)
    scores = ([float(each.split("\t")[1]) for each in pair] for pair in zip(ours, theirs, strict=True))
    bench.check_errors({"score": (max(abs(one - other) for one, other in scores), 10 * _TOLERANCES["fp32"])})


def _document(bench: Bench) -> None:
    """Tags and terms are placed by word alignment, which runs the model."""
    options: dict[str, Any] = {"min_length": 4, "max_length": 4, "glossary": {"w9": "term"}, "document": True}
    (text,) = trainkit.predict(
        _translation_model(bench), ["- w7 <b>w9</b> w11 {name}"], device=bench.device, **options
    )
    lost = [each for each in ("- ", "<b>", "</b>", "term", "{name}") if each not in text]
    bench.check(not lost, f"{len(lost)} marks lost", "none")


def _repetition_penalty(bench: Bench) -> None:
    """A huge one forbids every token that has come before."""
    options = {"beam_size": 2, "min_length": 8, "max_length": 8, "repetition_penalty": 1e4, "chat": False}
    (text,) = trainkit.predict(small_llama(bench).folder(bench), ["w7 w9"], device=bench.device, **options)
    repeats = 10 - len({"w7", "w9", *text.split()})
    bench.check(repeats == 0, f"{repeats} repeats", "none")


def _evaluate(bench: Bench, dtype: str) -> None:
    model, chats = small_llama(bench).folder(bench), small_data(bench) / "valid" / "chats.jsonl"
    ours = trainkit.evaluate(model, chats, device=bench.device, compute_dtype=dtype)["nll"]
    theirs = trainkit.evaluate(model, chats, device="cpu", compute_dtype="fp32")["nll"]
    bench.check_errors({"loss": (abs(ours - theirs), BY_DTYPE[dtype].loss)}, loss=ours, reference_loss=theirs)


def _default_type(bench: Bench) -> None:
    """Its own on a GPU that has it, and else fp32."""
    model, chats = small_llama(bench).folder(bench), small_data(bench) / "valid" / "chats.jsonl"

    def results(**options: str) -> tuple[float, list[str]]:
        options["device"] = bench.device
        lines = trainkit.predict(model, ["w7 w9"], max_length=4, with_score=True, **options)
        return trainkit.evaluate(model, chats, **options)["nll"], list(lines)

    default = results()
    alike = [dtype for dtype in ("fp32", "bf16") if results(compute_dtype=dtype) == default]
    bench.check(alike == [bench.auto_dtype], " and ".join(alike) or "neither fp32 nor bf16", bench.auto_dtype)


def _translation_model(bench: Bench) -> Path:
    return shared_run(bench, translation(bench), "cpu", {}) / "run"


class _Scorer:
    def __init__(self, model: Path) -> None:
        stored = open_model(model)
        self._model = read_model(stored, torch.device("cpu"), torch.float32)
        self._codec, self._context = stored.description.codec, stored.description.context_length

    @torch.no_grad()
    def log_probabilities(self, prompt: list[int], output: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Of each token of the output, and of the likeliest word in its place."""
        codec = self._codec
        sources = [codec.framed_source(prompt, None, self._context)] if codec.translates else None
        inputs = [*codec.opening(), *([] if sources else prompt), *output[:-1]]
        hidden = self._model(trainkit.Batch.of([inputs], [inputs], sources))[-len(output) :]
        table = self._model.lm_head.logits(hidden).log_softmax(-1)
        return table[torch.arange(len(output)), output], table[:, len(SPECIAL_TOKENS) :].amax(-1)
