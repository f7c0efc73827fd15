"""`evaluate`, and opening the files on which a stored model is scored or calibrated."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from trainkit.api.metrics import checked_metrics, set_up_comet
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
from trainkit.config.sections.metrics import CORPUS_METRICS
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
from trainkit.records import Reading
from trainkit.scorers.texts import needs_reference

logger = logging.getLogger(__name__)

_DEFAULT_WINDOW = 512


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
    reading: Reading = "supervised",
) -> Corpus:
    codec = description.codec.settled(config)
    if tgt and (fields or window):
        raise UserError(
            f"--tgt pairs lines with those of --src; leave out {'--fields' if fields else '--window'}"
        )
    columns = None if tgt else table_fields(first_file(src), description, fields)
    if codec.translates and not tgt and columns is None and reading != "prompts":
        hint = "name them with --tgt, or a table's columns with --fields src=COLUMN,tgt=COLUMN"
        raise UserError(f"a translation model is scored against references; {hint}")
    if not tgt and columns is None:
        warn_of_table_as_text(Path(src))
    keys: dict[str, Any] = {"path_txt": src} if window else {"path_src": src, "path_tgt": tgt}
    keys = keys if columns is None else {"path": src, "fields": columns}
    keys |= config.model_dump(include={"src_lang", "tgt_lang"}) if codec.languages else {}
    document = Document(Origin(), {key: value for key, value in keys.items() if value})
    corpus = open_corpus(
        src, validate(document, CorpusConfig), codec.transforms, cache_folder(None), 0, reading
    )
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
    metrics: Sequence[str | dict[str, str]] | None = None,
    window: int | None = None,
    device: str = "auto",
    fields: Mapping[str, str] | None = None,
    base: str | PathLike[str] | None = None,
    backend: str = "auto",
    windows: int | None = None,
    compute_dtype: str = "auto",
    comet_model: str | PathLike[str] | None = None,
    comet_program: str | PathLike[str] | None = None,
    comet_batch_size: int | None = None,
    comet_device: str | None = None,
    **decoding: Any,
) -> dict[str, Any]:
    """Score a model as validation does, and return the keys of a `"valid"` row.

    A translation model needs `tgt` or a table of pairs, and gets all of BLEU, chrF and TER unless `metrics`
    names fewer. A language model scores each line as one sequence or, given `window`, the file as running
    text in windows of that many tokens; its row has a `note` on which tokens count. A FASTA record counts as
    a line or, given `window`, as a document. `fields` names a table's columns, and `base` an adapter's base.
    `windows` limits the number of windows, and `compute_dtype` is as in `predict`.

    `metrics` also score a language model's replies to prompts, and may name rewards: `exact_match`,
    `final_number`, `FILE.py:NAME`, `{"regex": PATTERN}` or `{"model": MODEL}`. The row has each one's mean.
    `comet`, `comet-kiwi`, `xcomet` and the `comet_` arguments are as in `score`. If no metric reads
    references, a translation model needs no `tgt`.
    """
    stored = open_model(model, base, backend).generative("predict tokens")
    description, config = stored.description, decoding_config(stored.description, decoding)
    description.codec.check_affixes(config)
    window = default_window(description) if window is None and windows is not None else window
    chosen = _chosen_metrics(description, metrics, window)
    chosen = set_up_comet(chosen, comet_model, comet_program, comet_batch_size, comet_device)
    check_windows(description, window, windows)
    files = fspath(src), fspath(tgt) if tgt else None
    answers = bool(chosen) and not (
        description.codec.translates and any(map(needs_reference, chosen.values()))
    )
    corpus = _scored_corpus(description, config, *files, window, fields, answers=answers)
    _warn_of_unused(decoding, description, config, corpus, decodes=bool(chosen))
    if description.knows_running_text and corpus.layout == "lines":
        hint = f"--window {description.context_length} scores a file as its validation did"
        logger.warning("This model was trained on running text, but each line is scored alone; %s", hint)
    description = as_scored(description, config, corpus, window)
    from trainkit.evaluation import EvalRanks, answer, decode, read_prompts, score

    prompts = read_prompts(corpus, description, config, chosen, cache_folder(None), "--metrics")
    row, name = {"event": "valid", "step": description.step}, fspath(src) if chosen else None
    if prompts and corpus.reading == "prompts" and not description.codec.translates:
        loaded = load_model(stored, device, compute_dtype)
        scores = answer(loaded, description, prompts, chosen, config, name=name)
        return row | {"corpus": corpus.name, **scores.figures}
    eval_set = make_eval_set(description, config, corpus, window and windows and window * windows)
    eval_set.prompts, loaded = prompts, load_model(stored, device, compute_dtype)
    if corpus.reading == "prompts":
        scores = decode(
            loaded, description, eval_set, chosen, config, EvalRanks(), translates_all=False, name=name
        )
        return row | {"corpus": corpus.name, "prompts": len(scores.translations), **scores.figures}
    scores = score(loaded, description, eval_set, chosen, config, name=name)
    if not math.isfinite(scores.figures["perplexity"]):
        raise RunError(f"{stored.name} has no finite perplexity on {fspath(src)}: {overflow_cause(loaded)}")
    row |= scores.figures
    return row if description.codec.translates else row | {"note": _scoring_note(description, corpus)}


def _chosen_metrics(
    description: ModelDescription, metrics: Sequence[Any] | None, window: int | None
) -> dict[str, Any]:
    """The metrics to compute, after checking that the arguments suit this kind of model."""
    translates = description.codec.translates
    if translates and window is not None:
        raise UserError("--window is for language models")
    if metrics and window is not None:
        raise UserError("running text has no prompts for --metrics to score; leave out one, or --window")
    return checked_metrics(CORPUS_METRICS if metrics is None and translates else metrics or ())


def _scored_corpus(
    description: ModelDescription,
    config: InferenceConfig,
    src: str,
    tgt: str | None,
    window: int | None,
    fields: Mapping[str, str] | None,
    *,
    answers: bool,
) -> Corpus:
    """If the model `answers` prompts, a table need not have the replies that a perplexity is of."""
    opened = partial(named_corpus, description, config, src, tgt, window, fields)
    try:
        corpus = opened()
        if not (answers and corpus.config.path and corpus.layout in ("documents", "lines")):
            return corpus
        reason = f"{src} names no replies"
    except UserError as error:
        if not answers:
            raise
        reason = str(error).splitlines()[0]
    prompts = opened("prompts")
    logger.info("The prompts are scored, but there is no perplexity: %s", reason)
    return prompts


def _warn_of_unused(
    given: Mapping[str, Any],
    description: ModelDescription,
    config: InferenceConfig,
    corpus: Corpus,
    *,
    decodes: bool,
) -> None:
    may_chat = decodes and description.codec.chat is not None
    is_listed = corpus.layout == "conversations"
    conditions = {
        "chat": corpus.layout == "prompts" or (may_chat and not is_listed),
        "system_prompt": may_chat and (is_listed or config.chat is not False),
        "n_best": False,
        "with_score": False,
    }

    def has_effect(key: str) -> bool:
        return conditions.get(key, decodes or "batch" in key or key.endswith(("_lang", "_prefix", "_suffix")))

    if unused := [key for key in given if not has_effect(key)]:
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
