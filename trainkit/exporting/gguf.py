"""Writes a GGUF file for llama.cpp, one tensor at a time."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.config.sections.inference import InferenceConfig
from trainkit.console import progress_bar
from trainkit.errors import UserError
from trainkit.exporting.gguf_blocks import as_blocks, block_type
from trainkit.exporting.gguf_k_quants import K_TYPES, SUPER_BLOCK, k_quantized, q4_k_m_type
from trainkit.exporting.gguf_metadata import add_rope, add_shape, check_expressible, query_factor
from trainkit.exporting.gguf_tokenizer import add_tokenizer
from trainkit.exporting.hf import checked_cast, with_rotary_halves
from trainkit.families.base import QKV, GGUFArchitecture
from trainkit.families.registry import FAMILIES
from trainkit.formats.hf.folder import hf_codec, hf_config
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import HasPackedWeights, Weights, WeightsView
from trainkit.specs.model import StackConfig

logger = logging.getLogger(__name__)

_OUTER = {
    "decoder.embeddings": "token_embd",
    "decoder.position_embeddings": "position_embd",
    "decoder.final_norm": "output_norm",
    "generator": "output",
}
_QUERY, _KEYS, _VALUES = QKV
_QUERY_NORM, _ROUTER = "self_attn.query_norm", "ffn_gate_inp"
_EXPERT = re.compile(r"experts\.\d+\.")
_IN_BLOCK = {
    "self_attn_norm": "attn_norm",
    _QUERY: "attn_q",
    _KEYS: "attn_k",
    _VALUES: "attn_v",
    _QUERY_NORM: "attn_q_norm",
    "self_attn.key_norm": "attn_k_norm",
    "self_attn.final_linear": "attn_output",
    "self_attn_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp_output_norm": "post_ffw_norm",
    "mlp.router": _ROUTER,
    "mlp.gate_up_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass(frozen=True)
class LazyTensor:
    """With a `block_type`, `read` gives the bytes of those blocks."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    block_type: str | None = None


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise UserError("GGUF needs trainkit's `gguf` extra (`pip install gguf`)") from error
    return gguf


def write_gguf(model: StoredModel, path: Path, type_name: str, name: str, *, original_base: bool) -> None:
    """Writes the file. `type_name` is ggml's, such as F16 or Q4_0, and `name` is the one that it states.

    A quantized model's layers keep their codes, and `type_name` is that of its other matrices.
    """
    gguf, stored = import_gguf(), model
    model = with_rotary_halves(model, original_base=original_base)
    description = model.description.folded
    if description.codec.translates:
        raise UserError("llama.cpp runs no translation model of this kind; choose --format ctranslate2")
    architecture, target = description.architecture, gguf_architecture(hf_config(model.description))
    check_expressible(architecture, target)
    writer = gguf.GGUFWriter(path, target.name)
    packed = _packed_tensors(stored, architecture.decoder, target) if stored.is_quantized else {}
    main_type = mode([each.block_type for each in packed.values()] or [type_name])
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main_type == "F32" else f"MOSTLY_{main_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, architecture, target, architecture.n_positions or description.context_length)
    _add_sampling(writer, description.inference)
    add_tokenizer(writer, gguf, hf_codec(description), name, description.inference.system_prompt)
    has_rope = architecture.position_encoding_type == "Rotary"
    divisors = add_rope(writer, gguf, architecture.decoder) if has_rope else {}
    tensors = {name: LazyTensor(tuple(each.shape), each.float) for name, each in divisors.items()}
    tensors |= _tensors(model.weights(original_base=original_base), architecture.decoder, target) | packed
    types = {
        name: gguf.GGMLQuantizationType[each]
        for name, each in _types(tensors, type_name, architecture.decoder.layers).items()
    }
    try:
        write_tensors(writer, gguf, tensors, types)
    finally:
        writer.close()


def gguf_architecture(config: dict[str, Any]) -> GGUFArchitecture:
    family = FAMILIES[config["model_type"]]
    if family.carried:
        logger.warning("The file holds the text model alone, without the vision weights")
        family = FAMILIES[config["text_config"]["model_type"]]
    if family.gguf is None:
        supported = ", ".join(name for name, each in FAMILIES.items() if each.gguf)
        known = f"trainkit writes GGUF for {supported}, and not for {family.model_type}"
        raise UserError(f"{known}; choose --format hf, and convert that with llama.cpp's own script")
    return family.gguf


def _add_sampling(writer: Any, config: InferenceConfig) -> None:
    """Writes every sampling setting, since llama.cpp's defaults are not neutral."""
    if config.strategy == "sample":
        writer.add_int32("general.sampling.top_k", config.top_k)
        writer.add_float32("general.sampling.top_p", config.top_p or 1)
        writer.add_float32("general.sampling.min_p", config.min_p)
        writer.add_float32("general.sampling.temp", config.temperature)
    if config.repetition_penalty != 1:
        writer.add_float32("general.sampling.penalty_repeat", config.repetition_penalty)
        writer.add_int32("general.sampling.penalty_last_n", -1)
    if config.stop_strings:
        logger.warning("The output drops inference.stop_strings, as GGUF has no key for them")


