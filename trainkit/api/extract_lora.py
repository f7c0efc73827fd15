"""`merge --extract-lora`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trainkit.api.models import check_disk_space, check_output, dtype_name, parse_device
from trainkit.errors import UserError
from trainkit.exporting.hf import checked_cast
from trainkit.exporting.peft import write_peft_adapter
from trainkit.formats.opening import StoredModel, open_model
from trainkit.formats.tensor_files import write_streamed
from trainkit.formats.weights import ADAPTER_FILE
from trainkit.merging.extraction import extract
from trainkit.storage import replacing_folder

logger = logging.getLogger(__name__)


def extract_adapter(
    names: Sequence[str],
    base: str | None,
    rank: int,
    folder: Path,
    dtype: str | None,
    device: str,
    force: bool,
) -> dict[str, Any]:
    """Over a Hugging Face base the adapter is PEFT's, and over any other trainkit's."""
    if len(names) != 1 or not base:
        raise UserError("--extract-lora takes one model, and the --base that it was trained from")
    if rank < 1:
        raise UserError("--extract-lora takes the adapter's rank, which must be at least 1")
    torch_dtype = getattr(torch, dtype_name(dtype) or "float32")
    model, frozen = open_model(names[0]), open_model(base)
    check_output(folder, [*model.folders, *frozen.folders], force)
    extraction = extract(model, frozen, rank, parse_device(device))
    meta_tensors = extraction.adapter.native_weights().meta_tensors
    check_disk_space(folder, sum(each.to(torch_dtype).nbytes for each in meta_tensors.values()))
    write = write_peft_adapter if frozen.is_hf else _write_own_adapter
    with replacing_folder(folder) as draft:
        write(extraction.adapter, draft, torch_dtype)
    logger.info("Rank %d keeps %.1f%% of the linear layers' squared difference", rank, 100 * extraction.kept)
    return {
        "output": str(folder),
        "layout": "peft" if frozen.is_hf else "trainkit",
        "kept": extraction.kept,
    }


def _write_own_adapter(adapter: StoredModel, folder: Path, dtype: torch.dtype) -> None:
    weights = adapter.native_weights()
    meta_tensors = {name: each.to(dtype) for name, each in weights.meta_tensors.items()}
    read = checked_cast(weights.read, dtype)
    write_streamed(folder / ADAPTER_FILE, meta_tensors, (read(name).to(dtype) for name in meta_tensors))
    adapter.description.write(folder)
