"""A tokenizer as GGUF metadata. llama.cpp runs only the pre-tokenizers that it has built in."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.formats.hf.folder import with_system_prompt
from trainkit.tokenization.hf_settings import PIPELINE_FILE
from trainkit.tokenization.sentencepiece import WORD_START

logger = logging.getLogger(__name__)

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_WORDS = _QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def _cased_words(suffix: str, digits: str) -> str:
    """A pattern that starts a new word at a capital letter."""
    start, upper, lower = (
        r"[^\r\n\p{L}\p{N}]?",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    )
    words = f"{start}{upper}*{lower}+{suffix}|{start}{upper}+{lower}*{suffix}"
    return words + rf"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# llama.cpp's built-in pre-tokenizers, by their steps (see `_step_name`) and the BPE's `ignore_merges`.
_PRE_TOKENIZERS = {
    (("bytes and words",), False): "gpt-2",
    (("digits", "bytes and words"), False): "smollm",
    ((_QWEN2_WORDS, "bytes"), False): "qwen2",
    ((_LLAMA3_WORDS, "bytes"), True): "llama-bpe",
    ((_LLAMA3_WORDS, "bytes"), False): "dbrx",
    ((_cased_words("", ""), "bytes"), True): "tekken",
    ((_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}"), "bytes"), False): "gpt-4o",
}
# Under such a name, llama.cpp drops the whitespace after special tokens, and needs these tokens to exist.
_PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def add_tokenizer(writer: Any, gguf: Any, codec: HFCodec, name: str, system_prompt: str | None) -> None:
    """Writes the tokens, merges and pre-tokenizer, unless llama.cpp would tokenize differently."""
    pipeline = json.loads(codec.tokenizer.files().get(PIPELINE_FILE, b"{}"))
    model, tokens = pipeline.get("model", {}), codec.output_vocabulary.tokens
    steps = _steps(pipeline.get("pre_tokenizer"), "pretokenizers")
    normalizers = _steps(pipeline.get("normalizer"), "normalizers")
    pre_tokenizer = _PRE_TOKENIZERS.get((steps, bool(model.get("ignore_merges"))))
    if "spaces" in normalizers:  # None is left to split at.
        steps = tuple(each for each in steps if each != "split at spaces")
    has_pieces = model.get("byte_fallback") and {*normalizers, *steps} <= {"space first", "spaces"}
    if model.get("type") != "BPE" or not (has_pieces or (pre_tokenizer and normalizers in ((), ("NFC",)))):
        known = f"{', '.join(_PRE_TOKENIZERS.values())}, and SentencePiece's BPE with byte fallback"
        raise UserError(f"llama.cpp would tokenize differently from this tokenizer; trainkit writes {known}")
    if pre_tokenizer in ("tekken", "gpt-4o"):
        logger.warning("llama.cpp splits some words with combining marks or non-ASCII capitals differently")
    writer.add_name(_model_name(name, pipeline.get("added_tokens", [])))
    merges = [each.split(" ") if isinstance(each, str) else each for each in model.get("merges", [])]
    writer.add_tokenizer_model("gpt2" if pre_tokenizer else "llama")
    writer.add_tokenizer_pre(pre_tokenizer or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(list(_token_types(codec, gguf.TokenType, has_bytes=not pre_tokenizer)))
    if pre_tokenizer:
        writer.add_token_merges([" ".join(each) for each in merges])
    else:
        # llama.cpp joins the pair whose piece scores highest, which must be the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(each, len(merges))) for each in tokens])
        writer.add_add_space_prefix("space first" in (*normalizers, *steps))
    _add_special_ids(writer, codec)
    if templates := with_system_prompt(codec.tokenizer.chat_templates, system_prompt):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def _model_name(name: str, added: list[dict[str, Any]]) -> str:
    """GGUF cannot say which tokens take in the whitespace beside them, so llama.cpp goes by the name."""
    stripping = [each["content"] for each in added if each.get("lstrip") or each.get("rstrip")]
    is_stripping = {each["content"] for each in added if each.get("rstrip")}
    if "</s>" in is_stripping and {each["content"] for each in added} >= _PHI3_TOKENS:
        return name if _PHI3_NAME.search(name) else f"{name} (Phi-3)"
    if stripping:
        message = "llama.cpp keeps the whitespace beside %d token(s), such as %s, which this tokenizer drops"
        logger.warning(message, len(stripping), stripping[0])
    return _PHI3_NAME.sub(r"\1_3", name)


def _add_special_ids(writer: Any, codec: HFCodec) -> None:
    tokenizer, (end, *other_ends) = codec.tokenizer, codec.end_ids
    start = tokenizer.start_id if codec.start_id is not None else tokenizer.bos_id
    ids = {"bos": start, "eos": end, "unk": tokenizer.unk_id, "pad": tokenizer.pad_id}
    for role, index in (*ids.items(), *zip(("eot", "eom"), other_ends, strict=False)):
        if index is not None and index < len(codec.output_vocabulary.tokens):
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(codec.start_id is not None)
    writer.add_add_eos_token(False)


def _token_types(codec: HFCodec, kinds: Any, *, has_bytes: bool) -> Iterator[int]:
    tokenizer, vocabulary = codec.tokenizer, codec.output_vocabulary
    fillers = set(vocabulary.filler_ids())
    for index, token in enumerate(vocabulary.tokens):
        if index in fillers:
            yield kinds.UNUSED
        elif index == vocabulary.unknown_id:
            yield kinds.UNKNOWN
        elif has_bytes and not token.strip(WORD_START):
            yield kinds.NORMAL  # Gemma lists runs of spaces as added tokens, which llama.cpp would print raw.
        elif index in tokenizer.added_ids:
            yield kinds.CONTROL if index in tokenizer.special_ids else kinds.USER_DEFINED
        else:
            yield kinds.BYTE if has_bytes and len(token) == 6 and token.startswith("<0x") else kinds.NORMAL


def _steps(part: dict[str, Any] | None, key: str) -> tuple[str, ...]:
    return () if part is None else tuple(map(_step_name, part.get(key, [part])))


def _step_name(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes and words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return str(pattern)
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": pattern}}:
            return str(pattern)  # The same, as each known pattern matches all of a text.
        case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
            return "split at spaces"
        case {"type": "Metaspace", "prepend_scheme": scheme} if step["replacement"] == WORD_START:
            return "spaces" if scheme == "never" else "space first"
        case {"type": "Prepend"} if step["prepend"] == WORD_START:
            return "space first"
        case {"type": "Replace", "pattern": {"String": " "}} if step["content"] == WORD_START:
            return "spaces"
    return str(step["type"])