def sources_of(names: Iterable[str], target: GGUFArchitecture) -> dict[str, list[str]]:
    """The native parameters in each GGUF tensor: several for a fused layer, or for a layer's experts."""
    block_tensors = {**_IN_BLOCK, **target.block_tensors}
    sources: dict[str, list[str]] = {}
    for name in (each for each in names if not each.startswith("estimator.")):
        module, _, kind = name.rpartition(".")
        if module not in _OUTER:
            _, _, layer, inner = module.split(".", 3)
            inner, is_expert = _EXPERT.subn("", inner)
            module = f"blk.{layer}.{block_tensors[inner]}{'_exps' * is_expert}"
        sources.setdefault(f"{_OUTER.get(module, module)}.{kind}", []).append(name)
    return sources


def _tensors(weights: Weights, stack: StackConfig, target: GGUFArchitecture) -> dict[str, LazyTensor]:
    """The tensors by GGUF name. A layer's experts are stacked, as [experts, outputs, inputs]."""
    sources = sources_of(weights.meta_tensors, target)
    if target.needs_head:
        sources.setdefault("output.weight", sources["token_embd.weight"])

    def read(names: list[str], shape: tuple[int, ...]) -> Tensor:
        parts = [converted(weights.read(each), each, stack, target) for each in names]
        return torch.cat(parts).float().view(shape)

    tensors = {}
    for name, parts in sources.items():
        join = torch.stack if _EXPERT.search(parts[0]) else torch.cat
        shape = tuple(join([weights.meta_tensors[each] for each in parts]).shape)
        tensors[name] = LazyTensor(shape, partial(read, parts, shape))
    return tensors


def _packed_tensors(
    model: StoredModel, stack: StackConfig, target: GGUFArchitecture
) -> dict[str, LazyTensor]:
    """Those of `_tensors` that are stored quantized."""
    weights, scheme_of = model.weights(), model.description.scheme_of
    assert isinstance(weights, HasPackedWeights)
    shapes = weights.meta_tensors

    def markers(name: str) -> Tensor:
        return torch.stack(
            [numbers := torch.arange(float(len(shapes[name]))), torch.ones_like(numbers)], dim=1
        )

    # What the export does to a matrix's rows is found by doing it to their numbers, and to ones.
    marked = with_rotary_halves(
        replace(model, native_weights=lambda: WeightsView(shapes, markers)), original_base=False
    )

    def read(names: list[str], type_name: str) -> Tensor:
        parts = []
        for name in names:
            numbers, factors = converted(marked.weights().read(name), name, stack, target).T
            packed = weights.packed(name, torch.device("cpu"))
            assert packed
            parts.append(as_blocks(packed, type_name, float(factors[0]))[(numbers / factors).round().long()])
        return torch.cat(parts)

    tensors, plain = {}, _tensors(weights, stack, target)
    for name, parts in sources_of(shapes, target).items():
        shape, schemes = plain[name].shape, map(scheme_of, parts)
        types = {block_type(each, shape[-1], parts[0]) if each else None for each in schemes}
        if len(types) > 1:
            raise UserError(f"GGUF has one type for {name}, whose parts are quantized differently")
        if type_name := types.pop():
            tensors[name] = LazyTensor(shape, partial(read, parts, type_name), type_name)
    return tensors


def converted(tensor: Tensor, name: str, stack: StackConfig, target: GGUFArchitecture) -> Tensor:
    """A native parameter's values as llama.cpp uses them."""
    module = name.rpartition(".")[0]
    if stack.layer_norm == "gemma-rms" and module.endswith("_norm"):
        tensor = tensor.float() + 1
    if module.endswith(_QUERY_NORM if stack.query_norm else _QUERY):
        tensor = tensor.float() * query_factor(stack, target)
    if (
        target.interleaved_rope
        and not stack.rope_config.rotary_interleave
        and module.endswith((_QUERY, _KEYS))
    ):
        return tensor.unflatten(0, (-1, 2, stack.head_width // 2)).transpose(1, 2).flatten(0, 2)
    return tensor


def _types(tensors: dict[str, LazyTensor], wanted: str, layers: int) -> dict[str, str]:
    """Each tensor's ggml type."""
    types, unaligned = {}, []
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    for name, tensor in tensors.items():
        types[name] = wanted
        if tensor.block_type:
            types[name] = tensor.block_type
        elif len(tensor.shape) == 1 or name.startswith("position_embd") or _ROUTER in name:
            types[name] = "F32"
        elif wanted.startswith("Q") and tensor.shape[-1] % 32:
            types[name] = "F16"
            unaligned.append(name)
        elif wanted == "Q4_K_M":
            mixed = q4_k_m_type(name, layers, is_head=name == head)
            types[name] = K_TYPES[mixed] if tensor.shape[-1] % SUPER_BLOCK else mixed
        elif wanted == "Q4_0" and name == head:
            types[name] = "Q8_0"  # The head suffers most in 4 bits.
    if unaligned:
        message = "%d tensor(s), such as %s, stay in f16: 32 does not divide their width"
        logger.warning(message, len(unaligned), unaligned[0])
    return types


def write_tensors(writer: Any, gguf: Any, tensors: dict[str, LazyTensor], types: dict[str, Any]) -> None:
    sizes = {}
    for name, tensor in tensors.items():
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, types[name])
        sizes[name] = int(np.prod(shape))
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), sizes[name], types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress_bar("Exporting", sum(sizes.values())) as advance:
        for name in tensors:
            read = checked_cast(
                lambda name: tensors[name].read(), torch.float16 if types[name].name == "F16" else None
            )
            values, is_packed = read(name), bool(tensors[name].block_type)
            if types[name].name in K_TYPES:
                values, is_packed = k_quantized(values, types[name].name), True
            writer.write_tensor_data(
                values.numpy() if is_packed else gguf.quantize(values.numpy(), types[name])
            )
            advance(sizes[name])
