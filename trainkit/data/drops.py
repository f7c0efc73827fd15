"""Reports, before step 1, how much of the data a run loses, and refuses a loss that nobody asked for."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import numpy as np

from trainkit.config.recipe import Recipe
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.building import sample_spans
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.encoding import OVERLONG, Drops
from trainkit.errors import UserError

logger = logging.getLogger(__name__)

_TOLERATED_SHARE = 0.01
_SAMPLED_LINES = 2000
_SHOWN_CHARACTERS = 30


def account_for_drops(
    recipe: Recipe,
    drops: Mapping[str, Drops],
    read: Mapping[str, int],
    limit: int,
    explain: Callable[[str], str],
) -> None:
    """Logs a bucket's drops as shares of the lines `read`, and refuses too many over the length `limit`."""
    training = recipe.training
    is_asked_for = (
        training.given("overlong") or training.context_length == limit or recipe.model.given("n_positions")
    )
    for name, dropped in drops.items():
        for reason, count in dropped.counts.items():
            share = f"corpus {name}: {count / read[name]:.1%} of its first {read[name]:,} examples"
            if reason == OVERLONG and count > _TOLERATED_SHARE * read[name] and not is_asked_for:
                key = "context_length" if limit == recipe.context_length else "batch_size"
                lengths = (
                    f"{np.median(dropped.lengths):,.0f} in the median, and up to {max(dropped.lengths):,}"
                )
                hint = f"raise training.{key}, or set training.overlong to truncate or drop"
                raise UserError(f"{share} are longer than {limit:,} tokens: {lengths}; {hint}")
            logger.info("%s are %s", share, explain(reason))


def check_tokenizer_coverage(corpora: Sequence[Corpus], codec: TextCodec) -> None:
    """Refuses a tokenizer that lacks the data's characters: the model would learn its unknown token."""
    for corpus in corpora:
        pipeline, counts, affected = codec.pipeline(corpus.transforms, corpus.config), Counter[str](), 0
        spans = sample_spans([corpus], _SAMPLED_LINES)
        records = list(islice((each for span in spans for each in span.records()), _SAMPLED_LINES))
        for record in records:
            texts = pipeline.rewrite(record.texts, None)[0]
            found = {each for side, text in texts.items() for each in codec.unreadable(text, side)}
            counts.update(found)
            affected += bool(found)
        if affected > _TOLERATED_SHARE * len(records):
            shown = " ".join(each for each, _ in counts.most_common(_SHOWN_CHARACTERS))
            fault = f"{affected / len(records):.0%} of its examples have characters that the model lacks"
            key = (
                "added_tokens" if codec.tokenizer_name == "huggingface_tokenize" else "training.update_vocab"
            )
            hint = f"give the model those with {key}, or set training.allow_unknown_characters"
            raise UserError(f"corpus {corpus.name}: {fault}: {shown}; {hint}")
