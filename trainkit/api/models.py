"""What several commands share: loading a stored model, and checking where one may be written."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from trainkit.config.loading.document import Document, Origin
from trainkit.config.loading.loader import validate
from trainkit.config.merge import MERGE_FILE, TYPES
from trainkit.config.sections.distributed import DeviceName
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.transform_options import SuffixConfig
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.data.encoding import check_languages
from trainkit.errors import UserError
from trainkit.formats.description import CONFIG_FILE, ModelDescription
from trainkit.formats.opening import StoredModel
from trainkit.hub.models import SIDE_FILES
from trainkit.hub.weight_files import ADAPTER_FILES, WEIGHT_FILES
from trainkit.readers.columns import KNOWN_COLUMNS, OPTIONAL_ROLES, Row
from trainkit.readers.examples import read_rows, table_kind
from trainkit.readers.words import NEWLINE
from trainkit.runs.folder import ADAPTER_CONFIG_FILE, RunFolder
from trainkit.runs.manifest import MANIFEST_FILE
from trainkit.storage import check_not_current, drafts_of

if TYPE_CHECKING:
    import torch

    from trainkit.adapters.packing import SharedWeights
    from trainkit.models.base import Model

logger = logging.getLogger(__name__)

Name = str | PathLike[str]

_SIDE_FILE_BYTES = 32 * 2**20
# Every file that an output may hold. Any other belongs to the user.
_MODEL_FILES = (
    *(CONFIG_FILE, ADAPTER_CONFIG_FILE, MERGE_FILE, *SIDE_FILES, *WEIGHT_FILES, *ADAPTER_FILES),
    *("*.safetensors", "pytorch_model-*.bin", "*.model", "*.codes", "*.tiktoken"),
    *("model.bin", "*vocabulary.json", "example.json"),
)
# Users have files of these names too. An export's are known by a phrase.
_MARKED_FILES = {"README.md": b"Exported with trainkit", "example.py": b"Runs the CTranslate2 model in this"}


def dtype_name(name: str | None) -> str | None:
    """torch's name for a `--dtype`."""
    if name is not None and TYPES.get(name, name) not in TYPES.values():
        raise UserError(f"`{name}` is not a dtype to write in; choose from {', '.join(TYPES)}")
    return name and TYPES.get(name, name)


def check_output(folder: Path, inputs: Iterable[Path], force: bool) -> None:
    """Check that `folder` is new or an earlier output: all of it is replaced, so that no old weights stay."""
    path = folder.resolve()
    if any(each.is_relative_to(path) or path.is_relative_to(each) for each in _with_link_targets(inputs)):
        raise UserError(f"{folder} holds an input or its base, or lies within them; choose another --output")
    if re.fullmatch(r"step_\d+|best", path.name) and RunFolder(path.parent).steps():
        raise UserError(f"{folder} would be taken for a checkpoint of its run; choose another --output")
    if folder.is_file():
        raise UserError(f"{folder} is a file; --output takes a folder")
    check_not_current(folder)
    for draft in drafts_of(path):
        logger.warning("%s is from a command that was killed, unless it still runs; delete it", draft)
    if not folder.exists() or not any(folder.iterdir()):
        return
    if not force:
        raise UserError(f"{folder} already exists; pass --force to replace it")
    is_model = any((folder / name).is_file() for name in (CONFIG_FILE, ADAPTER_CONFIG_FILE))
    known = model_files(folder)
    others = sorted(each for each in folder.rglob("*") if each.is_file() and each not in known)
    if others or not is_model or (path.parent / MANIFEST_FILE).exists():
        what = (
            f"holds {others[0].name}, which is not part of a model" if others else "is not an earlier output"
        )
        raise UserError(f"{folder} {what}, so even --force leaves it alone; choose another --output")


def model_files(folder: Path) -> set[Path]:
    own = (folder / name for name, mark in _MARKED_FILES.items() if _holds(folder / name, mark))
    return {*own, *(each for pattern in _MODEL_FILES for each in folder.glob(pattern))}


def _holds(path: Path, mark: bytes) -> bool:
    return path.is_file() and mark in path.read_bytes()


