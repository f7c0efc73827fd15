"""Writes the transformed sample that `n_sample` and `save_data` ask for."""

import filecmp
import logging
from collections.abc import Sequence
from contextlib import ExitStack

from trainkit.config.recipe import Recipe
from trainkit.data.codec import TextCodec
from trainkit.data.corpus import Corpus
from trainkit.data.sample import sample_spans
from trainkit.data.span import Record
from trainkit.data.transforms.base import Tokens
from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.storage import check_not_existing, replacing

logger = logging.getLogger(__name__)


def write_samples(recipe: Recipe, corpora: Sequence[Corpus], codec: TextCodec) -> None:
    """`<save_data>/<corpus>.<side>` gets the tokens of each sampled line that the filters keep."""
    if recipe.n_sample and not recipe.save_data:
        logger.warning("n_sample has no effect on train without save_data")
    if not (recipe.n_sample and recipe.save_data):
        return
    for corpus in corpora:
        paths = {side: recipe.sample_path(corpus.name, side) for side in recipe.sides}
        pipeline = codec.pipeline(corpus.transforms, corpus.config)
        with ExitStack() as stack:
            drafts = {side: stack.enter_context(replacing(path)) for side, path in paths.items()}
            files = {
                side: stack.enter_context(draft.open("w", encoding="utf-8")) for side, draft in drafts.items()
            }
            for record in (
                each for span in sample_spans([corpus], recipe.n_sample) for each in span.records()
            ):
                tokens, objection = _kept_tokens(record, codec, pipeline)
                is_low = record.scores_below(recipe.training.score_threshold)
                if not is_low and (corpus.is_running_text or not objection):
                    for side, file in files.items():
                        file.write(" ".join(tokens[side]) + "\n")
            for side, path in paths.items():
                files[side].flush()
                # The very same sample is what an earlier start, cut short, has left.
                if not (
                    recipe.overwrite or (path.is_file() and filecmp.cmp(path, drafts[side], shallow=False))
                ):
                    check_not_existing(path, "set overwrite: true to replace it")
        logger.info("Wrote a sample of corpus %s to %s", corpus.name, recipe.save_data)


def _kept_tokens(record: Record, codec: TextCodec, pipeline: TransformPipeline) -> tuple[Tokens, str | None]:
    """A language model has one side, on which a reply follows its prompt."""
    if codec.chat and record.conversation:
        tokens: Tokens = {"src": codec.output_vocabulary.tokens_of(codec.chat.whole(*record.conversation))}
        return tokens, pipeline.objection(tokens)
    tokens, objection, _ = pipeline.apply(record.texts)
    return tokens if codec.translates else {
        "src": [each for own in tokens.values() for each in own]
    }, objection
