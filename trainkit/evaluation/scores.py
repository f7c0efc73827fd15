"""A model's scores on one corpus, as a `"valid"` row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import torch

from trainkit.config.inference import InferenceConfig
from trainkit.data.scoring_set import ScoringSet
from trainkit.decoding.predictor import Predictor, repeats_among
from trainkit.evaluation.metrics import corpus_scores
from trainkit.formats.description import ModelDescription
from trainkit.model.transformer import Feed, Transformer
from trainkit.objective.cross_entropy import Softmax, cross_entropy
from trainkit.peers import ALONE, Peers, Seat, undealt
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
class Scorers:
    """The ranks that divide the scoring, all of which get the scores.

    Batches are dealt to seats, and `feed` gives a rank its tokens of one. Lines to translate are dealt to
    `peers`. `settle` is called between using the model and talking. `is_stopped` is asked between batches,
    though not between those that ranks compute `in_lockstep`.
    """

    peers: Peers = ALONE
    seat: Seat = ALONE
    feed: Callable[[Transformer, Batch], Feed] = Transformer.feed
    settle: Callable[[], None] = lambda: None
    is_stopped: Callable[[], bool] = lambda: False
    in_lockstep: bool = False

    def settle_and_agree(self) -> None:
        self.settle()
        if self.peers.max(self.is_stopped())[0]:
            raise Abandoned


class Abandoned(Exception):
    """A rank was asked to stop, so all have given the scoring up."""


ONE_PROCESS = Scorers()


@torch.no_grad()
def score(
    model: Transformer,
    description: ModelDescription,
    scoring_set: ScoringSet,
    metrics: Sequence[str],
    decoding: InferenceConfig,
    scorers: Scorers = ONE_PROCESS,
    *,
    translates_all: bool = False,
    name: str | None = None,
) -> Scores:
    """`metrics` are among bleu, chrf and ter. Without them or `translates_all`, just samples are decoded.

    The model computes in its weights' type, or in that of a surrounding autocast. Softmax and sums are fp32.
    With a `name` for the sources, translations that were cut are warned of.
    """
    peers = scorers.peers
    batches = scoring_set.batches(peers, scorers.seat)
    # Making batches involves the other ranks, so with several it is finished before the model starts.
    feeds = (scorers.feed(model, batch) for batch in (batches if peers.size == 1 else list(batches)))
    feeds_until_stop = takewhile(lambda _: scorers.in_lockstep or not scorers.is_stopped(), feeds)
    softmax = Softmax(never_right=description.codec.output_vocabulary.unknown_id)
    # All batches are queued on the device before any sum is read.
    sums = [cross_entropy(model(feed), model.generator, feed, softmax=softmax) for feed in feeds_until_stop]
    totals = sum((each.totals() for each in sums), Totals())
    scorers.settle_and_agree()
    totals = totals.over(peers)
    figures = {"corpus": scoring_set.corpus.name, **totals.per_token(), "tokens": totals.tokens}
    if not description.codec.translates:
        return Scores(figures, [])
    records = list(islice(scoring_set.records(), None if metrics or translates_all else SAMPLES))
    sources, references = (
        [record.texts[side].replace("\n", NEWLINE) for record in records]
        for side in description.codec.vocabularies
    )
    # A score must come out the same each time, even when it is of samples.
    languages = scoring_set.corpus.config.model_dump(include={"src_lang", "tgt_lang"})
    decoding = decoding.model_copy(update={"seed": max(decoding.seed, 0), "n_best": 1, **languages})
    predictor = Predictor(
        model, description, decoding, scoring_set.corpus.transforms, scoring_set.corpus.config
    )
    predictor.is_stopped = scorers.is_stopped
    own_lines = predictor.predict(peers.share(sources), name, repeats=peers.share(repeats_among(sources)))
    own_predictions = [own[0].text for own in own_lines]
    scorers.settle_and_agree()
    predictions = undealt(peers.gather(own_predictions))
    translations = [
        {"source": source, "reference": reference, "prediction": prediction}
        for source, reference, prediction in zip(sources, references, predictions, strict=True)
    ]
    if metrics:
        figures |= corpus_scores(metrics, predictions, references, languages["tgt_lang"])
    return Scores(figures, translations)
