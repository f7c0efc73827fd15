"""Adds example.py to a CTranslate2 export, with the settings by which it treats text as `predict` does."""

import logging
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.config.sections.transforms import acts_outside_training
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.exporting.affixes import affixes_of, listed_transforms
from trainkit.exporting.decoding import warn_of_lost_settings
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.generation import token_rules
from trainkit.formats.opening import StoredModel
from trainkit.storage import write_json
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.sentencepiece import SubwordModel

logger = logging.getLogger(__name__)

EXAMPLE_FILE, SETTINGS_FILE = "example.py", "example.json"

_APPLIED = ("normalize", "prefix", "suffix")
_PACKAGES = {
    "sentencepiece": ["sentencepiece"],
    "bpe": ["subword-nmt"],
    "onmt_tokenize": ["pyonmttok"],
    "huggingface_tokenize": ["transformers", "sentencepiece", "jinja2"],
    "normalize": ["sacremoses"],
}


def packages_for(codec: TextCodec) -> list[str]:
    """What the example imports for this model."""
    return ["ctranslate2", *(each for name in codec.transforms for each in _PACKAGES.get(name, ()))]


def needed_flags(model: StoredModel) -> list[str]:
    """A value for each choice that has no default."""
    defaults, known = _choices(model, list(model.description.codec.transforms))
    needed = (key for key, values in known.items() if values and defaults[key] is None)
    return [f"--{key.replace('_', '-')}={known[key][0]}" for key in needed]


def write_example(
    model: StoredModel, folder: Path, subword_files: Mapping[Side, str], positions: int
) -> None:
    """`positions` is the length of the longest sequence that the exported model takes."""
    description, inference = model.description, model.description.inference
    codec = description.codec.settled(inference)
    chats = inference.chat is not False and codec.chat is not None
    tokenizer = codec.tokenizer_name or ""
    # A chat template takes the place of the transforms.
    names = [tokenizer] if chats else listed_transforms(codec)
    if codec.takes_any_affix:  # Such as Marian's `>>deu<<`.
        names = [*(each for each in ("prefix", "suffix") if each not in names), *names]
    before, after = names[: names.index(tokenizer)], names[names.index(tokenizer) + 1 :]
    lacking = [each for each in (*before, *after) if each not in _APPLIED and acts_outside_training(each)]
    lacking += _lacking_options(codec)
    defaults, known = _choices(model, [*before, *after])
    moses = codec.options.of("normalize").model_dump()
    settings = {
        "packages": packages_for(codec),
        "translates": codec.translates,
        "continues_lines": codec.continues_lines,
        "chat": chats,
        "defaults": defaults,
        "known": known,
        "before": [each for each in before if each in _APPLIED],
        "tokenizer": tokenizer or "words",
        "after": [each for each in after if each in _APPLIED],
        "lacking": lacking,
        "sides": {side: _side(codec, side, subword_files, chats=chats) for side in SIDES},
        "normalize": {"lang": moses.pop("src_lang")} | {k: v for k, v in moses.items() if k != "tgt_lang"},
        "context_length": description.context_length,
        "most_tokens": description.context_length if codec.translates else positions,
        "positions": positions,
        **inference.model_dump(include={"min_length", "max_length_ratio"}),
        **_framing(codec),
        **_decoding(description),
    }
    write_json(folder / SETTINGS_FILE, settings)
    (folder / EXAMPLE_FILE).write_bytes((files(__package__) / "ctranslate2_example.py").read_bytes())
    warn_of_lost_settings(inference, EXAMPLE_FILE, ("max_length_ratio",))
    if lacking:
        message = "%s cannot apply %s, so it runs only with --skip-transforms"
        logger.warning(message, EXAMPLE_FILE, ", ".join(lacking))


def _lacking_options(codec: TextCodec) -> Iterator[str]:
    if codec.tokenizer_name == "onmt_tokenize":
        options = codec.options.of("onmt_tokenize")
        yield from (
            f"onmt_tokenize's {key}" for key in ("gpt2_pretok", "mapped_tokens") if getattr(options, key)
        )


