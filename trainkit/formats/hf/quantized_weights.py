"""Reads a quantized model's weights, and converts a packed matrix to and from each packing format."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.errors import UserError
from trainkit.families.registry import WeightMap, linear_weight_maps
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.weights import HFWeights
from trainkit.formats.tensor_files import TensorFiles
from trainkit.formats.weights import meta_model
from trainkit.kernels.quantized import (
    FP8,
    BnbQuantized,
    GroupQuantized,
    QuantizedWeight,
    bitsandbytes,
    pack_codes,
    unpack_codes,
)
from trainkit.kernels.w8a8 import W8A8
from trainkit.specs.quantization import PackingFormat, Scheme

Parts = Mapping[str, Tensor]
"""The tensors that store one quantized matrix, by what follows the module's name."""

MAX_PARTS = 6
# The output that each nibble of a word holds, from the lowest up.
_GEMM_ORDER = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
_STATE = "weight.quant_state.bitsandbytes__"

_CPU = torch.device("cpu")


class QuantizedWeights:
    """The `Weights` of a quantized folder, Hugging Face or native."""

    def __init__(self, folder: Path, description: ModelDescription, *, is_hf: bool) -> None:
        assert description.quantization
        schemes, lineage = description.quantization.schemes, description.lineage if is_hf else None
        hf_modules = [WeightMap(each, (each,)) for each in schemes]
        if lineage:
            hf_modules = [each for each in linear_weight_maps(lineage.config) if each.native[0] in schemes]
        self._by_weight = {f"{module}.weight": each for each in hf_modules for module in each.native}
        self._stored = _DequantizedFiles(folder, description, hf_modules)
        self._hf_weights = HFWeights(folder, lineage.config, self._stored) if lineage else None
        self.meta_tensors = (
            self._hf_weights.meta_tensors if self._hf_weights else self._native_meta_tensors(description)
        )

    def _native_meta_tensors(self, description: ModelDescription) -> Mapping[str, Tensor]:
        wanted = {name: tuple(each.shape) for name, each in meta_model(description).named_parameters()}
        found = {name: shape for name, (shape, dtype) in self._stored.layouts.items() if dtype}
        if mismatched := next((name for name in wanted | found if wanted.get(name) != found.get(name)), None):
            raise UserError(f"{self._stored.path} does not fit config.json, in the tensor {mismatched}")
        return {
            name: torch.empty(wanted[name], dtype=self._stored.layouts[name][1], device="meta")
            for name in wanted
        }

    def read(self, name: str) -> Tensor:
        return self._hf_weights.read(name) if self._hf_weights else self._stored.mapped(name).clone()

    def packed(self, name: str, device: torch.device) -> QuantizedWeight | None:
        weight_map = self._by_weight.get(name)
        return self._stored.packed(weight_map, device, name.removesuffix(".weight")) if weight_map else None


class _DequantizedFiles(TensorFiles):
    """Presents each quantized module as if it had a plain fp32 weight."""

    def __init__(self, folder: Path, description: ModelDescription, hf_modules: list[WeightMap]) -> None:
        super().__init__(folder)
        assert description.quantization
        self._quantization, model = description.quantization, meta_model(description)
        self._by_weight = {f"{each.hf}.weight": each for each in hf_modules}
        self._parts = take_parts(self.layouts, (each.hf for each in hf_modules))
        self._shapes = {}
        for name, weight_map in self._by_weight.items():
            parts = [model.get_parameter(f"{each}.weight") for each in weight_map.native]
            self._shapes[weight_map] = shape = torch.Size([sum(map(len, parts)), parts[0].shape[1]])
            self.layouts[name] = (tuple(shape[::-1] if weight_map.transposed else shape), torch.float32)

    def packed(
        self, weight_map: WeightMap, device: torch.device, module: str | None = None
    ) -> QuantizedWeight:
        """The packed layer or, of a fused one, the rows of the native `module`."""
        mapped, shape, start = super().mapped, self._shapes[weight_map], len(weight_map.hf) + 1
        parts = {name[start:]: mapped(name).to(device, copy=True) for name in self._parts[weight_map.hf]}
        layout, scheme = self._quantization.layout, self._quantization.schemes[weight_map.native[0]]
        with fitting_config(self.path, weight_map.hf):
            fused = from_parts(parts, layout, scheme, shape)
            if module and len(weight_map.native) > 1:
                ranges = weight_map.rows(module, shape[0])
                pieces: list[Any] = [fused.rows(each.start, len(each)) for each in ranges]
                return type(pieces[0]).joined(pieces)
            return fused

    def mapped(self, name: str) -> Tensor:
        if (weight_map := self._by_weight.get(name)) is None:
            return super().mapped(name)
        weight = self.packed(weight_map, _CPU).to(torch.float32)
        return weight.T if weight_map.transposed else weight


