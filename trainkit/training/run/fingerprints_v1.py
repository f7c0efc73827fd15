"""The positional fingerprints of version-1 manifests. Frozen: stored runs must go on matching them.

Each section's keys are listed as they were then. A later option counts only when it is off its first default,
and then nothing stored can match.
"""

import hashlib
from typing import Any

from trainkit.config.recipe import Recipe
from trainkit.config.sections.transforms import acts_outside_training, is_plugin
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.data.corpus.corpora import Corpora, Corpus
from trainkit.options import Section
from trainkit.training.run.fingerprints import changed_options

_SAMPLING = "src_subword_nbest tgt_subword_nbest src_subword_alpha tgt_subword_alpha"
_TRANSFORM_KEYS = {
    "bpe": _SAMPLING,
    "onmt_tokenize": f"""{_SAMPLING} src_subword_type tgt_subword_type src_onmttok_kwargs tgt_onmttok_kwargs
        gpt2_pretok mapped_tokens""",
    "filtertooshort": "src_seq_length tgt_seq_length",
    "prefix": "src_prefix tgt_prefix",
    "suffix": "src_suffix tgt_suffix",
    "normalize": """src_lang tgt_lang penn norm_quote_commas norm_numbers pre_replace_unicode_punct
        post_remove_control_chars""",
    "clean": "src_eq_tgt same_char same_word scripts_ok scripts_nok src_tgt_ratio avg_tok_min avg_tok_max",
    "uppercase": "upper_corpus_ratio",
    "switchout": "switchout_temperature",
    "tokendrop": "tokendrop_temperature",
    "tokenmask": "tokenmask_temperature",
    "insert_mask_before_placeholder": "response_patterns",
}
_COVERED_APART = ("sentencepiece", "characters", "huggingface_tokenize", "filtertoolong")
_ONMTTOK_KEYS = """mode lang joiner joiner_annotate joiner_new support_prior_joiners spacer_annotate
    spacer_new case_markup soft_case_regions no_substitution with_separators allow_isolated_marks
    preserve_placeholders preserve_segmented_tokens segment_case segment_numbers segment_alphabet_change
    segment_alphabet"""
_DECODING_KEYS = """beam_size n_best length_penalty alpha min_length max_length max_length_ratio top_k top_p
    temperature block_ngram_repeat ban_unk_token with_score chat system_prompt src_lang tgt_lang src_prefix
    tgt_prefix src_suffix tgt_suffix seed"""
_DECODING_KEYS_IF_GIVEN = ("min_p", "repetition_penalty", "stop_strings")
_UNCOVERED_KEYS = ("src_subword_model", "tgt_subword_model", "batch_size", "batch_type")


def fingerprints_v1(recipe: Recipe, corpora: Corpora, codec: TextCodec) -> dict[str, Any]:
    training, valid = recipe.training, corpora.primary_valid
    return {
        "stream": _stream(recipe, corpora.training, codec),
        "run_length": [training.passes, training.step_sizes, training.accum_steps],
        "ranking": valid and _ranking(recipe, valid),
    }


def _stream(recipe: Recipe, corpora: list[Corpus], codec: TextCodec) -> str:
    training, options, context = recipe.training, recipe.transforms_configs, recipe.context_length
    texts = [
        (each.name, each.fingerprint, each.config.valid_fraction, each.transforms, each.is_running_text)
        for each in corpora
    ]
    weights = {each.name: each.config.weight for each in corpora}
    mix = (weights, training.passes is None) if len(corpora) > 1 else None
    size = training.bucket_size
    if not training.given("bucket_size"):
        size = min(262144, max(1, int(2**26 / max(each.text_bytes / len(each) for each in corpora))))
    buckets = size, training.bucket_size_init, training.bucket_size_increment
    limit = min(context, training.batch_size) if training.batch_type == "tokens" else context
    truncates = training.overlong == "truncate"
    batches = training.batch_size, training.batch_type, training.batch_size_multiple, limit, truncates
    transforms = [options.sentencepiece.sampling(side) for side in recipe.sides]
    transforms.append((options.filtertoolong.src_seq_length, options.filtertoolong.tgt_seq_length))
    parts: list[object] = [texts, mix, buckets, batches, transforms, recipe.seed, context]
    parts += [training.masks_prompts] if recipe.reads_prompts else []
    if isinstance(codec, HFCodec):
        max_length = options.huggingface_tokenize and options.huggingface_tokenize.max_length
        parts += [codec.tokenizer.chat_template, codec.framing.today, max_length]
        parts += ["replies apart"] if codec.chat and codec.chat.rewrites_history else []
    parts += [training.score_threshold for each in corpora if each.config.has_scores]
    parts += filter(None, (_settings(recipe, each, list(each.transforms)) for each in corpora))
    return hashlib.sha256(repr(tuple(parts)).encode()).hexdigest()


def _ranking(recipe: Recipe, valid: Corpus) -> list[Any]:
    config, inference, decoding = valid.config, recipe.inference, None
    splitting = "characters" if "characters" in valid.transforms else "sentencepiece" in valid.transforms
    if recipe.criterion in recipe.metrics:
        values = _options(
            inference, " ".join([_DECODING_KEYS, *filter(inference.given, _DECODING_KEYS_IF_GIVEN)])
        )
        limits = {"max_length": 250, "max_length_ratio": 2.0}
        decoding = limits | {key: value for key, value in values.items() if value is not None}
    masks = recipe.training.masks_prompts if recipe.reads_prompts else None
    framing = (
        recipe.chat_template,
        recipe.chat_template_kwargs or None,
        masks,
        config.src_lang,
        config.tgt_lang,
    )
    return [
        *(recipe.criterion, valid.fingerprint, config.valid_fraction, valid.is_running_text),
        *(splitting, recipe.context_length, decoding),
        *(each for each in framing if each is not None),
        *_settings(recipe, valid, list(filter(acts_outside_training, valid.transforms))),
    ]


def _settings(recipe: Recipe, corpus: Corpus, transforms: list[str]) -> list[list[Any]]:
    sections = [(name, recipe.transforms_configs.of(name, corpus.config)) for name in transforms]
    return [
        [
            name,
            each.model_dump(mode="json")
            if is_plugin(name)
            else _options(each, _TRANSFORM_KEYS.get(name, "")),
        ]
        for name, each in sections
        if name not in _COVERED_APART
    ]


def _options(section: Section, keys: str) -> dict[str, Any]:
    values = section.model_dump(mode="json")
    values |= {name: _options(each, _ONMTTOK_KEYS) for name, each in section if isinstance(each, Section)}
    return {key: values[key] for key in keys.split()} | changed_options(
        section, [*keys.split(), *_UNCOVERED_KEYS]
    )
