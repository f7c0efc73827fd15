"""Fingerprints of the settings that a run's data position, length and best score depend on.

A manifest stores them, and a resume keeps each part of `Progress` whose fingerprint is unchanged. They are
dicts by key, and leave out every option that is at its first default. So a manifest written before an option
existed matches a recipe that does not use it.
"""

import hashlib
from collections.abc import Collection, Iterable
from typing import Any

from trainkit.config.recipe import Recipe
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.metrics import Comet
from trainkit.config.sections.tokenizers import SAMPLING_KEYS, SentencePieceConfig
from trainkit.config.sections.training import BatchingConfig
from trainkit.config.sections.transform_options import FIRST_CLEAN_DEFAULTS, CleanConfig
from trainkit.config.sections.transforms import FILE_KEYS, PAIR_FILES, TOKENIZERS, acts_outside_training
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.data.corpus.corpora import Corpora, Corpus
from trainkit.options import Section

_FIRST_DEFAULTS: dict[type[Section], dict[str, Any]] = {
    CleanConfig: FIRST_CLEAN_DEFAULTS,
    InferenceConfig: {"max_length": 250, "max_length_ratio": 2.0},
}
"""Options whose default has changed. List one here when you change it, and keep its old value for runs that
began with it (see `runs.manifest.DEFAULTS`)."""

# These only say where a tokenizer comes from. A resume compares the tokenizer itself.
_TOKENIZER_SOURCE_KEYS = {*FILE_KEYS, *SentencePieceConfig.TRAINING_KEYS, "huggingface_model"}
_TRAINING_ONLY_TOKENIZER_KEYS = {*SAMPLING_KEYS, "max_length"}
_NOT_OF_THE_STREAM = {"data_type", "valid_batch_size", "num_workers", "prefetch_factor"}


def fingerprints(recipe: Recipe, corpora: Corpora, codec: TextCodec, defaults: int) -> dict[str, Any]:
    """The fingerprints of a run under that edition of the `defaults`, as JSON values."""
    training, valid = recipe.training, corpora.primary_valid
    return {
        "corpora": {corpus.name: corpus.fingerprint for corpus in corpora.training},
        "lines": {corpus.name: len(corpus) for corpus in corpora.training},
        "stream": _stream(recipe, corpora.training, codec),
        "run_length": _without_none(
            epochs=training.passes,
            micro_batches_per_step=training.step_sizes,
            accum_steps=training.accum_steps,
        ),
        "ranking": valid and _ranking(recipe, valid, codec, defaults),
        "defaults": defaults,
        **_without_none(objective=objective_fingerprint(recipe) or None),
    }


def objective_fingerprint(recipe: Recipe) -> dict[str, Any]:
    needs = recipe.objective.needs
    return _without_none(
        reading=None if needs.reading == "supervised" else needs.reading, reference=needs.reference
    )


def changed_options(section: Section, exclude: Collection[str] = ()) -> dict[str, Any]:
    """The options that differ from their first defaults, as JSON values."""
    first = next((each for kind, each in _FIRST_DEFAULTS.items() if isinstance(section, kind)), {})
    values = section.model_dump(mode="json")
    changed: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        if name in exclude:
            continue
        value, default = getattr(section, name), first.get(name, field.get_default(call_default_factory=True))
        if isinstance(value, Section):
            if (nested := changed_options(value)) or default is None:
                changed[name] = nested
        elif value != default:
            changed[name] = values.get(name)
    return changed


def _stream(recipe: Recipe, corpora: list[Corpus], codec: TextCodec) -> dict[str, Any]:
    """Everything that decides a bucket's batches, and so what a cursor's offset means."""
    training, is_mixed = recipe.training, len(corpora) > 1
    others = type(training).model_fields.keys() - BatchingConfig.model_fields.keys()
    return changed_options(training, others | _NOT_OF_THE_STREAM) | _without_none(
        seed=recipe.seed,
        # Left unset, it is smaller for long lines.
        bucket_size=training.bucket_size if training.given("bucket_size") else None,
        has_epochs=training.passes is not None if is_mixed else None,
        corpora=[
            _corpus(recipe, corpus, codec, corpus.transforms)
            | _without_none(
                name=corpus.name,
                weight=corpus.config.weight if is_mixed else None,
                score_threshold=training.score_threshold if corpus.config.has_scores else None,
            )
            for corpus in corpora
        ],
        **_framing(recipe, codec),
    )


def _ranking(recipe: Recipe, valid: Corpus, codec: TextCodec, defaults: int) -> dict[str, Any]:
    """Everything that a validation score depends on, besides the weights."""
    transforms = list(filter(acts_outside_training, valid.transforms))
    decoding = recipe.inference.with_first_limits() if defaults == 1 else recipe.inference
    decodes, spec = recipe.criterion in recipe.metrics, recipe.metrics.get(recipe.criterion)
    return _corpus(recipe, valid, codec, transforms, _TRAINING_ONLY_TOKENIZER_KEYS) | _without_none(
        criterion=recipe.criterion,
        # A function is known by its name alone: its file may move, or be fixed after an error.
        metric=spec if isinstance(spec, dict) else None,
        comet_model=spec.model if isinstance(spec, Comet) else None,
        objective=recipe.objective.model_dump(mode="json")
        if recipe.criterion.startswith(("loss", "reward")) and not decodes
        else None,
        src_lang=valid.config.src_lang,
        tgt_lang=valid.config.tgt_lang,
        inference=changed_options(decoding, {"batch_size", "batch_type"}) if decodes else None,
        **_framing(recipe, codec),
    )


def _corpus(
    recipe: Recipe,
    corpus: Corpus,
    codec: TextCodec,
    transforms: Iterable[str],
    idle_tokenizer_keys: Collection[str] = (),
) -> dict[str, Any]:
    skipped, options = {*_TOKENIZER_SOURCE_KEYS, *idle_tokenizer_keys}, recipe.transforms_configs

    def settings(name: str) -> dict[str, Any]:
        changed = changed_options(options.of(name, corpus.config), skipped if name in TOKENIZERS else ())
        # A file is known by its content, so that it may move.
        return changed | (
            {PAIR_FILES[name]: codec.pair_lists[name].fingerprint} if name in PAIR_FILES else {}
        )

    return {
        "text": corpus.fingerprint,
        "valid_fraction": corpus.config.valid_fraction,
        "is_running_text": corpus.is_running_text,
        "transforms": [[name, settings(name)] for name in transforms],
    }


def _framing(recipe: Recipe, codec: TextCodec) -> dict[str, Any]:
    """How an example becomes a sequence and its labels. None stands for a key that does not apply."""
    needs = recipe.objective.needs
    template = codec.tokenizer.chat_template if isinstance(codec, HFCodec) else None
    return {
        "context_length": recipe.context_length,
        "masks_prompts": recipe.training.masks_prompts if recipe.reads_prompts else None,
        "chat_template": template and hashlib.sha256(ascii(template).encode()).hexdigest(),
        "chat_template_kwargs": recipe.chat_template_kwargs or None,
        "prompting": [recipe.inference.system_prompt, needs.answer] if needs.reading == "prompts" else None,
        "chat_date": recipe.chat_date if template else None,
    }


def _without_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
