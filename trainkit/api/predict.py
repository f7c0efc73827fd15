"""`trainkit.predict`: translates, continues or answers lines of text with a stored model."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from trainkit.api.ensembles import open_ensemble
from trainkit.api.models import (
    decoding_config,
    load_model,
    overflow_cause,
    table_fields,
    warn_of_lacking,
    warn_of_table_as_text,
)
from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.corpus.corpora import warn_of_unsplit_fasta
from trainkit.data.corpus.span import Conversation, texts_of
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import open_model
from trainkit.readers.examples import conversation, read_examples
from trainkit.readers.fasta import detect_fasta, read_sequences
from trainkit.readers.lines import LineReader, decode_each, read_lines
from trainkit.readers.words import NEWLINE
from trainkit.seeds import draw_seed

if TYPE_CHECKING:
    from trainkit.generation.predictor import Prediction

logger = logging.getLogger(__name__)

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
# What the model is given, and the input's columns.
_Row: TypeAlias = tuple[str | Conversation, Mapping[str, Any]]


def predict(
    model: str | PathLike[str],
    lines: Iterable[Prompt] | PathLike[str],
    *,
    device: str = "auto",
    name: str = "input",
    interactive: bool = False,
    fasta: bool = False,
    fields: Mapping[str, str] | None = None,
    base: str | PathLike[str] | None = None,
    backend: str = "auto",
    compute_dtype: str = "auto",
    as_jsonl: bool = False,
    tgt: Iterable[str] | PathLike[str] | None = None,
    ensemble: Sequence[str | PathLike[str]] = (),
    avg_raw_probs: bool = False,
    document: bool = False,
    glossary: str | PathLike[str] | Mapping[str, str] | None = None,
    report_align: bool = False,
    **decoding: Any,
) -> Iterator[str]:
    """Yields `n_best` output lines for each input, in order, reading `lines` as it goes.

    A translation model translates each line, and a language model continues or answers it. An input may
    also be a list of messages, and `lines` the `Path` of a text file, a FASTA file or a table, whose columns
    `fields` names. `decoding` takes the keys of a recipe's `inference:` section. `name` is what warnings
    call the input. With `interactive`, each line is answered before the next is read. With `fasta`, each
    line is the sequence of a FASTA record, and warnings count records. `base` is an adapter's base model.
    `compute_dtype` is fp32, bf16, fp16, int8, which quantizes the weights as they are read, or dynamic-int8,
    which on the CPU quantizes the activations too. `auto` is fp32 on the CPU, and on an accelerator the type
    that the model was trained or is stored in. `backend` is auto, native or transformers.
    With `as_jsonl`, each line is a JSON object: the input's columns, `text`, `score` and `finish_reason`.
    With `tgt`, a translation model writes nothing itself: each of those lines comes back with its score.
    The models of `ensemble` decode together with `model`, by the mean of their log-probabilities, or with
    `avg_raw_probs` of their probabilities. With `document`, the lines are one document, or each row of a
    table is one, and keep their layout and markup. `glossary` is a file or a mapping of terms and their
    translations. `report_align` adds ` ||| ` and the word alignment to each line.
    """
    if isinstance(lines, str):
        raise UserError("`lines` is one string; pass a list of lines, or the Path of a file")
    stored = open_model(model, base, backend).generative("write text")
    description, config = stored.description, decoding_config(stored.description, decoding)
    description.codec.check_affixes(config)
    modes = {"document": document, "glossary": glossary is not None, "report_align": report_align}
    asked = [key for key, is_on in modes.items() if is_on]
    if tgt is not None:
        _check_scores_pairs(description, [*decoding, *asked], tgt)
    _check_modes(description, config, asked)
    others = open_ensemble(stored, ensemble, backend, avg_raw_probs=avg_raw_probs)
    shortest = min(each.description.context_length for each in (stored, *others))
    description = replace(description, context_length=shortest)
    from trainkit.generation.documents.glossary import Glossary
    from trainkit.generation.ensemble import Ensemble
    from trainkit.generation.predictor import LINES_AT_ONCE, Predictor, chat_format

    terms = None if glossary is None else Glossary.of(glossary)
    has_template = chat_format(description.codec, config) is not None
    if config.system_prompt and not has_template:
        logger.warning("system_prompt has no effect without a chat template")
    if isinstance(lines, PathLike):
        unit, rows = _read_file(Path(lines), description, fields, has_template=has_template)
    elif fields:
        raise UserError("--fields names the columns of a table; give the table with --src")
    else:
        unit, rows = "record" if fasta else "line", _read_prompts(lines, name)
    if unit == "record":
        warn_of_unsplit_fasta(name, description.codec.transforms)
    warn_of_lacking(stored)
    if config.strategy == "sample" and config.seed < 0 and tgt is None:
        config = config.model_copy(update={"seed": draw_seed()})
        logger.info("Sampling with seed %d", config.seed)
    loaded = Ensemble([load_model(each, device, compute_dtype) for each in (stored, *others)], avg_raw_probs)
    rows, copies = tee(rows)
    inputs = (each for each, _ in rows)
    if tgt is None:
        predictor, at_once = Predictor(loaded, description, config), 1 if interactive else LINES_AT_ONCE
        predictor.reports_links = report_align
        translate = partial(predictor.predict, name=name, at_once=at_once, unit=unit, glossary=terms)
        if document:
            from trainkit.generation.documents.lines import by_line

            results = by_line(inputs, translate, are_apart=interactive or unit != "line")
        else:
            results = translate(inputs)
        checked = _check_finite(results, f"{name}: {unit}", overflow_cause(loaded.models[0]))
    else:
        from trainkit.generation.pair_scores import PairScorer

        targets = (
            read_lines(Path(tgt)) if isinstance(tgt, PathLike) else (each.rstrip("\r\n") for each in tgt)
        )
        checked = (
            [each] for each in PairScorer(loaded, description, config).predictions(inputs, targets, name)
        )
        config = config.model_copy(update={"with_score": True})
    return (
        _as_json(columns, each, alignment) if as_jsonl else _as_line(each, alignment, config)
        for n_best, (source, columns) in zip(checked, copies, strict=True)
        for each in n_best
        for alignment in [each.alignment(str(source)) if report_align else None]
    )


def _as_line(prediction: "Prediction", alignment: str | None, config: InferenceConfig) -> str:
    line = prediction.with_scores if config.with_score else prediction.text
    return line if alignment is None else f"{line} ||| {alignment}"


def _check_modes(description: ModelDescription, config: InferenceConfig, asked: Sequence[str]) -> None:
    flags = [f"--{each.replace('_', '-')}" for each in asked]
    if flags and not description.codec.translates:
        raise UserError(f"{flags[0]} is for translation models, and this is a language model; leave it out")
    if "report_align" in asked and len(asked) > 1:
        raise UserError(f"--report-align aligns the model's own words, which {flags[0]} changes; choose one")
    if "document" in asked and config.n_best > 1:
        raise UserError("--document writes one translation of the text; set --n-best 1")


def _check_scores_pairs(description: ModelDescription, decoding: Iterable[str], tgt: object) -> None:
    if isinstance(tgt, str):
        raise UserError("`tgt` is one string; pass a list of lines, or the Path of a file")
    if isinstance(tgt, PathLike) and not Path(tgt).exists():
        raise UserError(f"no such file: {tgt}")
    if not description.codec.translates:
        raise UserError("--tgt scores translations; `evaluate` scores a language model's replies")
    used = ("length_penalty", "alpha", "with_score", "batch_", "src_", "tgt_")
    if unused := [key for key in decoding if not key.startswith(used)]:
        raise UserError(f"{unused[0]} has no effect with --tgt, where nothing is searched for; leave it out")


def _as_json(columns: Mapping[str, Any], prediction: "Prediction", alignment: str | None) -> str:
    """A column that has the name of one of ours gets `input_` before it."""
    ours = {
        "text": prediction.text.replace(NEWLINE, "\n"),
        "score": prediction.score,
        **({} if prediction.estimate is None else {"estimate": prediction.estimate}),
        "finish_reason": prediction.finish_reason,
        **({} if alignment is None else {"alignment": alignment}),
    }
    row = {}
    for column, value in columns.items():
        name = column
        while name in ours or (name != column and name in columns):
            name = f"input_{name}"
        row[name] = value
    # JSON has no NaN or infinity. A Parquet file may also hold dates, decimals and bytes.
    plain = json.loads(json.dumps(row | ours, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, ensure_ascii=False)


def _check_finite(
    results: Iterable[list["Prediction"]], where: str, cause: str
) -> Iterator[list["Prediction"]]:
    """Raises at the first line without a finite score, which would be blank or repeat one token."""
    for number, n_best in enumerate(results, start=1):
        if not math.isfinite(n_best[0].score):
            raise UserError(f"{where} {number} gets no finite score: {cause}")
        yield n_best


def _read_prompts(prompts: Iterable[Prompt], name: str) -> Iterator[_Row]:
    for number, prompt in enumerate(prompts, start=1):
        if isinstance(prompt, str):
            line = prompt.removesuffix("\n").removesuffix("\r")
            yield line, {"input": line}
        else:
            yield Conversation(conversation(prompt, f"{name}:{number}")), {"messages": prompt}


def _read_file(
    path: Path, description: ModelDescription, fields: Mapping[str, str] | None, *, has_template: bool
) -> tuple[str, Iterator[_Row]]:
    """What messages call one input (a row, a record or a line), and the inputs."""
    if (columns := table_fields(path, description, fields)) is not None:
        cells: list[dict[str, Any]] = []
        examples = read_examples(path, columns, needs_reply=False, on_row=cells.append)
        rows = ((_prompt(example, has_template=has_template), cells.pop()) for _, example in examples)
        return "row", _without_empty_end(rows)
    warn_of_table_as_text(path)
    is_fasta, lines = detect_fasta(path, LineReader(path, str(path)))
    if is_fasta:
        return "record", _read_prompts(
            (each.decode() for _, each in read_sequences(lines, str(path))), str(path)
        )
    return "line", _read_prompts(decode_each(lines, str(path)), str(path))


def _without_empty_end(rows: Iterable[_Row]) -> Iterator[_Row]:
    """A spreadsheet saves rows of bare separators after its last. Before it they keep outputs in line.

    With one column there are no separators, and an empty row is an empty prompt, as a line would be.
    """
    empty, width = list[_Row](), 0
    for row in rows:
        empty.append(row)
        if row[1]:
            yield from empty
            empty, width = [], max(width, len(row[1]))
    yield from empty if width < 2 else ()


def _prompt(example: dict[str, Any], *, has_template: bool) -> str | Conversation:
    """A table row's input. Without a chat template, a lone prompt is plain text, as in training."""
    is_plain = not has_template and not {"messages", "system", "history"} & example.keys()
    return (not is_plain and Conversation.of(example)) or texts_of(example)["src"]
