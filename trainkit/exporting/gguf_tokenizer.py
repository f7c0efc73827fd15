"""A tokenizer as llama.cpp takes it: tables, and the name of a way of splitting that it has built in."""

import json
from collections.abc import Iterator
from typing import Any

from trainkit.data.published_codec import HFCodec
from trainkit.errors import UserError
from trainkit.text.pipeline import PIPELINE_FILE
from trainkit.text.pipeline_building import QWEN2_WORDS
from trainkit.text.sampling import WORD_START

_LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# The steps before the merges, as `_step_name` gives them, with whether whole words skip the merges.
_SPLITTERS = {
    (("bytes and words",), False): "gpt-2",
    (("digits", "bytes and words"), False): "smollm",
    ((QWEN2_WORDS, "bytes"), False): "qwen2",
    ((_LLAMA3_WORDS, "bytes"), True): "llama-bpe",
}


class GgufTokenizer:
    """Making one refuses a tokenizer that llama.cpp would split otherwise."""

    def __init__(self, codec: HFCodec) -> None:
        self._codec = codec
        pipeline = json.loads(codec.tokenizer.files().get(PIPELINE_FILE, b"{}"))
        model = pipeline.get("model", {})
        steps = tuple(map(_step_name, _steps(pipeline.get("pre_tokenizer"), "pretokenizers")))
        rewrites = tuple(map(_step_name, _steps(pipeline.get("normalizer"), "normalizers")))
        self._merges = [
            each.split(" ") if isinstance(each, str) else each for each in model.get("merges", [])
        ]
        self._splitter = _SPLITTERS.get((steps, bool(model.get("ignore_merges"))))
        self._adds_space = "space first" in (*rewrites, *steps)
        has_pieces = model.get("byte_fallback") and {*rewrites, *steps} <= {"space first", "spaces"}
        if model.get("type") != "BPE" or not (has_pieces or (self._splitter and rewrites in ((), ("NFC",)))):
            known = "GPT-2's, SmolLM's, Qwen's, Llama 3's, and SentencePiece's BPE with byte fallback"
            raise UserError(
                f"llama.cpp would split text otherwise than this tokenizer; trainkit writes {known}"
            )

    def add_to(self, writer: Any, gguf: Any) -> None:
        codec, tokenizer = self._codec, self._codec.tokenizer
        tokens = codec.output_vocabulary.tokens
        writer.add_tokenizer_model("gpt2" if self._splitter else "llama")
        writer.add_tokenizer_pre(self._splitter or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(list(self._types(gguf.TokenType)))
        if self._splitter:
            writer.add_token_merges([" ".join(each) for each in self._merges])
        else:
            # llama.cpp joins the pair whose piece scores highest, which must be the earliest merge.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([-float(ranks.get(each, len(self._merges))) for each in tokens])
            writer.add_add_space_prefix(self._adds_space)
        ends = codec.end_ids
        named = {
            "bos": tokenizer.start_id if codec.start_id is not None else tokenizer.bos_id,
            "eos": ends[0],
        }
        named |= {
            "unk": tokenizer.unk_id,
            "pad": tokenizer.pad_id,
            **dict(zip(("eot", "eom"), ends[1:], strict=False)),
        }
        for role, index in named.items():
            if index is not None and index < len(tokens):
                getattr(writer, f"add_{role}_token_id")(index)
        writer.add_add_bos_token(codec.start_id is not None)
        writer.add_add_eos_token(False)
        if templates := tokenizer.chat_templates:
            writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])

    def _types(self, kinds: Any) -> Iterator[int]:
        tokenizer, vocabulary = self._codec.tokenizer, self._codec.output_vocabulary
        fillers = set(vocabulary.filler_ids())
        for index, token in enumerate(vocabulary.tokens):
            if index in fillers:
                yield kinds.UNUSED
            elif index == vocabulary.unknown_id:
                yield kinds.UNKNOWN
            elif index in tokenizer.added_ids:
                yield kinds.CONTROL if index in tokenizer.special_ids else kinds.USER_DEFINED
            else:
                is_byte = not self._splitter and len(token) == 6 and token.startswith("<0x")
                yield kinds.BYTE if is_byte else kinds.NORMAL


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(key, [part])


def _step_name(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes and words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return str(pattern)
        case {"type": "Metaspace", "prepend_scheme": scheme} if step["replacement"] == WORD_START:
            return "spaces" if scheme == "never" else "space first"
        case {"type": "Prepend"} if step["prepend"] == WORD_START:
            return "space first"
        case {"type": "Replace", "pattern": {"String": " "}} if step["content"] == WORD_START:
            return "spaces"
    return str(step["type"])
