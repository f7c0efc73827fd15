"""Scores a model on a corpus: perplexity, metrics of its outputs, and KL divergence from another."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from trainkit.comm import SINGLE_PROCESS, Comm, DataRank, interleave
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.metrics import CORPUS_METRICS
from trainkit.config.sections.tokenizers import Side
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.corpus.span import Record
from trainkit.data.eval_set import EvalSet
from trainkit.data.prompt_set import PromptSet
from trainkit.errors import RewardError, RunError, UserError
from trainkit.formats.description import ModelDescription
from trainkit.generation.pieces import Parts, pieces_in
from trainkit.generation.predictor import Prediction, Predictor, repeats_among
from trainkit.kernels.cross_entropy import Softmax
from trainkit.models.base import Model, ModelInputs
from trainkit.readers.words import NEWLINE
from trainkit.records import IGNORED, Batch, Totals
from trainkit.rewards import Reward, Sample, check_arguments, load_rewards
from trainkit.scorers.texts import check_scorers, corpus_score, needs_reference, takes_texts
from trainkit.scores import corpus_scores

SAMPLES = 3
_ROWS_AT_ONCE = 512
# A reward function gets this many replies in a call, on any number of ranks.
_REPLIES_AT_ONCE = 32
# A function written for GRPO may take these. A score must mean the same at every step.
TRAINER_ARGUMENTS = {
    "trainer_state": SimpleNamespace(global_step=0, max_steps=1),
    "log_metric": lambda name, value: None,
    "log_extra": lambda column, values: None,
}

Metrics = Mapping[str, Any]
"""As `metrics_by_key` and `with_comet` give them."""


@torch.no_grad()
def compare(original: Model, quantized: Model, batches: Iterable[Batch]) -> dict[str, float]:
    """Over the supervised tokens: each model's perplexity, and KL(original || quantized) in nats."""
    sums, tokens = np.zeros(4), 0
    for batch in batches:
        places = original.ids(np.flatnonzero(batch.labels != IGNORED))
        states = [model(batch)[places] for model in (original, quantized)]
        columns = [*states, original.ids(batch.labels)[places]]
        for before, after, labels in zip(*(each.split(_ROWS_AT_ONCE) for each in columns), strict=True):
            expected = original.lm_head.logits(before).log_softmax(1)
            found = quantized.lm_head.logits(after).log_softmax(1)
            losses = [-each.gather(1, labels[:, None]).sum() for each in (expected, found)]
            agreeing = (expected.argmax(1) == found.argmax(1)).sum()
            sums += [
                float(each) for each in (*losses, (expected - found).mul_(expected.exp_()).sum(), agreeing)
            ]
        tokens += len(places)
    if not np.isfinite(sums).all():
        raise UserError("a model's scores are not finite on this data; check it with `evaluate`")
    before, after, divergence, agreement = (sums / tokens).tolist()
    return {
        "tokens": tokens,
        "perplexity_before": float(np.exp(before)),
        "perplexity_after": float(np.exp(after)),
        "divergence": max(divergence, 0.0),
        "agreement": 100 * agreement,
    }


@dataclass(frozen=True)
class Scores:
    """`figures` are the keys of a validation row in the metrics log, from `corpus` on.

    Each line that was decoded has its `source`, `reference` and `prediction` in `translations`.
    """

    figures: dict[str, Any]
    translations: list[dict[str, str]]

    @property
    def samples(self) -> list[dict[str, str]]:
        return self.translations[:SAMPLES]


@dataclass(frozen=True)
class EvalRanks:
    """The ranks that share an evaluation. All of them get the scores.

    Batches are distributed by `data_rank`, and `inputs` gives a rank its tokens of one. Lines to translate
    are distributed by `comm`. `settle` is called between using the model and any collective. `is_stopped` is
    checked between batches, unless the ranks compute those `in_lockstep`.
    """

    comm: Comm = SINGLE_PROCESS
    data_rank: DataRank = SINGLE_PROCESS
    inputs: Callable[[Model, Batch], ModelInputs] = lambda model, batch: model.inputs(batch)
    settle: Callable[[], None] = lambda: None
    is_stopped: Callable[[], bool] = lambda: False
    in_lockstep: bool = False

    def settle_and_agree(self) -> None:
        self.settle()
        if self.comm.max(self.is_stopped())[0]:
            raise EvalInterrupted


class EvalInterrupted(Exception):
    """A rank was asked to stop, so all have abandoned the evaluation."""


_ONE_PROCESS = EvalRanks()


