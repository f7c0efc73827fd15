"""What the tests of transforms share."""

import io
from collections import Counter

import numpy as np

from tests.support import write_lines
from trainkit.config.sections.transform_options import TransformKeys
from trainkit.config.sections.transforms import TransformsConfig
from trainkit.data.transforms.base import TransformContext
from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.records import IGNORED, Cursor

BPE = "transforms=[bpe]", "transforms_configs.bpe.src_subword_model=codes"
ONMT = (
    "transforms=[onmt_tokenize]",
    "transforms_configs.onmt_tokenize={src_subword_type: bpe, src_subword_model: codes,"
    " src_onmttok_kwargs: {mode: aggressive, joiner_annotate: true, case_markup: true}}",
)


def pipeline(*names, keys=None, context=None, **options):
    own = {"subwords": {}, "keys": keys and TransformKeys(**keys), **(context or {})}
    return TransformPipeline(names, TransformContext(TransformsConfig(**options), **own))


def learn_codes(lines, merges):
    from subword_nmt.learn_bpe import learn_bpe

    codes = io.StringIO()
    learn_bpe(io.StringIO("\n".join(lines)), codes, merges)
    return codes.getvalue()


def write_codes(project, merges=30):
    codes = learn_codes(project.lines("train.src") + project.lines("train.tgt"), merges)
    return write_lines(project.folder / "codes", codes.splitlines())


def one_pass(project, *overrides):
    """Each example as (source, labels) with `_` for a label that has no loss, and the drop counts."""
    with project.stream("training.epochs=1", *overrides) as (stream, codec):
        stream.check_corpora()
        steps = list(stream.steps(Cursor(), 1, lambda _: 1))
    examples = Counter()
    for batch in (batch for step in steps for batch in step.batches):
        labels = _texts(batch.labels, batch.target_lengths, codec.output_vocabulary)
        sources = [""] * len(labels)
        if codec.translates:
            sources = _texts(batch.source, batch.source_lengths, codec.vocabularies["src"])
        examples.update(zip(sources, labels, strict=True))
    return examples, steps[-1].dropped


def _texts(ids, lengths, vocabulary):
    rows = np.split(ids, np.cumsum(lengths)[:-1])
    return [" ".join("_" if each == IGNORED else vocabulary.tokens[each] for each in row) for row in rows]