def _choices(model: StoredModel, transforms: list[str]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The example's flags with their defaults, and the values that the model knows for some of them."""
    codec, inference = model.description.codec, model.description.inference
    beam_size = inference.beam_size if inference.strategy == "beam" else 1
    defaults: dict[str, Any] = {"beam_size": beam_size, "max_length": inference.max_length}
    known: dict[str, list[str]] = {}
    for key in ("src_lang", "tgt_lang") if codec.languages else ():
        defaults[key], known[key] = getattr(inference, key), list(codec.languages)
    for key, affix in affixes_of(model).items():
        if key.partition("_")[2] in transforms and not (codec.continues_lines and key.startswith("tgt")):
            defaults[key], known[key] = affix.default, list(affix.known)
    return defaults, known


def _side(codec: TextCodec, side: Side, subword_files: Mapping[Side, str], *, chats: bool) -> dict[str, Any]:
    """The options of the example's tokenizer class."""
    if not isinstance(codec, NativeCodec):
        assert isinstance(codec, HFCodec)
        decoding = {"clean_up_tokenization_spaces": codec.cleaned_up("a .") != "a ."}
        return {
            "is_target": codec.translates and side == "tgt",
            "continues": not (codec.translates or chats),
            # Marian would join a translation by the source's model.
            "decoding": decoding | {"use_source_tokenizer": False},
        }
    owner = side if codec.translates else "src"
    model = codec.subwords.get(owner)
    options: dict[str, Any] = {"file": subword_files.get(owner), "end": codec.specials.eos_token}
    if codec.tokenizer_name == "onmt_tokenize":
        return options | {
            "arguments": codec.options.of("onmt_tokenize").arguments(owner),
            "file_key": model and ("bpe_model_path" if isinstance(model, Merges) else "sp_model_path"),
            "takes_breaks": isinstance(model, SubwordModel) and bool(model.split("\n")),
        }
    if isinstance(model, SubwordModel):
        options |= {"keeps_spaces": model.is_lossless, "marks_starts": model.marks_starts}
    return options


def _framing(codec: TextCodec) -> dict[str, Any]:
    """The special tokens around a source, and those that open an output, by language."""
    source, output = codec.vocabularies["src"].tokens_of, codec.output_vocabulary.tokens_of
    frames, openings = {}, {}
    for language in codec.languages or [""]:
        ids = codec.framed_source([-1], language, 9)
        frames[language] = [source(ids[: ids.index(-1)]), source(ids[ids.index(-1) + 1 :])]
        openings[language] = output(codec.opening(language))
    silent: list[int] = []
    before_prefix: list[int] = []
    if isinstance(codec, HFCodec) and codec.framing.follows_tokenizer:
        before, after = codec.tokenizer.frame(None)
        padding = [each for each in [codec.tokenizer.pad_id] if each is not None]
        silent, before_prefix = [*before, *after, *codec.languages.values(), *padding], before * bool(after)
    return {
        "frames": frames,
        "openings": openings,
        "starts_with_language": isinstance(codec, HFCodec) and codec.starts_with_language,
        "before_prefix": output(before_prefix),
        "silent": output(silent),
    }


def _decoding(description: ModelDescription) -> dict[str, Any]:
    codec, inference = description.codec, description.inference
    vocabulary = codec.output_vocabulary
    rules = token_rules(description.lineage.generation if description.lineage else {}, codec.end_ids)
    banned = [*((each,) for each in (*codec.unwritable_ids(), *rules.banned)), *rules.banned_runs]
    search = {
        **_strategy(inference),
        "repetition_penalty": inference.repetition_penalty,
        "no_repeat_ngram_size": inference.block_ngram_repeat,
        "disable_unk": inference.ban_unk_token and vocabulary.unknown_id is not None,
        "suppress_sequences": [vocabulary.tokens_of(ids) for ids in banned if max(ids) < len(vocabulary)],
        "end_token": vocabulary.tokens_of(codec.end_ids),
    }
    if rules.banned_first:
        logger.warning("%s does without the model's begin_suppress_tokens", EXAMPLE_FILE)
    forced_first = vocabulary.tokens_of(rules.forced_first[:1])
    return {"search": search, "forced_first": forced_first, "forces_end": bool(rules.forced_last)}


def _strategy(inference: InferenceConfig) -> dict[str, Any]:
    if inference.strategy == "sample":
        filters = {"sampling_topk": inference.top_k, "sampling_topp": inference.top_p or 1.0}
        return filters | {"sampling_temperature": inference.temperature}
    if inference.length_penalty == "wu":
        logger.warning("CTranslate2 lacks inference.length_penalty: wu, so %s drops it", EXAMPLE_FILE)
    return {"length_penalty": {"avg": inference.alpha, "none": 0.0, "wu": 1.0}[inference.length_penalty]}
