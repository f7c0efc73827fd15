"""A model's scores on one corpus, as a `"valid"` row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from trainkit.config.inference import InferenceConfig
from trainkit.data.scoring_set import ScoringSet
from trainkit.decoding.predictor import Predictor
from trainkit.formats.description import ModelDescription
from trainkit.model.transformer import Feed, Transformer
from trainkit.objective.cross_entropy import cross_entropy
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
    `peers`. `settle` is called between using the model and talking.
    """

    peers: Peers = ALONE
    seat: Seat = ALONE
    feed: Callable[[Transformer, Batch], Feed] = Transformer.feed
    settle: Callable[[], None] = lambda: None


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
) -> Scores:
    """`metrics` are among bleu, chrf and ter. Without them or `translates_all`, just samples are decoded.

    The model computes in its weights' type, or in that of a surrounding autocast. Softmax and sums are fp32.
    """
    peers, settle = scorers.peers, scorers.settle
    batches = scoring_set.batches(peers, scorers.seat)
    # Making batches involves the other ranks, so with several it is finished before the model starts.
    feeds = (scorers.feed(model, batch) for batch in (batches if peers.size == 1 else list(batches)))
    # All batches are queued on the device before any sum is read.
    sums = [cross_entropy(model(feed), model.generator, feed) for feed in feeds]
    totals = sum((each.totals() for each in sums), Totals())
    settle()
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
    own_predictions = [own[0].text for own in predictor.predict(peers.share(sources))]
    settle()
    predictions = undealt(peers.gather(own_predictions))
    translations = [
        {"source": source, "reference": reference, "prediction": prediction}
        for source, reference, prediction in zip(sources, references, predictions, strict=True)
    ]
    figures |= {name: _corpus_score(name, predictions, references) for name in metrics}
    return Scores(figures, translations)


def _corpus_score(metric: str, predictions: list[str], references: list[str]) -> float:
    """With sacreBLEU's default settings, so that its command gives the same figure."""
    from sacrebleu.metrics import BLEU, CHRF, TER

    # `force` only silences a warning about text that looks tokenized.
    scorer = BLEU(force=True) if metric == "bleu" else {"chrf": CHRF, "ter": TER}[metric]()
    return scorer.corpus_score(predictions, [references]).score
