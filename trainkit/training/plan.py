"""What a recipe's run will be: its data, its model, its batches and its memory."""

import logging
from pathlib import Path
from typing import Any

from trainkit.config.model import Architecture, StackConfig
from trainkit.config.recipe import Recipe
from trainkit.config.resolved import resolved_values
from trainkit.data import tokenizer_building as building
from trainkit.data.codec import TextCodec
from trainkit.data.codec_loading import load_codec
from trainkit.data.corpus import Corpora
from trainkit.data.stream import DataStream
from trainkit.records import Cursor
from trainkit.runs.folder import RunFolder
from trainkit.training import resuming
from trainkit.training.preparation import with_seed

logger = logging.getLogger(__name__)


def plan_run(recipe: Recipe) -> dict[str, Any]:
    run = RunFolder(Path(recipe.training.model_path))
    run.refuse_if_foreign()
    corpora, saved = Corpora.open(recipe), run.newest_sound_step()
    seeded = with_seed(recipe, run, saved)
    to_build = building.needs_building(recipe, corpora.training)
    codec = None if to_build else load_codec(recipe)
    if saved:
        resuming.refuse_other_model(seeded, saved)
        resuming.refuse_other_data(seeded, corpora, saved)
        if codec:
            resuming.refuse_other_tokens(seeded, codec, saved)
        resuming.report_changes(seeded, saved)
    batches = _batches(seeded, corpora, codec)
    # torch comes last, so that every error above is quick.
    from trainkit.model.transformer import Transformer
    from trainkit.training.assembly import training_device

    limits = [getattr(recipe, f"{recipe.vocabulary_side(side)}_vocab_size") for side in recipe.sides]
    sizes = codec.sizes if codec else (limits[0], limits[-1])
    parameters = sum(each.numel() for each in Transformer(recipe.model.resolved(), *sizes).parameters())
    return {
        "recipe": resolved_values(recipe),
        "model_path": str(run.path),
        "resumes_from": saved and saved.manifest.step,
        "device": str(training_device(recipe.training)),
        "corpora": _corpora(corpora),
        "files_to_build": list(map(str, to_build)),
        "vocabulary_sizes": dict(zip(recipe.sides, sizes, strict=False)),
        "parameters": parameters,
        "batches": batches,
        "memory_bytes": _memory(recipe, parameters, batches),
    }


def _corpora(corpora: Corpora) -> dict[str, dict[str, Any]]:
    turn = sum(corpus.config.weight for corpus in corpora.training)
    return {
        corpus.name: {
            "files": corpus.file_count,
            "lines": len(corpus),
            "share": corpus.config.weight / turn if corpus in corpora.training else None,
            "validates": corpus in corpora.validation,
        }
        for corpus in [*corpora.training, *corpora.validation]
    }


def _batches(recipe: Recipe, corpora: Corpora, codec: TextCodec | None) -> dict[str, Any]:
    """Mean sizes are measured on the first bucket, and are None until the tokenizer exists."""
    training = recipe.training
    plan: dict[str, Any] = {
        "micro_batches_per_step": training.step_sizes,
        "set_by": "micro_batches_per_step" if training.micro_batches_per_step else "accum_count",
        **dict.fromkeys(("rows", "source_tokens", "target_tokens", "steps_per_epoch")),
    }
    if codec is None:
        return plan
    with DataStream(recipe, corpora.training, codec) as stream:
        stream.check_corpora()
        bucket = next(each for each in stream.buckets(Cursor()) if each.batches)
    rows, count = bucket.content.rows, len(bucket.batches)
    share_read = (sum(bucket.end.read.values()) - sum(bucket.start.read.values())) / sum(
        map(len, corpora.training)
    )
    steps_per_epoch = count / share_read / training.step_sizes[0]
    if training.step_limit is None and training.warms_up and training.warmup_ratio is None:
        steps = round(steps_per_epoch * (training.passes or 1))
        if training.warmup_steps > steps:
            logger.warning(
                "The warm-up (%d steps) outlasts the run (about %d steps)", training.warmup_steps, steps
            )
    return plan | {
        "rows": len(rows) / count,
        "source_tokens": len(rows.source.values) / count,
        "target_tokens": len(rows.labels.values) / count,
        "steps_per_epoch": steps_per_epoch,
    }


def _memory(recipe: Recipe, parameters: int, batches: dict[str, Any]) -> dict[str, int]:
    """Exact but for `activations`, an estimate for one micro-batch. Python and torch come on top."""
    training = recipe.training
    stored = training.storage_dtype.itemsize
    moments = 0 if training.optim == "sgd" else 8
    most = training.batch_size * (1 if training.batch_type == "tokens" else recipe.context_length)
    rows = batches["rows"] or max(1, most // recipe.context_length)
    source, target = batches["source_tokens"] or most, batches["target_tokens"] or most
    values = _saved_values(
        recipe.model.resolved(), source, target, rows if max(training.attention_dropout) else None
    )
    return {
        "weights": parameters * stored,
        "gradients": parameters * stored,
        "optimizer": parameters * (moments + (2 if stored < 4 else 0)),
        "average": parameters * 4 if training.average_decay else 0,
        "activations": int(values * training.torch_compute_dtype.itemsize),
    }


def _saved_values(architecture: Architecture, source: float, target: float, rows: float | None) -> float:
    """The numbers that the backward pass keeps. A dropout mask counts as a quarter of its tensor.

    Attention weights are kept only under attention dropout; `rows` is None without it.
    """

    def attention(stack: StackConfig, queries: float, keys: float) -> float:
        weights = 2.25 * stack.heads * queries * keys / rows if rows else 0
        projections = 2 * stack.head_width * (stack.heads * queries + stack.key_heads * keys)
        return 2.25 * stack.hidden_size * queries + projections + weights

    def block(stack: StackConfig, tokens: float) -> float:
        inner = stack.transformer_ff * (4.25 if "gated" in stack.mlp_activation_fn else 2.25)
        return attention(stack, tokens, tokens) + tokens * (2.25 * stack.hidden_size + inner)

    encoder, decoder = architecture.encoder, architecture.decoder
    values = decoder.layers * block(decoder, target)
    if encoder:
        values += encoder.layers * block(encoder, source) + decoder.layers * attention(
            decoder, target, source
        )
    return values