def _with_link_targets(inputs: Iterable[Path]) -> Iterator[Path]:
    """Also yield the targets of symlinks, since replacing one would change the model."""
    for path in inputs:
        yield path
        yield from (each.resolve() for each in path.glob("*") if each.is_symlink() and each.is_file())


def check_disk_space(output: Path, weight_bytes: int) -> None:
    path = next(each for each in output.resolve().parents if each.exists())
    needed = weight_bytes + _SIDE_FILE_BYTES
    if (free := shutil.disk_usage(path).free) < needed:
        sizes = f"the output needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free in {path}"
        raise UserError(f"not enough disk space: {sizes}; make room, or choose another --output")


def warn_of_lost_transforms(codec: TextCodec) -> None:
    """Warn of the transforms that an export loses, since other tools run only the tokenizer."""
    lost = [name for name in codec.transforms if name != codec.tokenizer_name]
    # Training adds this suffix by itself, so the user may never have heard of the transform.
    if "suffix" in lost and codec.options.of("suffix", codec.keys) == SuffixConfig(src_suffix=NEWLINE):
        lost.remove("suffix")
        logger.warning("The model expects a line break after each prompt; in other tools, add it yourself")
    if lost:
        logger.warning("The output does not apply these transforms of the model: %s", ", ".join(lost))


def warn_of_lacking(stored: StoredModel, name: str = "the model") -> None:
    if unsupported := ", ".join(stored.lacking):
        logger.warning("trainkit ignores these generation settings of %s: %s", name, unsupported)


def decoding_config(description: ModelDescription, choices: dict[str, Any]) -> InferenceConfig:
    document = Document(Origin(), description.inference.defaults_under(choices, are_flags=True) | choices)
    config = validate(document, InferenceConfig)
    description.check_decoding(config)
    # A model without language tokens may have been saved with a language, which is not the caller's choice.
    languages = config.model_dump() if description.codec.languages else choices
    check_languages(
        description.codec, {f"--{side}-lang": languages.get(f"{side}_lang") for side in ("src", "tgt")}
    )
    return config


def table_fields(
    path: Path, description: ModelDescription, fields: Mapping[str, str] | None
) -> dict[str, str] | None:
    """The columns by role if the file is to be read as a table, else None. Empty means by their names.

    For a model trained only on lines of text, any file is lines, unless `fields` is given.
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
    """Warn if a file for which `table_fields` gave None looks like a table."""
    if table_kind(path):
        logger.warning(
            "%s is read as plain text; to read it as a table, name its columns with --fields", path
        )


def parse_device(name: str, beyond_webgpu: str | None = None) -> "torch.device":
    if name not in get_args(DeviceName):
        raise UserError(f"`{name}` is not a device; choose from {', '.join(get_args(DeviceName))}")
    from trainkit.kernels.device import pick_device

    return pick_device(name, beyond_webgpu=beyond_webgpu)


def overflow_cause(model: "Model") -> str:
    if str(next(model.parameters()).dtype) == "torch.float16":
        return "the model overflows fp16; pass --compute-dtype bf16 or fp32"
    return "its training has diverged; name an earlier step"


def load_model(
    model: StoredModel, device: str, compute_dtype: str = "auto", shared: "SharedWeights | None" = None
) -> "Model":
    """Load a model for inference. `int8` quantizes the weights, and `dynamic-int8` their inputs too."""
    kinds = ("auto", *TYPES, "int8", "dynamic-int8")
    if compute_dtype not in kinds:
        raise UserError(f"`{compute_dtype}` is not a dtype to compute in; choose from {', '.join(kinds)}")
    torch_device = parse_device(device)
    import torch

    from trainkit.formats.model_folder import auto_compute_type, read_model

    if compute_dtype == "dynamic-int8":
        if torch_device.type != "cpu":
            raise UserError("dynamic-int8 has kernels only for the CPU; choose int8, or pass --device cpu")
        return read_model(model, torch_device, int8="dynamic-int8")
    if compute_dtype in TYPES:
        return read_model(model, torch_device, getattr(torch, TYPES[compute_dtype]), shared=shared)
    dtype = auto_compute_type(model, torch_device)
    return read_model(
        model, torch_device, dtype, int8="int8" if compute_dtype == "int8" else None, shared=shared
    )
