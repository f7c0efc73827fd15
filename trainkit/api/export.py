"""`export`: a stored model in another tool's format, and on the hub."""

import logging
from os import PathLike
from pathlib import Path

from trainkit.api.models import check_output, warn_of_lost_transforms
from trainkit.config.merge import TYPES
from trainkit.errors import RunError, UserError
from trainkit.exporting.model_card import CARD_FILE, model_card
from trainkit.exporting.provenance import Provenance
from trainkit.exporting.publishing import publish
from trainkit.exporting.translation.plan import is_scratch_translator
from trainkit.formats.opening import StoredModel, open_model
from trainkit.hub.upload import Destination
from trainkit.specs.backend import require_native
from trainkit.storage import check_not_existing, replacing, replacing_folder

logger = logging.getLogger(__name__)

# Each format's names for the dtypes that it supports.
_TYPES = {
    "hf": TYPES,
    "peft": TYPES,
    "gguf": {
        "fp16": "F16",
        "q8_0": "Q8_0",
        "q4_k_m": "Q4_K_M",
        "q4_0": "Q4_0",
        "bf16": "BF16",
        "fp32": "F32",
    },
    "gguf-lora": {"fp32": "F32", "bf16": "BF16", "fp16": "F16"},
    "ctranslate2": TYPES | {"int8": "int8"},
}
_GGUF_DEFAULTS = {"gguf": "fp16", "gguf-lora": "fp32"}
_SPELLINGS = {long: short for short, long in TYPES.items()} | {"f16": "fp16", "f32": "fp32", "float": "fp32"}


def export(
    model: str | PathLike[str],
    output: str | PathLike[str],
    *,
    format: str = "hf",
    dtype: str | None = None,
    base: str | PathLike[str] | None = None,
    backend: str = "auto",
    original_base: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    force: bool = False,
) -> Path:
    """Export a model for `transformers` (`hf`), llama.cpp (`gguf`, a file) or `ctranslate2`.

    Any adapter is merged in. `peft` and `gguf-lora` export the adapter alone. `dtype` is fp32, bf16 or fp16,
    for `gguf` also q8_0, q4_k_m or q4_0, and for CTranslate2 int8. Unset, `gguf` is fp16, a Hugging Face
    model keeps its dtypes in `hf`, and all else is fp32. In `gguf`, a quantized model's layers keep their
    codes, and `dtype`, by default q8_0, is for its other matrices. `base` says where an adapter's base is.
    `original_base` merges a QLoRA adapter into the unquantized weights. `backend` is auto, native or
    transformers.

    `push_to_hub` names a repository to which the export is then uploaded, with a model card. It must be
    private, or with `public` public, and is created if need be.
    """
    if format not in _TYPES:
        raise UserError(f"`{format}` is not a format; choose from {', '.join(_TYPES)}")
    if format not in _GGUF_DEFAULTS and Path(output).suffix.lower() == ".gguf":
        raise UserError(
            f"{output} would be a folder in the {format} format; pass --format gguf, or another name"
        )
    types = _TYPES[format]
    if dtype is not None and (dtype := _SPELLINGS.get(dtype.lower(), dtype.lower())) not in types:
        raise UserError(f"`{dtype}` is not a dtype to export {format} in; choose from {', '.join(types)}")
    if public and push_to_hub is None:
        raise UserError("--public goes only with --push-to-hub; name a repository, or leave it out")
    destination = None if push_to_hub is None else Destination.checked(push_to_hub, public=public)
    stored, target = open_model(model, base, backend), Path(output)
    if format != "hf":
        stored.generative(f"be exported as {format}")
    if format in ("gguf", "ctranslate2"):
        require_native(stored.description.architecture, format, "export it as hf, and convert that")
    if format == "gguf-lora":
        require_native(stored.description.architecture, "gguf", "export it as peft, and convert that")
    adapter, merges = stored.description.adapter, format not in ("peft", "gguf-lora")
    if original_base and not (merges and adapter and adapter.adaptation.quantized):
        raise UserError("--original-base is for merging a QLoRA adapter into a full model; leave it out")
    if stored.is_quantized and format not in ("hf", "gguf"):
        raise UserError(f"{model} is quantized already; export the model that it was made from")
    if stored.is_quantized and format == "hf":
        logger.warning("%s is quantized, and the export holds its dequantized weights", model)
    elif stored.is_quantized:
        dtype = dtype or "q8_0"
    origin = Provenance.of(stored) if destination else None  # Now, as a live run may prune its checkpoints.
    if format in _GGUF_DEFAULTS:
        _check_gguf_output(target, force)
        name = Path(destination.name if destination else stored.name.partition("@")[0]).name
        _export_file(stored, target, format, types[dtype or _GGUF_DEFAULTS[format]], name, original_base)
        if stored.is_quantized:
            logger.info("The quantized layers keep their codes, and the other matrices are in %s", dtype)
    else:
        check_output(target, stored.folders, force)
        _export_folder(stored, target, format, dtype and types[dtype], original_base)
    # These two apply the transforms, and say themselves what they cannot.
    if format != "ctranslate2" and not (format == "hf" and is_scratch_translator(stored.description)):
        warn_of_lost_transforms(stored.description.codec)
    if destination and origin:
        try:
            publish(stored, origin, target, format, destination)
        except (RunError, UserError) as error:
            retry = f"The export is in {target}. To try again, run the same command with --force"
            raise type(error)(f"{error}\n{retry}") from error
    return target


def _check_gguf_output(path: Path, force: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder; a GGUF model is one file, such as {path / 'model.gguf'}")
    if not force:
        check_not_existing(path)
    if path.exists():
        with path.open("rb") as file:
            if file.read(4) not in (b"GGUF", b""):
                raise UserError(
                    f"{path} is not a GGUF file, so even --force leaves it alone; choose another --output"
                )


def _export_file(
    model: StoredModel, path: Path, format: str, type_name: str, name: str, original_base: bool
) -> None:
    from trainkit.exporting.gguf import write_gguf
    from trainkit.exporting.gguf_lora import write_gguf_lora

    with replacing(path) as draft:
        if format == "gguf":
            write_gguf(model, draft, type_name, name, original_base=original_base)
        else:
            write_gguf_lora(model, draft, type_name, name)


def _export_folder(
    model: StoredModel, folder: Path, format: str, type_name: str | None, original_base: bool
) -> None:
    import torch

    from trainkit.exporting.ctranslate2 import write_ctranslate2
    from trainkit.exporting.hf import write_hf_model
    from trainkit.exporting.peft import write_peft_adapter
    from trainkit.exporting.translation.folder import write_translation_model

    dtype = getattr(torch, type_name) if type_name else None
    with replacing_folder(folder) as draft:
        if format == "ctranslate2":
            write_ctranslate2(model, draft, type_name or "float32", original_base=original_base)
        elif format == "hf" and is_scratch_translator(model.description):
            write_translation_model(model, draft, dtype or torch.float32, original_base=original_base)
            card = model_card(model, Provenance.of(model), folder.resolve().name, format)
            (draft / CARD_FILE).write_text(card, encoding="utf-8")
        elif format == "hf":
            write_hf_model(model, draft, dtype, original_base=original_base)
        else:
            write_peft_adapter(model, draft, dtype)