@torch.no_grad()
def score(
    model: Model,
    description: ModelDescription,
    eval_set: EvalSet,
    metrics: Metrics,
    decoding: InferenceConfig,
    eval_ranks: EvalRanks = _ONE_PROCESS,
    *,
    translates_all: bool = False,
    name: str | None = None,
) -> Scores:
    """Without `metrics` or `translates_all`, just a translation model's samples are decoded.

    The model computes in its weights' type, or in that of a surrounding autocast. Softmax and sums are fp32.
    With a `name` for the sources, it warns of truncated outputs.
    """
    comm = eval_ranks.comm
    batches = eval_set.batches(comm, eval_ranks.data_rank)
    # Making batches involves the other ranks, so with several it is finished before the model starts.
    inputs = (eval_ranks.inputs(model, batch) for batch in (batches if comm.size == 1 else list(batches)))
    until_stop = takewhile(lambda _: eval_ranks.in_lockstep or not eval_ranks.is_stopped(), inputs)
    head = replace(model.lm_head, softmax=Softmax(never_right=description.codec.output_vocabulary.unknown_id))
    # All batches are queued on the device before any sum is read.
    sums = [(*head.cross_entropy(model(each), each.labels), each.rows) for each in until_stop]
    totals = sum((found.totals(loss, rows) for loss, found, rows in sums), Totals())
    eval_ranks.settle_and_agree()
    totals = totals.over(comm)
    figures = {"corpus": eval_set.corpus.name, **totals.per_token(), "tokens": totals.tokens}
    decoded = decode(
        model, description, eval_set, metrics, decoding, eval_ranks, translates_all=translates_all, name=name
    )
    return replace(decoded, figures=figures | decoded.figures)


@torch.no_grad()
def decode(
    model: Model,
    description: ModelDescription,
    eval_set: EvalSet,
    metrics: Metrics,
    decoding: InferenceConfig,
    eval_ranks: EvalRanks,
    *,
    translates_all: bool,
    name: str | None = None,
) -> Scores:
    """The part of `score` that decodes."""
    answered = Scores({}, [])
    if eval_set.prompts:
        answered = answer(model, description, eval_set.prompts, metrics, decoding, eval_ranks, name=name)
    if not description.codec.translates:
        return answered
    comm, corpus, names = eval_ranks.comm, eval_set.corpus, [key for key in metrics if key in CORPUS_METRICS]
    takes_all = names or translates_all or any(map(takes_texts, metrics.values()))
    records = list(islice(eval_set.records(), None if takes_all else SAMPLES))
    sources, references = (
        [_text_of(record, side).replace("\n", NEWLINE) for record in records]
        for side in description.codec.vocabularies
    )
    predictor = Predictor(
        model, description, _for_scoring(decoding, corpus), corpus.transforms, corpus.config
    )
    predictor.is_stopped = eval_ranks.is_stopped
    local = predictor.predict(comm.share(sources), name, repeats=comm.share(repeats_among(sources)))
    best_texts = [each[0].text for each in local]
    eval_ranks.settle_and_agree()
    predictions = interleave(comm.gather(best_texts))
    scored = [predictions, references]
    if corpus.joins_lines:  # A separator is no text to be matched, and would glue two words together.
        scored = [[text.replace(NEWLINE, " ") for text in texts] for texts in scored]
    figures = corpus_scores(names, scored[0], scored[1], corpus.config.tgt_lang) if names else {}
    figures |= _text_scores(metrics, sources, predictions, references, eval_ranks)
    return Scores(figures | answered.figures, _as_lines(sources, references, predictions))


def read_prompts(
    corpus: Corpus,
    description: ModelDescription,
    decoding: InferenceConfig,
    metrics: Metrics,
    cache: Path,
    key: str,
) -> PromptSet | None:
    """The corpus's prompts, if `metrics` need them, once it is clear that each can score them.

    This runs their Python, so they must be the user's own choice. Errors name the `key` that listed them.
    """
    check_scorers(metrics.values())
    rewards, specs = list(_rewards_among(metrics).values()), list(metrics.values())
    is_answered = rewards if description.codec.translates else metrics
    compares = any(takes_texts(each) and needs_reference(each) for each in specs)
    # A translation model's corpus can lack references only if it is read as prompts.
    if not (is_answered or (compares and corpus.reading == "prompts")):
        return None
    load_rewards(rewards, torch.device("cpu"), key)
    longest = description.architecture.n_positions or description.context_length
    specs += ["chrf"] * compares  # Each row must then have the reference that chrF would need.
    prompts = PromptSet.read(corpus, description.codec, decoding, specs, longest, cache)
    check_arguments(rewards, prompts.columns, key)
    return prompts if is_answered else None


def _rewards_among(metrics: Metrics) -> dict[str, Any]:
    return {key: spec for key, spec in metrics.items() if not (key in CORPUS_METRICS or takes_texts(spec))}


