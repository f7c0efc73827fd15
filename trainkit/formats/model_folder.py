"""Writes a native model folder, and loads any stored model for inference.

A folder holds a description and weights. It can be moved, and is enough to predict. An adapter's folder has
only the adapter's weights, and names its base.
"""

from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from trainkit.adapters.apply import apply_adapters
from trainkit.adapters.frozen import attach_frozen, frozen_names, is_quantized
from trainkit.adapters.packing import SharedWeights, pack_model
from trainkit.config.merge import TYPES
from trainkit.config.sections.adapters import AdapterSpec
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.tensor_files import write_streamed
from trainkit.formats.weights import Weights, held_weight, meta_model, weights_file
from trainkit.kernels.device import has_bf16_units, has_fp16_units
from trainkit.kernels.packed import packs
from trainkit.models.base import Model
from trainkit.specs.modules import ALL_LINEAR, match_modules

_QUANTIZATION_KEYS = ("quant_type", "double_quantize", "w_bit", "group_size")


def read_model(
    stored: StoredModel,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    *,
    int8: Literal["int8", "dynamic-int8"] | None = None,
    shared: SharedWeights | None = None,
) -> Model:
    """Loads a model that computes in `dtype`.

    `int8` quantizes the blocks' linear layers as they load, and `dynamic-int8` all of them and their inputs.
    Quantized weights stay quantized. 16-bit matrices stay 16-bit even if `dtype` is wider: an accelerator
    upcasts them for one matmul at a time, and a CPU that can packs them. An adapter is merged only if the
    result is held in fp32, or quantized anyway: 16 bits would round much of its update away.
    Models of one base that are read with the same `shared` hold its matrices once, and merge no adapter.
    """
    stored = stored.probed(device)
    description, adapter = stored.description, stored.description.adapter
    has_codes = bool(description.quantization or (adapter and adapter.adaptation.quantized))
    if has_codes and int8:
        raise UserError(f"{stored.name} is quantized already; leave out --compute-dtype {int8}")
    if description.quantization and description.quantization.rounds_inputs and device.type == "webgpu":
        raise UserError(f"{stored.name} quantizes its activations, which WebGPU cannot; pass --device cpu")
    may_stay_narrow = device.type != "cpu" or packs(torch.float16, dtype, device)
    shared = None if int8 else shared
    stays_apart = shared is not None or (may_stay_narrow and _has_narrower_matrices(stored, dtype))
    if adapter and not int8 and (has_codes or stays_apart or dtype.itemsize < 4):
        base, _ = base_weights(stored.base(), description, stored.name)
        model, sources = meta_model(description, dtype), [stored.native_weights(), base]
        _attach_matrices(model, base, adapter.adaptation, device, dtype, stored.name, shared)
    else:
        model, sources = meta_model(description.folded), [stored.weights()]
        if has_codes or int8 or stays_apart:
            layers = match_modules([ALL_LINEAR] * (int8 == "int8"), model.architecture)
            apply_adapters(model, adaptation := AdapterSpec(quantized=layers, quant_type="bnb_8bit"), dtype)
            _attach_matrices(model, sources[0], adaptation, device, dtype, stored.name, shared)
    model.requires_grad_(True).materialize(device, dtype).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.copy_(next(each for each in sources if name in each.meta_tensors).read(name))
        _check_not_nan(parameter, name, stored.name)
    pack_model(model, device, dtype, is_dynamic_int8=int8 == "dynamic-int8", shared=shared)
    return model


def write_model(
    folder: Path, description: ModelDescription, meta_tensors: Mapping[str, Tensor], weights: Iterable[Tensor]
) -> None:
    """Streams `weights`, which `meta_tensors` describe, into a new folder. Tied ones are stored once."""
    folder.mkdir()
    description.write(folder)
    write_streamed(folder / weights_file(description), meta_tensors, weights)


def auto_compute_type(stored: StoredModel, device: torch.device) -> torch.dtype:
    """The dtype to compute in, unless the user names one.

    It is fp32 on the CPU. On an accelerator it is the one that the model was trained in, or else that of its
    matrices.
    """
    if device.type == "cpu":
        return torch.float32
    trained_in = (stored.recipe or {}).get("training", {}).get("compute_dtype")
    dtype = getattr(torch, TYPES[trained_in]) if trained_in in TYPES else _stored_dtype(stored)
    # Not fp16 in bf16's place: a model that was trained in bf16 may overflow it.
    is_fast = (has_fp16_units if dtype == torch.float16 else has_bf16_units)(device)
    return dtype if is_fast else torch.float32


def _stored_dtype(stored: StoredModel) -> torch.dtype:
    """The narrowest dtype that holds each unquantized matrix exactly. An adapter goes by its base."""
    model = stored.base() if stored.description.adapter else stored
    meta_tensors = model.native_weights().meta_tensors
    types = {
        each.dtype
        for name, each in meta_tensors.items()
        if each.ndim > 1 and not model.description.scheme_of(name)
    }
    return reduce(torch.promote_types, types)


def _has_narrower_matrices(stored: StoredModel, dtype: torch.dtype) -> bool:
    meta_tensors = (stored.base() if stored.description.adapter else stored).native_weights().meta_tensors
    return any(each.ndim > 1 and each.itemsize < dtype.itemsize for each in meta_tensors.values())


def _attach_matrices(
    model: Model,
    weights: Weights,
    adaptation: AdapterSpec,
    device: torch.device,
    dtype: torch.dtype,
    model_name: str,
    shared: SharedWeights | None,
) -> None:
    """Attaches each frozen matrix: packed, or in its stored dtype if that is narrower than `dtype`."""
    matrices, held = {}, shared.matrices if shared else {}
    for name in (name for name in frozen_names(model) if model.get_parameter(name).ndim > 1):
        is_packed = is_quantized(name, adaptation)
        if name in model.uncast and not is_packed:
            continue
        # An adapter may have quantized its base, or given it more tokens.
        form = is_packed and tuple(getattr(adaptation, each) for each in _QUANTIZATION_KEYS)
        key = name, model.get_parameter(name).shape, form, dtype
        if key not in held:
            held[key] = weight = held_weight(weights, name, adaptation, device)
            if isinstance(weight, Tensor):
                _check_not_nan(weight, name, model_name)
                held[key] = weight if weight.itemsize < dtype.itemsize else weight.to(dtype)
        matrices[name] = held[key]
    attach_frozen(model, matrices)


def _check_not_nan(weight: Tensor, name: str, model_name: str) -> None:
    """A model with NaN weights would repeat its first token, with no error."""
    if weight.numel() and weight.max().isnan():
        raise UserError(f"{model_name}: {name} holds NaN, as its training diverged; name an earlier step")
