"""What several commands ask of a stored model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from trainkit.config.distributed import DeviceName
from trainkit.config.document import Document, Origin
from trainkit.config.inference import InferenceConfig
from trainkit.config.loader import validate
from trainkit.config.merge import TYPES
from trainkit.data.published_codec import HFCodec
from trainkit.data.suitability import check_languages
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel
from trainkit.text.columns import Row
from trainkit.text.layouts import KNOWN_COLUMNS, OPTIONAL_ROLES
from trainkit.text.tables import read_rows, table_kind

if TYPE_CHECKING:
    import torch

    from trainkit.model.transformer import NativeModel

logger = logging.getLogger(__name__)


def decoding_config(description: ModelDescription, choices: dict[str, Any]) -> InferenceConfig:
    document = Document(Origin(), description.inference.defaults_under(choices) | choices)
    config = validate(document, InferenceConfig)
    # A model without language tokens may have been saved with a language, which is not the caller's choice.
    languages = config.model_dump() if description.codec.languages else choices
    check_languages(
        description.codec, {f"--{side}-lang": languages.get(f"{side}_lang") for side in ("src", "tgt")}
    )
    return config


def table_fields(
    path: Path, description: ModelDescription, fields: Mapping[str, str] | None
) -> dict[str, str] | None:
    """The columns by role if the file is to be read as a table; empty if their names are to tell.

    To a model that has only known lines of text, a file is lines by any name, unless given `fields`.
    """
    if fields:
        return dict(fields)
    trained = description.reading.fields
    if not table_kind(path) or (trained is None and not isinstance(description.codec, HFCodec)):
        return None
    rows = read_rows(path, [*trained.values(), *KNOWN_COLUMNS]) if trained else ()
    first = next((Row(cells, str(path)) for _, cells in rows if isinstance(cells, dict)), None)
    if not (trained and first and any(map(first.has, trained.values()))):
        return {}
    return {role: name for role, name in trained.items() if role not in OPTIONAL_ROLES or first.has(name)}


def warn_of_table_as_text(path: Path) -> None:
    """For a file to which `table_fields` gave no columns."""
    if table_kind(path):
        logger.warning(
            "%s is read as plain text; to read it as a table, name its columns with --fields", path
        )


def parse_device(name: str) -> "torch.device":
    if name not in get_args(DeviceName):
        raise UserError(f"`{name}` is not a device; choose from {', '.join(get_args(DeviceName))}")
    from trainkit.model.placement import pick_device

    return pick_device(name)


def overflow_cause(model: "NativeModel") -> str:
    if str(next(model.parameters()).dtype) == "torch.float16":
        return "the model overflows fp16; pass --compute-dtype bf16 or fp32"
    return "its training has diverged; name an earlier step"


def load_model(model: StoredModel, device: str, compute_dtype: str = "auto") -> "NativeModel":
    """Under `int8`, which is for the weights, the activations are as under `auto`."""
    kinds = ("auto", *TYPES, "int8")
    if compute_dtype not in kinds:
        raise UserError(f"`{compute_dtype}` is not a type to compute in; choose from {', '.join(kinds)}")
    place = parse_device(device)
    import torch

    from trainkit.formats.compute_type import auto_compute_type
    from trainkit.formats.model_folder import read_model

    dtype = (
        getattr(torch, TYPES[compute_dtype]) if compute_dtype in TYPES else auto_compute_type(model, place)
    )
    return read_model(model, place, dtype, in_int8=compute_dtype == "int8")
