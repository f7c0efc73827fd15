"""`evaluate`, and opening the files on which a stored model is scored or calibrated."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from trainkit.api.models import (
    decoding_config,
    load_model,
    overflow_cause,
    table_fields,
    warn_of_table_as_text,
)
from trainkit.config.loading.document import Document, Origin
from trainkit.config.loading.loader import validate
from trainkit.config.loading.paths import is_on_hub
from trainkit.config.sections.data import CorpusConfig
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.transforms import PROMPT_END
from trainkit.data.batching import BatchRule
from trainkit.data.codec.hf import HFCodec
from trainkit.data.corpus.corpora import Corpus, open_corpus
from trainkit.data.corpus.index import cache_folder
from trainkit.data.corpus.sources import local_files
from trainkit.data.eval_set import EvalSet
from trainkit.errors import RunError, UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import open_model
from trainkit.readers.words import NEWLINE

logger = logging.getLogger(__name__)

_DEFAULT_WINDOW = 512
_METRICS = ("bleu", "chrf", "ter")


def default_window(description: ModelDescription) -> int:
    return min(_DEFAULT_WINDOW, description.architecture.n_positions or _DEFAULT_WINDOW)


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
    codec = description.codec.settled(config)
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
    """The description with the caller's decoding options and window applied to its codec."""
    codec = description.codec.settled(config)
    if config.chat and codec.chat is None:
        raise UserError("this model has no chat template; leave out --chat")
    if config.chat is False and corpus.layout == "prompts" and isinstance(codec, HFCodec):
        codec = codec.amended([], None, None)
    return replace(description, codec=codec, context_length=window or description.context_length)


def make_eval_set(
    description: ModelDescription, config: InferenceConfig, corpus: Corpus, max_tokens: int | None
) -> EvalSet:
    """`description` must come from `as_scored`."""
    rule, masks = BatchRule(config.batch_size, config.batch_unit), description.reading.masks_prompts
    eval_set = EvalSet(corpus, description.codec, description.context_length, rule, masks, max_tokens)
    eval_set.check_not_empty()
    return eval_set


def evaluate(
    model: str | PathLike[str],
    src: str | PathLike[str],
    tgt: str | PathLike[str] | None = None,
    *,
    metrics: Sequence[str] | None = None,
    window: int | None = None,
    device: str = "auto",
    fields: Mapping[str, str] | None = None,
    base: str | PathLike[str] | None = None,
    backend: str = "auto",
    windows: int | None = None,
    compute_dtype: str = "auto",
    **decoding: Any,
) -> dict[str, Any]:
    """Score a model as validation does, and return the keys of a `"valid"` row.

    A translation model needs `tgt` or a table of pairs, and gets all of BLEU, chrF and TER unless `metrics`
    names fewer. A language model scores each line as one sequence or, given `window`, the file as running
    text in windows of that many tokens; its row has a `note` on which tokens count. A FASTA record counts as
    a line or, given `window`, as a document. `fields` names a table's columns, and `base` an adapter's base.
    `windows` limits the number of windows, and `compute_dtype` is as in `predict`.
    """
    stored = open_model(model, base, backend).generative("predict tokens")
    description, config = stored.description, decoding_config(stored.description, decoding)
    description.codec.check_affixes(config)
    window = default_window(description) if window is None and windows is not None else window
    chosen = _chosen_metrics(description, metrics, window)
    check_windows(description, window, windows)
    corpus = named_corpus(description, config, fspath(src), fspath(tgt) if tgt else None, window, fields)
    _warn_of_unused(decoding, decodes=bool(chosen), chats=corpus.layout == "prompts")
    if description.knows_running_text and corpus.layout == "lines":
        hint = f"--window {description.context_length} scores a file as its validation did"
        logger.warning("This model was trained on running text, but each line is scored alone; %s", hint)
    description = as_scored(description, config, corpus, window)
    eval_set = make_eval_set(description, config, corpus, window and windows and window * windows)
    from trainkit.evaluation import score

    loaded, name = load_model(stored, device, compute_dtype), fspath(src) if chosen else None
    scores = score(loaded, description, eval_set, chosen, config, name=name)
    if not math.isfinite(scores.figures["perplexity"]):
        raise RunError(f"{stored.name} has no finite perplexity on {fspath(src)}: {overflow_cause(loaded)}")
    row = {"event": "valid", "step": description.step, **scores.figures}
    return row if description.codec.translates else row | {"note": _scoring_note(description, corpus)}


def _chosen_metrics(
    description: ModelDescription, metrics: Sequence[str] | None, window: int | None
) -> list[str]:
    """The metrics to compute, after checking that the arguments suit this kind of model."""
    translates = description.codec.translates
    if translates and window is not None:
        raise UserError("--window is for language models")
    if not translates and metrics:
        raise UserError("a language model is scored by its loss alone; leave out --metrics")
    chosen = [name.lower() for name in (_METRICS if metrics is None and translates else metrics or ())]
    if unknown := set(chosen) - set(_METRICS):
        raise UserError(f"`{min(unknown)}` is not a metric; choose from {', '.join(_METRICS)}")
    return chosen


def _warn_of_unused(decoding: Mapping[str, Any], *, decodes: bool, chats: bool) -> None:
    def has_effect(key: str) -> bool:
        if key in ("chat", "n_best", "with_score", "system_prompt"):
            return key == "chat" and chats
        return decodes or "batch" in key or key.endswith(("_lang", "_prefix", "_suffix"))

    if unused := [key for key in decoding if not has_effect(key)]:
        logger.warning("%s has no effect on these scores", ", ".join(unused))


def _scoring_note(description: ModelDescription, corpus: Corpus) -> str:
    codec, masks = description.codec, description.reading.masks_prompts
    has_start = codec.start_id is not None
    if corpus.is_running_text:
        ends = f"line breaks ({NEWLINE}) and each file's end token are scored"
        ends = "each record's end token is scored" if corpus.fasta_files or corpus.config.path else ends
        opening = "opens with an unscored start token" if has_start else "reads on from the token before it"
        return f"Running text in windows of {description.context_length} tokens: each {opening}; {ends}."
    is_dialogue = corpus.layout in ("prompts", "conversations")
    if corpus.layout != "lines" and (is_dialogue if masks is None else masks):
        form = "in the chat template" if is_dialogue and codec.chat else "as plain text"
        return f"Each example is one sequence, {form}: only the replies and their end tokens are scored."
    if PROMPT_END in corpus.transforms:
        return (
            "Each line is one sequence: only what follows its response pattern, and its end token, is scored."
        )
    unit = "record" if corpus.fasta_files else "line" if corpus.layout == "lines" else "example"
    given = "its start token" if has_start else "its first token"
    return f"Each {unit} is one sequence: {given} is given and not scored, and its end token is scored."
