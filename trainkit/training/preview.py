"""The first examples of a run, as the model sees them."""

import logging
import tempfile
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.config.recipe import Recipe
from trainkit.data import tokenizer_building as building
from trainkit.data.bucket import Bucket
from trainkit.data.codec import TextCodec
from trainkit.data.codec_loading import load_codec
from trainkit.data.corpus import Corpora
from trainkit.data.rows import unmask_tokens
from trainkit.data.stream import DataStream
from trainkit.records import IGNORED, Cursor
from trainkit.runs.folder import RunFolder
from trainkit.training.parentage import InitFrom
from trainkit.training.preparation import with_seed

logger = logging.getLogger(__name__)


def preview_run(recipe: Recipe, count: int) -> dict[str, Any]:
    corpora = Corpora.open(recipe)
    run = RunFolder(Path(recipe.training.model_path))
    recipe = with_seed(recipe, run)
    init_from = InitFrom.of(recipe, saved := run.newest_manifest())
    is_built = not building.needs_building(recipe, corpora.training)
    codec = init_from.codec(recipe) if is_built else _trial_codec(recipe, corpora)
    init_from.suit(recipe, corpora, codec, saved)
    with DataStream(recipe, corpora.training, codec) as stream:
        stream.check_corpora()
        bucket = next(stream.buckets(Cursor()))
    content = bucket.content
    # The corpora take turns, so that a few examples show each of them.
    ends = np.cumsum(list(content.sizes.values())).tolist()
    by_corpus = [
        [(name, row) for row in range(end - size, min(end, end - size + count))]
        for (name, size), end in zip(content.sizes.items(), ends, strict=True)
    ]
    chosen = islice(filter(None, chain.from_iterable(zip_longest(*by_corpus))), count)
    return {
        "examples": [_example(content, name, row, codec) for name, row in chosen],
        "read": bucket.end.read,
        "dropped": bucket.end.dropped,
    }


def _trial_codec(recipe: Recipe, corpora: Corpora) -> TextCodec:
    """Builds what is missing in a temporary folder, just as `train` would build it for good."""
    logger.info("The tokenizer is not built yet, so this preview builds one that it does not keep")
    with tempfile.TemporaryDirectory() as folder:

        def moved(name: str | None) -> str | None:
            is_missing = name and not Path(name).exists()
            return str(Path(folder, *Path(str(name)).absolute().parts[1:])) if is_missing else name

        options = recipe.transforms_configs.sentencepiece
        models = {key: moved(getattr(options, key)) for key in ("src_subword_model", "tgt_subword_model")}
        transforms = recipe.transforms_configs.model_copy(
            update={"sentencepiece": options.model_copy(update=models)}
        )
        trial = recipe.model_copy(
            update={
                "src_vocab": moved(recipe.src_vocab),
                "tgt_vocab": moved(recipe.tgt_vocab),
                "transforms_configs": transforms,
                "training": recipe.training.model_copy(update={"model_path": folder}),
            }
        )
        building.build_subword_models(trial, corpora.training)
        building.build_vocabularies(trial, corpora.training)
        return load_codec(trial)


def _example(bucket: Bucket, corpus: str, row: int, codec: TextCodec) -> dict[str, Any]:
    batch, output = bucket.rows.batch(np.array([row])), codec.output_vocabulary
    targets = unmask_tokens(bucket.rows.labels.take(np.array([row])).values).tolist()
    mask = (batch.labels != IGNORED).astype(int).tolist()
    example: dict[str, Any] = {"corpus": corpus}
    if batch.source is not None:
        example["source"] = codec.vocabularies["src"].tokens_of(batch.source.tolist())
        example["source_ids"] = batch.source.tolist()
    if batch.scores is not None:
        example["score"] = float(str(batch.scores[0]))  # Widened directly, 0.9 would be 0.8999999761581421.
    if not all(mask):
        example["segments"] = _segments([int(batch.inputs[0]), *targets], [0, *mask], codec)
    return example | {
        "input": output.tokens_of(batch.inputs.tolist()),
        "input_ids": batch.inputs.tolist(),
        "target": output.tokens_of(targets),
        "target_ids": targets,
        "labels": batch.labels.tolist(),
        "loss_mask": mask,
        "sequence_lengths": batch.target_lengths.tolist(),
    }


def _segments(ids: list[int], mask: list[int], codec: TextCodec) -> list[dict[str, Any]]:
    """The text, cut wherever the loss starts or stops."""
    segments, pipeline, done = [], codec.pipeline().only(), 0
    for is_trained, run in groupby(mask):
        own = ids[done : done + len(list(run))]
        segments.append({"text": codec.decode_output(own, pipeline, ids[:done]), "trained": bool(is_trained)})
        done += len(own)
    return segments
