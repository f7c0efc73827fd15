"""Keeps local paths and secrets out of the files that are uploaded. The local export stays as it is."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.hub.weight_files import MAX_HEADER_BYTES
from trainkit.tokenization.hf_settings import json_bytes

# What `transformers` and training scripts leave in a config. No loader needs them.
_PRIVATE_KEY = re.compile(
    r"_?name_or_path|.*_dir|token|(hf|hub|access|auth|use_auth)_token|.*(api_key|password)"
)
# These hold text of the model's, such as a token `/no/think`.
_TEXT_KEY = re.compile(r".*_tokens?(_decoder)?|stop_strings|chat_template")
_PATH = re.compile(r"(/[^/\s]+/|~/|\.\.?/|[A-Za-z]:\\|file://)[^\n]+")
_HUB_TOKEN = rb"hf_[A-Za-z0-9]{34}(?![A-Za-z0-9])"
# A shorter one, such as /root, may be a token of the vocabulary, or occur among weights by chance.
_SHORTEST_PATH = 8


def redacted(path: Path) -> Path | bytes:
    """The file, or its content without the paths and credentials that its kind is known to record."""
    if path.name.endswith("config.json"):
        config = json.loads(path.read_bytes())
        return path if (kept := _without_private(config)) == config else json_bytes(kept)
    return _without_training_paths(path) if path.suffix in (".model", ".spm") else path


def _without_private(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_private(each) for each in value if not _is_path(each)]
    if not isinstance(value, dict):
        return value
    return {
        key: each if _TEXT_KEY.fullmatch(key) else _without_private(each)
        for key, each in value.items()
        if not (isinstance(each, str) and _PRIVATE_KEY.fullmatch(key))
        and (_TEXT_KEY.fullmatch(key) or not _is_path(each))
    }


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and _PATH.fullmatch(value) is not None


def _without_training_paths(path: Path) -> Path | bytes:
    """A SentencePiece model records the files that it was trained on, and where it was written."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:  # tiktoken's file has this suffix too.
        return path
    size = model.ByteSize()
    for part, fields in (
        ("trainer_spec", ("input", "model_prefix")),
        ("normalizer_spec", ("normalization_rule_tsv",)),
        ("denormalizer_spec", ("normalization_rule_tsv",)),
    ):
        for field in fields if model.HasField(part) else ():
            getattr(model, part).ClearField(field)
    return path if model.ByteSize() == size else model.SerializeToString()


def check_nothing_private(files: Mapping[str, Path | bytes], paths: Iterable[str], token: str) -> None:
    """Refuses files that still hold one of the paths or a hub token, as a system prompt might."""
    known = {*paths, str(Path.cwd()), os.path.expanduser("~")}  # noqa: PTH111 (Path.home may raise)
    long = sorted(each for each in known if len(each) >= _SHORTEST_PATH and len(Path(each).parts) > 2)
    for name, file in files.items():
        content = _text_of(file)
        if token.encode() in content or re.search(_HUB_TOKEN, content):
            found = "a hub token"
        elif path := next((each for each in long if _holds(content, each)), None):
            found = f"the local path {path}"
        else:
            continue
        hint = "take it out of the model's system prompt, chat template or config"
        raise UserError(f"nothing was uploaded, as {name} holds {found}; {hint}")


def _holds(content: bytes, path: str) -> bool:
    spellings = {os.fsencode(path), json.dumps(path)[1:-1].encode()}
    return any(re.search(re.escape(each) + rb"(?![\w-])", content) for each in spellings)


def _text_of(file: Path | bytes) -> bytes:
    """A file of weights has its text in its header."""
    if isinstance(file, bytes):
        return file
    with file.open("rb") as opened:
        return opened.read(-1 if file.suffix == ".json" else MAX_HEADER_BYTES)
