"""`predict`."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from trainkit.api.models import (
    decoding_config,
    load_model,
    overflow_cause,
    table_fields,
    warn_of_table_as_text,
)
from trainkit.data.corpus.corpora import warn_of_unsplit_fasta
from trainkit.data.corpus.span import Conversation, texts_of
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import open_model
from trainkit.readers.examples import conversation, read_examples
from trainkit.readers.fasta import detect_fasta, read_sequences
from trainkit.readers.lines import LineReader, decode_each
from trainkit.seeds import draw_seed

if TYPE_CHECKING:
    from trainkit.generation.predictor import Prediction

logger = logging.getLogger(__name__)

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
_Inputs: TypeAlias = tuple[str, Iterator[str | Conversation]]
"""What each input is called, and the inputs."""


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
    compute_dtype: str = "auto",
    **decoding: Any,
) -> Iterator[str]:
    """Yields `n_best` output lines for each input, in order, reading `lines` as it goes.

    A translation model translates each line, and a language model continues or answers it. An input may
    also be a list of messages, and `lines` the `Path` of a text file, a FASTA file or a table, whose columns
    `fields` names. `decoding` takes the keys of a recipe's `inference:` section. `name` is what warnings
    call the input. With `interactive`, each line is answered before the next is read. With `fasta`, each
    line is the sequence of a FASTA record, and warnings count records. `base` says where an adapter's is.
    `compute_dtype` is fp32, bf16, fp16, or int8, which quantizes the weights as they are read. `auto` is fp32
    on the CPU, and on an accelerator the type that the model was trained or is stored in.
    """
    if isinstance(lines, str):
        raise UserError("`lines` is one string; pass a list of lines, or the Path of a file")
    stored = open_model(model, base)
    description, config = stored.description, decoding_config(stored.description, decoding)
    description.codec.check_affixes(config)
    from trainkit.generation.predictor import LINES_AT_ONCE, Predictor, chat_format

    chats = chat_format(description.codec, config) is not None
    if config.system_prompt and not chats:
        logger.warning("system_prompt has no effect without a chat template")
    if isinstance(lines, PathLike):
        unit, inputs = _read_file(Path(lines), description, fields, chats=chats)
    elif fields:
        raise UserError("--fields names the columns of a table; give the table with --src")
    else:
        unit, inputs = "record" if fasta else "line", _given(lines, name)
    if unit == "record":
        warn_of_unsplit_fasta(name, description.codec.transforms)
    if lacking := ", ".join(stored.lacking):
        logger.warning("trainkit decodes without these of the model's generation settings: %s", lacking)
    if config.strategy == "sample" and config.seed < 0:
        config = config.model_copy(update={"seed": draw_seed()})
        logger.info("Sampling with seed %d", config.seed)
    ready = load_model(stored, device, compute_dtype)
    found = Predictor(ready, description, config).predict(
        inputs, name, 1 if interactive else LINES_AT_ONCE, unit=unit
    )
    return (
        prediction.with_scores if config.with_score else prediction.text
        for own in _refusing_overflow(found, f"{name}: {unit}", overflow_cause(ready))
        for prediction in own
    )


def _refusing_overflow(
    found: Iterable[list["Prediction"]], where: str, cause: str
) -> Iterator[list["Prediction"]]:
    """Such a line would come out blank, or as one token over and over."""
    for number, own in enumerate(found, start=1):
        if not math.isfinite(own[0].score):
            raise UserError(f"{where} {number} gets no finite score: {cause}")
        yield own


def _given(prompts: Iterable[Prompt], name: str) -> Iterator[str | Conversation]:
    for number, prompt in enumerate(prompts, start=1):
        if isinstance(prompt, str):
            yield prompt.removesuffix("\n").removesuffix("\r")
        else:
            yield Conversation(conversation(prompt, f"{name}:{number}"))


def _read_file(
    path: Path, description: ModelDescription, fields: Mapping[str, str] | None, *, chats: bool
) -> _Inputs:
    if (columns := table_fields(path, description, fields)) is not None:
        examples = read_examples(path, columns, needs_reply=False)
        return "row", (_prompt(example, chats=chats) for _, example in examples)
    warn_of_table_as_text(path)
    is_fasta, lines = detect_fasta(path, LineReader(path, str(path)))
    if is_fasta:
        return "record", (sequence.decode() for _, sequence in read_sequences(lines, str(path)))
    return "line", _given(decode_each(lines, str(path)), str(path))


def _prompt(example: dict[str, Any], *, chats: bool) -> str | Conversation:
    """Without a template, a prompt alone is plain text, as it is in training."""
    is_plain = not chats and not {"messages", "system", "history"} & example.keys()
    return (not is_plain and Conversation.of(example)) or texts_of(example)["src"]
