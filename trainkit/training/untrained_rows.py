"""Finds the markers of a chat template that a base model has rows for, but has never been trained on."""

import torch
from torch import Tensor

from trainkit.data.published_codec import HFCodec
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import canonical_name

# Of the median row's length. Rows that never occur shrink to nothing, or all take the same steps.
# In SmolLM2-135M the markers are 0.02 from another row, and in its instruct model 0.13.
_NEARLY = 0.05
_MOST_COMPARED = 2048


def untrained_markers(base: StoredModel, codec: HFCodec) -> list[int]:
    description, weights = base.description, base.native_weights()
    rows = description.codec.sizes[0]
    markers = [each for each in codec.chat.marker_ids if each < rows] if codec.chat else []
    spare = sorted({*codec.tokenizer.added_ids, *codec.output_vocabulary.filler_ids()} & set(range(rows)))
    others = sorted({*markers, *spare[-_MOST_COMPARED:]})
    names = {
        canonical_name(description.architecture, f"{each}.weight")
        for each in ("decoder.embeddings", "generator")
    }
    return sorted(
        {each for name in names if markers for each in _untrained(weights.read(name), markers, others)}
    )


def _untrained(table: Tensor, markers: list[int], others: list[int]) -> list[int]:
    """table: [rows, width]"""
    least = _NEARLY * table[:: max(1, len(table) // _MOST_COMPARED)].float().norm(dim=1).median()
    own = table[markers].float()
    twins = (torch.cdist(own, table[others].float()) < least).sum(1) > 1
    return [
        each
        for each, is_untrained in zip(markers, twins | (own.norm(dim=1) < least), strict=True)
        if is_untrained
    ]
