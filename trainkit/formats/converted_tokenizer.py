"""A language model's own SentencePiece tokenizer as a Hugging Face one that gives the same ids."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainkit.data.codec import NativeCodec, TextCodec
from trainkit.data.published_codec import Framing, HFCodec
from trainkit.storage import write_json
from trainkit.text.pipeline import PIPELINE_FILE
from trainkit.text.published import HFTokenizer
from trainkit.text.sampling import WORD_START
from trainkit.text.subwords import SubwordModel
from trainkit.text.tokenizer_settings import GENERIC, TOKENIZER_CONFIG_FILE, AddedToken
from trainkit.text.words import NEWLINE


def to_hf_codec(codec: TextCodec) -> HFCodec | None:
    """None unless it is BPE that changes no text and puts no space before a line, as others' tools have."""
    if not isinstance(codec, NativeCodec) or codec.translates or codec.tokenizer_name != "sentencepiece":
        return None
    model, specials = codec.subwords["src"], codec.specials
    assert isinstance(model, SubwordModel)
    if not model.is_lossless or model.kind != "bpe" or model.marks_starts:
        return None
    if not all(map(codec.output_vocabulary.__contains__, model.pieces())):
        return None
    roles = {
        "bos_token": specials.start_token,
        "eos_token": specials.eos_token,
        "unk_token": specials.unk_token,
    }
    config = {
        "tokenizer_class": GENERIC,
        **roles,
        "pad_token": specials.pad_token,
        "split_special_tokens": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, PIPELINE_FILE), _pipeline(codec, model))
        write_json(Path(folder, TOKENIZER_CONFIG_FILE), {key: each for key, each in config.items() if each})
        tokenizer = HFTokenizer.load(Path(folder))
    return HFCodec.of(tokenizer, codec.sizes[0], Framing((codec.end_id,)), translates=False)


def _pipeline(codec: NativeCodec, model: SubwordModel) -> dict[str, Any]:
    vocabulary, specials = codec.output_vocabulary, codec.specials
    added = [AddedToken(each, special=True) for each in specials.special_tokens()]
    added += [AddedToken(each) for each in model.training_options()["user_defined_symbols"]]
    start = [] if codec.start_id is None else [{"SpecialToken": {"id": specials.start_token, "type_id": 0}}]
    first, second = ([*start, {"Sequence": {"id": each, "type_id": 0}}] for each in "AB")
    starts = {
        specials.start_token: {
            "id": specials.start_token,
            "ids": [codec.start_id],
            "tokens": [specials.start_token],
        }
    }
    spaces = {"type": "Replace", "pattern": {"String": WORD_START}, "content": " "}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[each.content], **asdict(each)} for each in added],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": WORD_START},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first + second,
            "special_tokens": starts if start else {},
        },
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "vocab": {"\n" if each == NEWLINE else each: at for at, each in enumerate(vocabulary.tokens)},
            "merges": model.merges(),
            "unk_token": specials.unk_token,
            "fuse_unk": True,
            "byte_fallback": model.has_bytes,
        },
    }
