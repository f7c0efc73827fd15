"""Writes a Hugging Face folder. An adapter is folded into its base."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.exporting.rotary_halves import with_rotary_halves
from trainkit.formats.description import CONFIG_FILE
from trainkit.formats.opening import StoredModel
from trainkit.formats.published_weights import write_hf_weights
from trainkit.formats.publishing import hf_codec, hf_config, with_type, write_settings
from trainkit.formats.weights import is_finite
from trainkit.storage import write_json
from trainkit.text.published import HFTokenizer


def write_hf_model(
    model: StoredModel, folder: Path, dtype: torch.dtype | None, *, original_base: bool
) -> None:
    """With no `dtype`, a published model keeps its types, and one that was trained comes in fp32."""
    model = with_rotary_halves(model, original_base=original_base)
    description, config = model.description.folded, hf_config(model.description)
    weights = model.weights(original_base=original_base)
    dtype = dtype or (None if model.is_hf else torch.float32)
    types = {name: dtype or each.dtype for name, each in weights.meta_tensors.items()}
    write_hf_weights(folder, config, checked_cast(weights.read, dtype), types.__getitem__)
    write_json(folder / CONFIG_FILE, with_type(config, types.values()))
    write_settings(folder, description)
    if HFTokenizer.load(folder).fingerprint != hf_codec(description).tokenizer.fingerprint:
        raise UserError(
            f"transformers gives a {config['model_type']} model that family's way of splitting text, which is"
            " not this tokenizer's, so the export would read other ids than the model was trained on"
        )


def checked_cast(read: Callable[[str], Tensor], dtype: torch.dtype | None) -> Callable[[str], Tensor]:
    """Refuses a weight that is not finite, or would not be in `dtype`."""

    def checked(name: str) -> Tensor:
        if not is_finite(tensor := read(name)):
            raise UserError(f"{name} holds NaN or infinity; if its training diverged, name an earlier step")
        if dtype == torch.float16 and (largest := tensor.abs().max().item()) > torch.finfo(dtype).max:
            raise UserError(f"{name} holds {largest:.3g}, which fp16 cannot; choose --dtype bf16 or fp32")
        return tensor

    return checked
