"""A model's scores on one corpus, as a `"valid"` row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import torch

from trainkit.config.inference import InferenceConfig
from trainkit.data.scoring_set import EvalSet
from trainkit.decoding.predictor import Predictor, repeats_among
from trainkit.evaluation.metrics import corpus_scores
from trainkit.formats.description import ModelDescription
from trainkit.model.transformer import ModelInputs, NativeModel
from trainkit.objective.cross_entropy import Softmax, cross_entropy
from trainkit.peers import SINGLE_PROCESS, Comm, DataRank, interleave
from trainkit.records import Batch, Totals
from trainkit.text.words import NEWLINE

SAMPLES = 3


@dataclass(frozen=True)
class Scores:
    """`figures` are a row's keys from `corpus` on.

    Each line that was translated has its `source`, `reference` and `prediction` in `translations`.
    """

    figures: dict[str, Any]
    translations: list[dict[str, str]]

    @property
    def samples(self) -> list[dict[str, str]]:
        return self.translations[:SAMPLES]


@dataclass(frozen=True)
class EvalRanks:
    """The ranks that divide the scoring, all of which get the scores.

    Batches are dealt to seats, and `feed` gives a rank its tokens of one. Lines to translate are dealt to
    `comm`. `settle` is called between using the model and talking. `is_stopped` is asked between batches,
    though not between those that ranks compute `in_lockstep`.
    """

    comm: Comm = SINGLE_PROCESS
    data_rank: DataRank = SINGLE_PROCESS
    feed: Callable[[NativeModel, Batch], ModelInputs] = NativeModel.feed
    settle: Callable[[], None] = lambda: None
    is_stopped: Callable[[], bool] = lambda: False
    in_lockstep: bool = False

    def settle_and_agree(self) -> None:
        self.settle()
        if self.comm.max(self.is_stopped())[0]:
            raise EvalInterrupted


class EvalInterrupted(Exception):
    """A rank was asked to stop, so all have given the scoring up."""


ONE_PROCESS = EvalRanks()


@torch.no_grad()
def score(
    model: NativeModel,
    description: ModelDescription,
    eval_set: EvalSet,
    metrics: Sequence[str],
    decoding: InferenceConfig,
    eval_ranks: EvalRanks = ONE_PROCESS,
    *,
    translates_all: bool = False,
    name: str | None = None,
) -> Scores:
    """`metrics` are among bleu, chrf and ter. Without them or `translates_all`, just samples are decoded.

    The model computes in its weights' type, or in that of a surrounding autocast. Softmax and sums are fp32.
    With a `name` for the sources, translations that were cut are warned of.
    """
    comm = eval_ranks.comm
    batches = eval_set.batches(comm, eval_ranks.data_rank)
    # Making batches involves the other ranks, so with several it is finished before the model starts.
    feeds = (eval_ranks.feed(model, batch) for batch in (batches if comm.size == 1 else list(batches)))
    feeds_until_stop = takewhile(lambda _: eval_ranks.in_lockstep or not eval_ranks.is_stopped(), feeds)
    softmax = Softmax(never_right=description.codec.output_vocabulary.unknown_id)
    # All batches are queued on the device before any sum is read.
    sums = [cross_entropy(model(feed), model.generator, feed, softmax=softmax) for feed in feeds_until_stop]
    totals = sum((each.totals() for each in sums), Totals())
    eval_ranks.settle_and_agree()
    totals = totals.over(comm)
    figures = {"corpus": eval_set.corpus.name, **totals.per_token(), "tokens": totals.tokens}
    if not description.codec.translates:
        return Scores(figures, [])
    records = list(islice(eval_set.records(), None if metrics or translates_all else SAMPLES))
    sources, references = (
        [record.texts[side].replace("\n", NEWLINE) for record in records]
        for side in description.codec.vocabularies
    )
    # A score must come out the same each time, even when it is of samples.
    languages = eval_set.corpus.config.model_dump(include={"src_lang", "tgt_lang"})
    decoding = decoding.model_copy(update={"seed": max(decoding.seed, 0), "n_best": 1, **languages})
    predictor = Predictor(model, description, decoding, eval_set.corpus.transforms, eval_set.corpus.config)
    predictor.is_stopped = eval_ranks.is_stopped
    own_lines = predictor.predict(comm.share(sources), name, repeats=comm.share(repeats_among(sources)))
    own_predictions = [own[0].text for own in own_lines]
    eval_ranks.settle_and_agree()
    predictions = interleave(comm.gather(own_predictions))
    translations = [
        {"source": source, "reference": reference, "prediction": prediction}
        for source, reference, prediction in zip(sources, references, predictions, strict=True)
    ]
    if metrics:
        figures |= corpus_scores(metrics, predictions, references, languages["tgt_lang"])
    return Scores(figures, translations)
