"""Writes an adapter as the GGUF file that llama.cpp's `--lora` takes."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.exporting.gguf import (
    LazyTensor,
    converted,
    gguf_architecture,
    import_gguf,
    sources_of,
    write_tensors,
)
from trainkit.exporting.gguf_metadata import check_expressible
from trainkit.exporting.hf import with_rotary_halves
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.folder import hf_codec, hf_config
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.weights import Weights, in_memory
from trainkit.specs.modules import tied_with

logger = logging.getLogger(__name__)

_MERGE_INSTEAD = "choose --format gguf, which merges the adapter into its base"


def write_gguf_lora(model: StoredModel, path: Path, type_name: str, name: str) -> None:
    """Writes the file. `type_name` is ggml's, such as F16, and `name` is the one that it states."""
    gguf, description = import_gguf(), model.description
    if description.adapter is None:
        raise UserError(f"{model.name} is a full model, not an adapter; export it with --format gguf")
    if description.codec.translates:
        raise UserError("llama.cpp runs no translation model of this kind; choose --format ctranslate2")
    base, adapter, adaptation = model.base(), model.native_weights(), description.adapter.adaptation
    if lacking := next(_beyond_lora(description, base.description, adapter), None):
        raise UserError(f"llama.cpp's LoRA file cannot hold {lacking}; {_MERGE_INSTEAD}")
    shapes = base_weights(base, description, model.name)[0].meta_tensors
    # B has a row for each output, so it is permuted and scaled just as the base's weight is.
    ups = {f"{each}.weight": adapter.read(f"{each}.lora_B").float() for each in adaptation.low_ranks}
    as_model = replace(model, description=description.folded, native_weights=lambda: in_memory(ups))
    as_model = with_rotary_halves(as_model, original_base=False)
    architecture, target = (
        as_model.description.architecture,
        gguf_architecture(hf_config(as_model.description)),
    )
    check_expressible(architecture, target)
    rotated = as_model.weights()

    def pair(weight: str) -> tuple[Tensor, Tensor]:
        """A and B, whose product is the update. A layer without an adapter has rank 0."""
        module, (outputs, inputs) = weight.removesuffix(".weight"), shapes[weight].shape
        if weight not in ups:
            return torch.zeros(0, inputs), torch.zeros(outputs, 0)
        up = converted(rotated.read(weight), weight, architecture.decoder, target)
        return adapter.read(f"{module}.lora_A").float(), up * adaptation.scale(module)

    first, size = next(iter(adaptation.low_ranks.items()))
    alpha = adaptation.scale(first) * size.rank or 1.0
    tensors = {}
    for tensor, weights in sources_of(shapes, target).items():
        if ups.keys() & weights:
            down, up = (_stacked if "_exps" in tensor else _fused)([pair(each) for each in weights])
            # llama.cpp scales each product by the file's one alpha, over that tensor's rank.
            tensors[f"{tensor}.lora_a"] = down.T if tensor == "token_embd.weight" else down
            tensors[f"{tensor}.lora_b"] = up * (up.shape[-1] / alpha)
    writer = gguf.GGUFWriter(path, target.name)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_name(name)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    lazy = {key: LazyTensor(tuple(each.shape), each.contiguous) for key, each in tensors.items()}
    types = dict.fromkeys(tensors, gguf.GGMLQuantizationType[type_name])
    try:
        write_tensors(writer, gguf, lazy, types)
    finally:
        writer.close()
    _warn_of_differences(description, base.description)


def _beyond_lora(ours: ModelDescription, base: ModelDescription, adapter: Weights) -> Iterator[str]:
    """What sets the model apart from its base, other than low-rank updates that llama.cpp applies."""
    assert ours.adapter
    adaptation = ours.adapter.adaptation
    if adaptation.use_dora:
        yield "DoRA's magnitudes"
    if adaptation.rows:
        yield "the trained rows of added tokens"
    for name in adapter.meta_tensors:
        if not name.endswith((".lora_A", ".lora_B")) and not name.startswith("estimator."):
            yield f"a fully trained weight, such as {name}"
    for module in adaptation.low_ranks:
        # llama.cpp finds an update by its weight's name, and would apply it to both uses.
        if len(tied_with(base.architecture, module)) > 1:
            yield f"an adapter on {module}, as the embeddings and the output layer are tied"
        if module.endswith("position_embeddings"):
            yield "an adapter on the position embeddings"
    if not adaptation.low_ranks:
        yield "a model with no LoRA layer"
    specs = [each.architecture.without_heads.model_dump(exclude={"n_positions"}) for each in (ours, base)]
    if specs[0] != specs[1]:
        yield "the model's settings that the recipe changed"
    if ours.codec.output_vocabulary.tokens != base.codec.output_vocabulary.tokens:
        yield "added tokens"


def _fused(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One pair, of their summed rank, for layers whose outputs llama.cpp computes in one product."""
    downs, ups = zip(*pairs, strict=True)
    return torch.cat(downs), torch.block_diag(*ups)


def _stacked(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The pairs of a layer's experts, padded with zeros to one rank."""
    rank, pad = max(len(down) for down, _ in pairs), torch.nn.functional.pad
    downs = [pad(down, (0, 0, 0, rank - len(down))) for down, _ in pairs]
    return torch.stack(downs), torch.stack([pad(up, (0, rank - up.shape[1])) for _, up in pairs])


def _warn_of_differences(ours: ModelDescription, base: ModelDescription) -> None:
    assert ours.adapter
    if ours.adapter.adaptation.quantized or base.quantization:
        logger.warning(
            "The adapter was trained on a quantized base, so on llama.cpp's its outputs differ a little"
        )
    codec, base_codec = hf_codec(ours), hf_codec(base)
    differs = {
        "chat template": codec.tokenizer.chat_templates != base_codec.tokenizer.chat_templates,
        "system prompt": ours.inference.system_prompt != base.inference.system_prompt,
        "end tokens": set(codec.end_ids) != set(base_codec.end_ids),
    }
    if lost := [name for name, is_lost in differs.items() if is_lost]:
        message = "llama.cpp will use the base's %s, not this model's; set that there, or %s"
        logger.warning(message, " and ".join(lost), _MERGE_INSTEAD)
