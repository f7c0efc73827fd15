"""The files on which a stored model is scored or calibrated."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.api.stored import table_fields, warn_of_table_as_text
from trainkit.config.data import CorpusConfig
from trainkit.config.document import Document, Origin
from trainkit.config.inference import InferenceConfig
from trainkit.config.loader import validate
from trainkit.config.paths import is_on_hub
from trainkit.data.batching import BatchRule
from trainkit.data.corpus import Corpus, open_corpus
from trainkit.data.index import cache_folder
from trainkit.data.published_codec import HFCodec
from trainkit.data.scoring_set import EvalSet
from trainkit.data.sources import local_files
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.text.words import NEWLINE

_USUAL_WINDOW = 512


def default_window(description: ModelDescription) -> int:
    return min(_USUAL_WINDOW, description.architecture.n_positions or _USUAL_WINDOW)


def check_windows(description: ModelDescription, window: int | None, windows: int | None) -> None:
    positions = description.architecture.n_positions
    if window is not None and not 0 < window <= (positions or window):
        raise UserError(f"--window must be at least 1{f', and at most {positions}' if positions else ''}")
    if windows is not None and windows < 1:
        raise UserError("--windows must be at least 1")


def first_file(name: str) -> Path:
    return local_files([name])[0] if is_on_hub(name) else Path(name)


def named_corpus(
    description: ModelDescription,
    config: InferenceConfig,
    src: str,
    tgt: str | None,
    window: int | None,
    fields: Mapping[str, str] | None,
) -> Corpus:
    codec = description.codec
    if tgt and (fields or window):
        raise UserError(
            f"--tgt pairs lines with those of --src; leave out {'--fields' if fields else '--window'}"
        )
    columns = None if tgt else table_fields(first_file(src), description, fields)
    if codec.translates and not tgt and columns is None:
        hint = "name them with --tgt, or a table's columns with --fields src=COLUMN,tgt=COLUMN"
        raise UserError(f"a translation model is scored against references; {hint}")
    if not tgt and columns is None:
        warn_of_table_as_text(Path(src))
    keys: dict[str, Any] = {"path_txt": src} if window else {"path_src": src, "path_tgt": tgt}
    keys = keys if columns is None else {"path": src, "fields": columns}
    keys |= config.model_dump(include={"src_lang", "tgt_lang"}) if codec.languages else {}
    document = Document(Origin(), {key: value for key, value in keys.items() if value})
    corpus = open_corpus(src, validate(document, CorpusConfig), codec.transforms, cache_folder(None))
    if window and not corpus.is_running_text:
        raise UserError(f"--window is for running text, but {src} holds {corpus.layout}; leave it out")
    has_breaks = isinstance(codec, HFCodec) or NEWLINE in codec.output_vocabulary
    if corpus.layout == "running text" and not (has_breaks or corpus.fasta_files):
        raise UserError("--window scores line breaks, and this model has no token for them; leave it out")
    return corpus


def as_scored(
    description: ModelDescription, config: InferenceConfig, corpus: Corpus, window: int | None
) -> ModelDescription:
    codec = description.codec.settled(config)
    if config.chat and codec.chat is None:
        raise UserError("this model has no chat template; leave out --chat")
    if config.chat is False and corpus.layout == "prompts" and isinstance(codec, HFCodec):
        codec = codec.amended([], None, None)
    return replace(description, codec=codec, context_length=window or description.context_length)


def make_eval_set(
    description: ModelDescription, config: InferenceConfig, corpus: Corpus, most_tokens: int | None
) -> EvalSet:
    """`description` is what `as_scored` gave."""
    rule, masks = BatchRule(config.batch_size, config.batch_unit), description.reading.masks_prompts
    eval_set = EvalSet(corpus, description.codec, description.context_length, rule, masks, most_tokens)
    eval_set.check_not_empty()
    return eval_set
