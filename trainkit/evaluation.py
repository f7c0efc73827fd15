"""Scores a model on a corpus: perplexity, sacreBLEU's metrics, and the KL divergence from another model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch

from trainkit.comm import SINGLE_PROCESS, Comm, DataRank, interleave
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.tokenizers import Side
from trainkit.data.corpus.span import Record
from trainkit.data.eval_set import EvalSet
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.generation.predictor import Predictor, repeats_among
from trainkit.kernels.cross_entropy import Softmax
from trainkit.models.base import Model, ModelInputs
from trainkit.readers.words import NEWLINE
from trainkit.records import IGNORED, Batch, Totals
from trainkit.scores import corpus_scores

SAMPLES = 3
_ROWS_AT_ONCE = 512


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

    Each line that was translated has its `source`, `reference` and `prediction` in `translations`.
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
    metrics: Sequence[str],
    decoding: InferenceConfig,
    eval_ranks: EvalRanks = _ONE_PROCESS,
    *,
    translates_all: bool = False,
    name: str | None = None,
) -> Scores:
    """`metrics` are among bleu, chrf and ter. Without them or `translates_all`, just samples are decoded.

    The model computes in its weights' type, or in that of a surrounding autocast. Softmax and sums are fp32.
    With a `name` for the sources, it warns of truncated translations.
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
    translated = translate(
        model, description, eval_set, metrics, decoding, eval_ranks, translates_all=translates_all, name=name
    )
    return replace(translated, figures=figures | translated.figures)


@torch.no_grad()
def translate(
    model: Model,
    description: ModelDescription,
    eval_set: EvalSet,
    metrics: Sequence[str],
    decoding: InferenceConfig,
    eval_ranks: EvalRanks,
    *,
    translates_all: bool,
    name: str | None = None,
) -> Scores:
    """The part of `score` that decodes. A language model has none."""
    if not description.codec.translates:
        return Scores({}, [])
    comm = eval_ranks.comm
    records = list(islice(eval_set.records(), None if metrics or translates_all else SAMPLES))
    sources, references = (
        [_text_of(record, side).replace("\n", NEWLINE) for record in records]
        for side in description.codec.vocabularies
    )
    # A score must come out the same each time, even when it is of samples.
    languages = eval_set.corpus.config.model_dump(include={"src_lang", "tgt_lang"})
    decoding = decoding.model_copy(update={"seed": max(decoding.seed, 0), "n_best": 1, **languages})
    predictor = Predictor(model, description, decoding, eval_set.corpus.transforms, eval_set.corpus.config)
    predictor.is_stopped = eval_ranks.is_stopped
    local = predictor.predict(comm.share(sources), name, repeats=comm.share(repeats_among(sources)))
    best_texts = [each[0].text for each in local]
    eval_ranks.settle_and_agree()
    predictions = interleave(comm.gather(best_texts))
    translations = [
        {"source": source, "reference": reference, "prediction": prediction}
        for source, reference, prediction in zip(sources, references, predictions, strict=True)
    ]
    figures = corpus_scores(metrics, predictions, references, languages["tgt_lang"]) if metrics else {}
    return Scores(figures, translations)


def _text_of(record: Record, side: Side) -> str:
    """A prompt to sample from has its reference apart, if it has one."""
    return record.texts[side] if side in record.texts else (record.extra or {}).get("reference") or ""