@torch.no_grad()
def answer(
    model: Model,
    description: ModelDescription,
    prompts: PromptSet,
    metrics: Metrics,
    decoding: InferenceConfig,
    eval_ranks: EvalRanks = _ONE_PROCESS,
    *,
    name: str | None = None,
) -> Scores:
    """Scores one reply to each prompt: by each reward's mean, and a language model's by all metrics."""
    comm, corpus, inputs = eval_ranks.comm, prompts.corpus, prompts.inputs()
    decoding = _for_scoring(decoding, corpus).model_copy(update={"chat": prompts.is_chat})
    predictor = _Replier(model, description, decoding, corpus.transforms, corpus.config)
    predictor.is_stopped = eval_ranks.is_stopped
    repeats = comm.share(repeats_among(inputs))
    local = [each[0] for each in predictor.predict(comm.share(inputs), name, unit="prompt", repeats=repeats)]
    eval_ranks.settle_and_agree()
    if comm.max(any(math.isnan(each.score) for each in local))[0]:
        raise RunError(f"the model's logits are not finite as it answers the prompts of {corpus.name}")
    replies = [[each.text, *ending] for each, ending in zip(local, predictor.endings, strict=True)]
    samples = [
        Sample(text.replace(NEWLINE, "\n"), ids, is_truncated, row)
        for (text, ids, is_truncated), row in zip(interleave(comm.gather(replies)), prompts.rows, strict=True)
    ]
    sources = [str(each.extra["conversation"][0][-1]["content"]) for each in samples]
    references, texts = [each.extra["reference"] or "" for each in samples], [each.text for each in samples]
    names = [key for key in metrics if key in CORPUS_METRICS and not description.codec.translates]
    figures = corpus_scores(names, texts, references, corpus.config.tgt_lang) if names else {}
    if not description.codec.translates:
        figures |= _text_scores(metrics, sources, texts, references, eval_ranks)
    specs = _rewards_among(metrics)
    # A run has planned no room on its accelerator for a reward model.
    rewards = load_rewards(list(specs.values()), torch.device("cpu"))
    for key, reward in zip(specs, rewards, strict=True):
        figures[key] = _mean_reward(reward, samples, comm)
    figures |= {"prompts": len(samples), "truncated": sum(each.is_truncated for each in samples)}
    return Scores(figures, _as_lines(sources, references, texts))


class _Replier(Predictor):
    """Also keeps what rewards need of each line's best output: its ids, and whether it was truncated."""

    @cached_property
    def endings(self) -> list[tuple[list[int], bool]]:
        return []

    def predictions_of(self, parts: Parts) -> list[Prediction]:
        predictions = super().predictions_of(parts)
        bests = [each.best for each in pieces_in(parts) if each.best]
        ids = [token for each in bests for token in each.tokens]
        self.endings.append((ids, any(each.finish_reason == "length" for each in bests)))
        return predictions


def _text_scores(
    metrics: Metrics, sources: list[str], outputs: list[str], references: list[str], ranks: EvalRanks
) -> dict[str, float]:
    """COMET's and the corpus functions'. The leader computes them, and if one fails, all ranks raise."""
    if not (specs := {key: spec for key, spec in metrics.items() if takes_texts(spec)}):
        return {}
    found: dict[str, float] | str = {}
    if ranks.comm.is_leader:
        texts = [[each.replace(NEWLINE, "\n") for each in side] for side in (sources, outputs, references)]
        try:
            found = {
                key: corpus_score(spec, texts[0], texts[1], texts[2], ranks.is_stopped)
                for key, spec in specs.items()
            }
        except (RewardError, UserError) as error:
            found = str(error)
    ranks.settle_and_agree()  # A request to stop ends COMET too, and that is no failure.
    if isinstance(found := ranks.comm.from_leader(found), str):
        raise RewardError(found)
    return found


def _mean_reward(reward: Reward, samples: list[Sample], comm: Comm) -> float:
    """Over the samples that it does not give None. If it fails on any rank, all raise."""
    parts = [samples[first : first + _REPLIES_AT_ONCE] for first in range(0, len(samples), _REPLIES_AT_ONCE)]
    local, fault = [], None
    try:
        local = [reward(each, TRAINER_ARGUMENTS).tolist() for each in comm.share(parts)]
    except RewardError as error:
        fault = str(error)
    if fault := next(filter(None, comm.gather(fault)), None):
        raise RewardError(fault)
    values = [each for part in interleave(comm.gather(local)) for each in part if not math.isnan(each)]
    return fmean(values) if values else math.nan


def _for_scoring(decoding: InferenceConfig, corpus: Corpus) -> InferenceConfig:
    """A score must come out the same each time, even when it is of samples."""
    languages = corpus.config.model_dump(include={"src_lang", "tgt_lang"})
    return decoding.model_copy(update={"seed": max(decoding.seed, 0), "n_best": 1, **languages})


def _as_lines(*columns: list[str]) -> list[dict[str, str]]:
    keys = ("source", "reference", "prediction")
    return [
        {key: text.replace("\n", NEWLINE) for key, text in zip(keys, texts, strict=True)}
        for texts in zip(*columns, strict=True)
    ]


def _text_of(record: Record, side: Side) -> str:
    """A prompt to sample from has its reference apart, if it has one."""
    return record.texts[side] if side in record.texts else (record.extra or {}).get("reference") or ""
