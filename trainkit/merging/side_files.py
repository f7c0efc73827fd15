"""Reads, copies and updates the tokenizer and generation settings of a Hugging Face folder of any family."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.formats.hf.generation import GENERATION_FILE, as_list
from trainkit.hub.models import SIDE_FILES
from trainkit.storage import write_json
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.hf_settings import (
    PIPELINE_FILE,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG_FILE,
    AddedToken,
    read_json,
    read_optional_json,
    read_settings,
    read_text,
)
from trainkit.tokenization.sentencepiece import SubwordModel

_END = "eos_token_id"

Tokens = list[str | None]
"""By id. None is an id that no token has."""


@dataclass(frozen=True)
class TokenizerInfo:
    """What a merge needs of a tokenizer.

    `tokens` are by side, and empty without a tokenizer; a Hugging Face model has only `src`. `ends` are the
    EOS tokens. `added_tokens` are matched verbatim in text. `can_grow` says that tokens can be added, and
    `takes_pieces` that a further subword in the vocabulary changes no text's ids.
    """

    tokens: Mapping[str, Tokens]
    specials: frozenset[str] = frozenset()
    ends: tuple[str, ...] = ()
    chat_template: str | None = None
    can_chat: bool = False
    can_grow: bool = False
    added_tokens: frozenset[str] = frozenset()
    takes_pieces: bool = True


def read_tokenizer_info(folder: Path, config: Mapping[str, Any]) -> TokenizerInfo:
    pipeline = read_json(folder / PIPELINE_FILE) if (folder / PIPELINE_FILE).exists() else None
    try:
        settings = read_settings(folder, pipeline)
        by_id = _pipeline_tokens(pipeline) if pipeline else _older_tokens(folder)
        by_id |= {index: each.content for index, each in settings.added.items() if by_id}
        tokens = [by_id.get(index) for index in range(max(by_id, default=-1) + 1)]
        ends = [by_id[index] for index in as_list(_generation(folder, config).get(_END)) if index in by_id]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"a file of this tokenizer lacks an entry, or has one of the wrong kind ({error!r})"
        raise UserError(f"{folder}: {problem}; fetch it again") from error
    added = [each.content for each in settings.added.values()]
    return TokenizerInfo(
        {"src": tokens},
        frozenset(each.content for each in settings.added.values() if each.special),
        tuple(ends),
        settings.templates.get("default"),
        can_chat=bool(tokens),
        can_grow=pipeline is not None,
        added_tokens=frozenset([*added, *(each["content"] for each in _added(pipeline))]),
        takes_pieces=takes_pieces(pipeline),
    )


def takes_pieces(pipeline: Mapping[str, Any] | None) -> bool:
    """Whether a further subword changes no text's ids.

    In BPE a piece is reached only by its merge, and a further word replaces only the unknown token.
    """
    model = (pipeline or {}).get("model", {})
    return model.get("type") == "WordLevel" or ("merges" in model and not model.get("ignore_merges"))


def _added(pipeline: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return list((pipeline or {}).get("added_tokens", []))


def _pipeline_tokens(pipeline: Mapping[str, Any]) -> dict[int, str]:
    vocab = pipeline["model"]["vocab"]
    pairs = vocab.items() if isinstance(vocab, dict) else ((each[0], at) for at, each in enumerate(vocab))
    added = {each["id"]: each["content"] for each in pipeline.get("added_tokens", [])}
    return {index: token for token, index in pairs} | added


def _older_tokens(folder: Path) -> dict[int, str]:
    try:
        return {index: each for index, each in enumerate(HFTokenizer.load(folder).tokens) if each}
    except UserError:
        pass
    if (folder / "vocab.json").exists():
        return {index: token for token, index in read_json(folder / "vocab.json").items()}
    if (folder / "vocab.txt").exists():
        return dict(enumerate(read_text(folder / "vocab.txt").removesuffix("\n").split("\n")))
    pieces = min(folder.glob("*.model"), default=None)
    return dict(enumerate(SubwordModel.load(pieces).pieces())) if pieces else {}


def _generation(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    generation = read_optional_json(folder / GENERATION_FILE)
    ids = {key: value for key, value in config.items() if key.endswith("_token_id") and value is not None}
    return {_END: ids.get(_END)} | generation if generation else ids


def copy_side_files(source: Path, folder: Path) -> None:
    """Copies all but the weights and config.json. A family's remote code is copied too, and never run."""
    has_code = "auto_map" in read_json(source / "config.json")
    for pattern in (*SIDE_FILES, "*.tiktoken", *["*.py"] * has_code):
        for file in source.glob(pattern):
            copy = folder / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    config = read_optional_json(folder / TOKENIZER_CONFIG_FILE)
    # transformers has saved where the tokenizer's files were on its author's machine.
    if paths := [
        key for key in config if key.endswith(("_file", "_path")) and str(config[key]).startswith("/")
    ]:
        write_json(folder / TOKENIZER_CONFIG_FILE, {key: config[key] for key in config if key not in paths})


def add_tokens(
    folder: Path, tokens: Mapping[int, str], specials: Collection[str], pieces: Collection[str]
) -> None:
    """Adds tokens by id. The `pieces` only get an id, so text splits as before; the others match verbatim."""
    verbatim = {index: text for index, text in tokens.items() if text not in pieces}
    added = {index: asdict(AddedToken(text, special=text in specials)) for index, text in verbatim.items()}
    pipeline = read_json(folder / PIPELINE_FILE)
    if pieces:  # An added token that the model lacks would be numbered after them.
        pipeline["model"]["vocab"] |= {each["content"]: each["id"] for each in _added(pipeline)}
        pipeline["model"]["vocab"] |= {text: index for index, text in tokens.items()}
    pipeline.setdefault("added_tokens", []).extend({"id": index, **each} for index, each in added.items())
    write_json(folder / PIPELINE_FILE, pipeline)
    if "added_tokens_decoder" in (config := read_optional_json(folder / TOKENIZER_CONFIG_FILE)):
        config["added_tokens_decoder"] |= {str(index): each for index, each in added.items()}
        write_json(folder / TOKENIZER_CONFIG_FILE, config)


def set_template(folder: Path, text: str) -> None:
    (folder / TEMPLATE_FILE).write_bytes(text.encode())
    (folder / "chat_template.json").unlink(missing_ok=True)
    shutil.rmtree(folder / TEMPLATE_FOLDER, ignore_errors=True)
    if "chat_template" in (config := read_optional_json(folder / TOKENIZER_CONFIG_FILE)):
        write_json(folder / TOKENIZER_CONFIG_FILE, config | {"chat_template": text})


def add_end_ids(folder: Path, config: Mapping[str, Any], ids: Sequence[int]) -> None:
    generation = _generation(folder, config)
    known = as_list(generation.get(_END))
    if len(ends := list(dict.fromkeys([*known, *ids]))) > len(known):
        # This flag would let transformers 4 put the keys of config.json in place of these.
        generation.pop("_from_model_config", None)
        write_json(folder / GENERATION_FILE, generation | {_END: ends})
