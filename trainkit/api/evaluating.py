"""`evaluate`."""

import logging
import math
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from trainkit.api.corpora import as_scored, check_windows, default_window, make_eval_set, named_corpus
from trainkit.api.stored import decoding_config, load_model, overflow_cause
from trainkit.config.transforms import PROMPT_END
from trainkit.data.corpus import Corpus
from trainkit.errors import RunError, UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import open_model
from trainkit.text.words import NEWLINE

logger = logging.getLogger(__name__)

_METRICS = ("bleu", "chrf", "ter")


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
    windows: int | None = None,
    compute_dtype: str = "auto",
    **decoding: Any,
) -> dict[str, Any]:
    """Scores a model as validation does, and returns the keys of a `"valid"` row.

    A translation model needs `tgt` or a table of pairs, and gets all of BLEU, chrF and TER unless `metrics`
    names fewer. A language model scores each line as one sequence or, given `window`, the file as running
    text in windows of that many tokens; its row has a `note` on which tokens count. A FASTA record counts as
    a line or, given `window`, as a document. `fields` names a table's columns, and `base` an adapter's base.
    `windows` scores only so many, and `compute_dtype` is as in `predict`.
    """
    stored = open_model(model, base)
    description, config = stored.description, decoding_config(stored.description, decoding)
    description.codec.check_affixes(config)
    window = default_window(description) if window is None and windows is not None else window
    chosen = _chosen_metrics(description, metrics, window)
    check_windows(description, window, windows)
    corpus = named_corpus(description, config, fspath(src), fspath(tgt) if tgt else None, window, fields)
    _warn_of_idle(decoding, decodes=bool(chosen), chats=corpus.layout == "prompts")
    if description.knows_running_text and corpus.layout == "lines":
        hint = f"--window {description.context_length} scores a file as its validation did"
        logger.warning("This model was trained on running text, but each line is scored alone; %s", hint)
    description = as_scored(description, config, corpus, window)
    eval_set = make_eval_set(description, config, corpus, window and windows and window * windows)
    from trainkit.evaluation.scores import score

    ready, name = load_model(stored, device, compute_dtype), fspath(src) if chosen else None
    scores = score(ready, description, eval_set, chosen, config, name=name)
    if not math.isfinite(scores.figures["perplexity"]):
        raise RunError(f"{stored.name} has no finite perplexity on {fspath(src)}: {overflow_cause(ready)}")
    row = {"event": "valid", "step": description.step, **scores.figures}
    return row if description.codec.translates else row | {"note": _scoring_note(description, corpus)}


def _chosen_metrics(
    description: ModelDescription, metrics: Sequence[str] | None, window: int | None
) -> list[str]:
    """Refuses the arguments that do not suit this kind of model."""
    translates = description.codec.translates
    if translates and window is not None:
        raise UserError("--window is for language models")
    if not translates and metrics:
        raise UserError("a language model is scored by its loss alone; leave out --metrics")
    chosen = [name.lower() for name in (_METRICS if metrics is None and translates else metrics or ())]
    if unknown := set(chosen) - set(_METRICS):
        raise UserError(f"`{min(unknown)}` is not a metric; choose from {', '.join(_METRICS)}")
    return chosen


def _warn_of_idle(decoding: Mapping[str, Any], *, decodes: bool, chats: bool) -> None:
    def acts(key: str) -> bool:
        if key in ("chat", "n_best", "with_score", "system_prompt"):
            return key == "chat" and chats
        return decodes or "batch" in key or key.endswith(("_lang", "_prefix", "_suffix"))

    if idle := [key for key in decoding if not acts(key)]:
        logger.warning("%s has no effect on these scores", ", ".join(idle))


def _scoring_note(description: ModelDescription, corpus: Corpus) -> str:
    codec, masks = description.codec, description.reading.masks_prompts
    has_start = codec.start_id is not None
    if corpus.is_running_text:
        ends = f"line breaks ({NEWLINE}) and each file's end token are scored"
        ends = "each record's end token is scored" if corpus.fasta_files or corpus.config.path else ends
        opening = "opens with an unscored start token" if has_start else "reads on from the token before it"
        return f"Running text in windows of {description.context_length} tokens: each {opening}; {ends}."
    is_exchange = corpus.layout in ("prompts", "conversations")
    if corpus.layout != "lines" and (is_exchange if masks is None else masks):
        form = "in the chat template" if is_exchange and codec.chat else "as plain text"
        return f"Each example is one sequence, {form}: only the replies and their end tokens are scored."
    if PROMPT_END in corpus.transforms:
        return (
            "Each line is one sequence: only what follows its response pattern, and its end token, is scored."
        )
    unit = "record" if corpus.fasta_files else "line" if corpus.layout == "lines" else "example"
    given = "its start token" if has_start else "its first token"
    return f"Each {unit} is one sequence: {given} is given and not scored, and its end token is scored."