def module_of(name: str) -> str:
    """The module of a stored tensor, which may be one of a packed matrix's parts."""
    return name.rpartition(".weight.")[0] or name.rpartition(".")[0]


def take_parts(tensors: dict[str, Any], modules: Iterable[str]) -> dict[str, list[str]]:
    """Removes the parts of those modules' packed matrices from `tensors`, and returns their names."""
    parts: dict[str, list[str]] = {each: [] for each in modules}
    for name in list(tensors):
        if (module := module_of(name)) in parts and name != f"{module}.bias":
            parts[module].append(name)
            del tensors[name]
    return parts


@contextmanager
def fitting_config(path: Path, module: str) -> Iterator[None]:
    """Turns the errors of unpacking into one that names the files."""
    try:
        yield
    except (LookupError, ValueError, RuntimeError, ZeroDivisionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        problem = f"the tensors of {module} do not fit config.json: {reason}"
        raise UserError(f"{path}: {problem}; take both from the same model") from error


def shape_of(parts: Parts) -> torch.Size:
    """That of a matrix in the layout of compressed-tensors or bitsandbytes."""
    if state := next((each for each in parts if each.startswith(_STATE)), None):
        return torch.Size(json.loads(bytes(parts[state].tolist()))["shape"])
    return torch.Size(parts["weight_shape"].tolist()) if "weight_packed" in parts else parts["weight"].shape


def stored_parts(packed: QuantizedWeight, layout: PackingFormat, scheme: Scheme, dtype: torch.dtype) -> Parts:
    """The tensors that store a packed matrix. `dtype` is that of the model's other weights."""
    if isinstance(packed, BnbQuantized):
        return _bnb_parts(packed, dtype)
    if isinstance(packed, W8A8):
        return {"weight": packed.values, "weight_scale": packed.scales}
    assert isinstance(packed, GroupQuantized)
    if layout == "awq_gemm":
        codes, zeros = (_pack_words(_in_gemm_order(each.T), 4) for each in (packed.codes, packed.zeros))
        return {"qweight": codes, "qzeros": zeros, "scales": packed.scales.T}
    if layout == "awq_gemv":
        # Its kernel reads the zeros of 1,024 inputs at a time.
        padding = -packed.scales.shape[1] % (8 * max(128 // (scheme.group_size or 128), 1))
        scales, zeros = (functional.pad(each, (0, padding)) for each in (packed.scales, packed.zeros))
        return {"qweight": packed.values.view(torch.int32), "qzeros": _pack_words(zeros, 4), "scales": scales}
    return {
        "weight_packed": _pack_words(packed.codes, scheme.bits),
        "weight_scale": packed.scales,
        "weight_shape": torch.tensor(packed.shape),
        **({} if scheme.symmetric else {"weight_zero_point": _pack_words(packed.zeros.T, scheme.bits).T}),
    }


def from_parts(parts: Parts, layout: PackingFormat, scheme: Scheme, shape: torch.Size) -> QuantizedWeight:
    """The inverse of `stored_parts`. Raises KeyError or ValueError if they make no matrix of `shape`."""
    if layout == "bitsandbytes":
        return _bnb_weight(parts, scheme, shape)
    (outputs, inputs), bits = shape, scheme.bits
    if scheme.rounds_inputs:
        values, scales = parts["weight"], parts["weight_scale"]
        wanted = shape, FP8 if scheme.kind == "fp8" else torch.int8, (outputs, 1)
        if (values.shape, values.dtype, scales.shape) != wanted:
            raise ValueError(f"they are not of {list(shape)} in {scheme.kind}, with a scale for each row")
        return W8A8(values, shape, scales)
    groups = inputs // (scheme.group_size or inputs)
    if layout == "awq_gemm":
        codes, zeros = (
            _in_gemm_order(_unpack_words(parts[each], 4), back=True).T for each in ("qweight", "qzeros")
        )
        values, scales = pack_codes(codes, 4), parts["scales"].T
    elif layout == "awq_gemv":
        values = parts["qweight"].view(torch.uint8)
        scales, zeros = parts["scales"][:, :groups], _unpack_words(parts["qzeros"], 4)[:, :groups]
    else:
        values, scales = parts["weight_packed"].view(torch.uint8), parts["weight_scale"]
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
        if scheme.symmetric and "weight_zero_point" in parts:
            raise ValueError("they have zero points, which symmetric groups lack")
        if not scheme.symmetric:
            zeros = _unpack_words(parts["weight_zero_point"].T, bits)[:, :outputs].T
    words = -(-inputs * bits // 32)
    if (
        inputs % groups
        or values.shape != (outputs, 4 * words)
        or {scales.shape, zeros.shape} != {(outputs, groups)}
    ):
        raise ValueError(f"they are not of {list(shape)} in {bits} bits, with {groups} group(s) a row")
    if bits != scheme.held_bits:
        values = pack_codes(_unpack_words(values.view(torch.int32), bits)[:, :inputs], scheme.held_bits)
    return GroupQuantized(values, shape, scales.contiguous(), zeros.contiguous(), scheme.held_bits)


def _pack_words(codes: Tensor, bits: int) -> Tensor:
    """[rows, columns] -> [rows, words]. A row is one stream of bits, the lowest first, across its words."""
    if bits in (4, 8):
        return pack_codes(codes, bits).view(-1).view(torch.int32).view(len(codes), -1)
    stream = _bits_of(codes, bits)
    return _pack_words(_from_bits(functional.pad(stream, (0, -stream.shape[1] % 8)), 8), 8)


def _unpack_words(words: Tensor, bits: int) -> Tensor:
    packed = (
        words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(len(words), -1)
    )
    count = packed.shape[1] * 8 // bits
    if bits in (4, 8):
        return unpack_codes(packed, bits, count)
    return _from_bits(_bits_of(packed, 8)[:, : count * bits], bits)


def _bits_of(codes: Tensor, bits: int) -> Tensor:
    """[rows, columns] -> [rows, columns x bits]"""
    return torch.stack([codes >> each & 1 for each in range(bits)], dim=2).flatten(1)


def _from_bits(stream: Tensor, bits: int) -> Tensor:
    return reduce(torch.bitwise_or, (stream[:, each::bits] << each for each in range(bits)))


def _in_gemm_order(codes: Tensor, *, back: bool = False) -> Tensor:
    return codes.unflatten(1, (-1, 8))[..., _GEMM_ORDER.argsort() if back else _GEMM_ORDER].flatten(1)


def _bnb_parts(packed: BnbQuantized, dtype: torch.dtype) -> Parts:
    state = packed.state
    if isinstance(state, Tensor):
        return {"weight": packed.values, "SCB": state, "weight_format": torch.zeros((), dtype=torch.uint8)}
    type_name = str(dtype).removeprefix("torch.")
    metadata = {
        "quant_type": state.quant_type,
        "blocksize": state.blocksize,
        "dtype": type_name,
        "shape": packed.shape,
    }
    tensors = {"absmax": state.absmax, "quant_map": state.code}
    if state.nested:
        metadata |= {"nested_blocksize": state.state2.blocksize, "nested_dtype": "float32"}
        metadata |= {"nested_offset": float(state.offset)}
        tensors |= {"nested_absmax": state.state2.absmax, "nested_quant_map": state.state2.code}
    return {
        "weight": packed.values.view(-1, 1)[: -(-packed.shape.numel() // 2)],
        **{f"weight.{name}": each for name, each in tensors.items()},
        _STATE + state.quant_type: torch.tensor(list(json.dumps(metadata).encode()), dtype=torch.uint8),
    }


def _bnb_weight(parts: Parts, scheme: Scheme, shape: torch.Size) -> BnbQuantized:
    if scheme.kind == "int8":
        values, scales, order = parts["weight"], parts["SCB"], parts.get("weight_format")
        if (values.shape, values.dtype, scales.shape) != (shape, torch.int8, shape[:1]) or order:
            raise ValueError(f"they are not of {list(shape)} in 8 bits, row by row")
        return BnbQuantized(values, shape, scales.float())
    metadata = json.loads(bytes(parts[_STATE + scheme.kind].tolist()))
    quant_state, size = bitsandbytes().functional.QuantState, metadata["blocksize"]
    values, scales = parts["weight"].flatten().view(torch.uint8), parts["weight.absmax"]
    counts = (-(-shape.numel() // 2), -(-shape.numel() // size))
    if metadata["shape"] != list(shape) or (len(values), len(scales)) != counts:
        raise ValueError(f"they are not of {list(shape)} in 4 bits")
    nested = {}
    if "nested_offset" in metadata:
        tensors = {"absmax": parts["weight.nested_absmax"], "code": parts["weight.nested_quant_map"]}
        nested["state2"] = quant_state(**tensors, blocksize=metadata["nested_blocksize"], dtype=torch.float32)
        nested["offset"] = torch.tensor(metadata["nested_offset"], device=values.device)
    # One block a row, as `BnbQuantized.of` holds them.
    blocks = torch.Size([len(scales), size])
    state = quant_state(scales, blocks, parts["weight.quant_map"], size, scheme.kind, torch.float32, **nested)
    return BnbQuantized(
        functional.pad(values, (0, blocks.numel() // 2 - len(values))).view(-1, 1), shape, state
    )
