"""Reads the quantized weights of a folder on the `transformers` back end."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.families.base import WeightMap
from trainkit.formats.description import CONFIG_FILE
from trainkit.formats.hf.quantization_config import read_schemes
from trainkit.formats.hf.quantized_weights import (
    Parts,
    fitting_config,
    from_parts,
    module_of,
    shape_of,
    take_parts,
)
from trainkit.formats.tensor_files import TensorFiles
from trainkit.formats.weights import Weights, WeightsView
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.models.hf.conversion import widen_mxfp4
from trainkit.specs.quantization import PackingFormat, Scheme

WIDENED, _PACKED = ("mxfp4", "fp8"), ("compressed-tensors", "bitsandbytes")
_SCALES = (".weight_scale", ".SCB", ".weight.absmax")


def method_of(section: Any) -> Any:
    return (
        section.get("quant_method", "bitsandbytes") if isinstance(section, Mapping) and section else section
    )


class StoredTensors:
    """A folder's tensors by their stored names, with a plain weight in place of each quantized matrix.

    `section` is the config's `quantization_config`. `plain` names the tensors that are stored as they read.
    """

    layout: PackingFormat

    def __init__(self, folder: Path, section: Any) -> None:
        self._files = files = TensorFiles(folder)
        self.path, self._config_file = files.path, str(folder / CONFIG_FILE)
        self._section, method = section, method_of(section) or None
        if method not in (None, *WIDENED, *_PACKED):
            problem = f"the transformers back end reads {', '.join(WIDENED + _PACKED)}, but not {method}"
            raise UserError(f"{files.path}: {problem}; use the unquantized model")
        self._widened = _widened(files, section, method if method in WIDENED else None)
        self.meta_tensors = dict(self._widened.meta_tensors)
        self.schemes: dict[str, Scheme] = {}
        scales = (name for name in files.layouts if method in _PACKED and name.endswith(_SCALES))
        self._parts = take_parts(self.meta_tensors, map(module_of, scales))
        self.plain = {
            name
            for name in self.meta_tensors.keys() & files.layouts
            if f"{name}_scale_inv" not in files.layouts
        }
        for module in self._parts:
            with fitting_config(files.path, module):
                self.meta_tensors[f"{module}.weight"] = torch.empty(
                    shape_of(self._mapped(module)), device="meta"
                )

    def find_schemes(self, in_memory: Mapping[str, str]) -> None:
        """Call it before `read`. `in_memory` maps stored names to those that the config uses."""
        if not self._parts:
            return
        names = {module: in_memory.get(f"{module}.weight", f"{module}.weight") for module in self._parts}
        hf_modules = [WeightMap(name.removesuffix(".weight"), (module,)) for module, name in names.items()]
        self.layout, schemes = read_schemes(self._section, hf_modules, self._config_file)
        self.schemes = {f"{each.native[0]}.weight": scheme for each, scheme in schemes.items()}

    def read(self, name: str) -> Tensor:
        if name.removesuffix(".weight") not in self._parts:
            return self._widened.read(name)
        return self.packed(name, torch.device("cpu")).to(torch.float32)

    def packed(self, name: str, device: torch.device) -> QuantizedWeight:
        module = name.removesuffix(".weight")
        parts = {key: each.to(device, copy=True) for key, each in self._mapped(module).items()}
        with fitting_config(self._files.path, module):
            if name not in self.schemes:
                raise ValueError("it has them unquantized")
            return from_parts(parts, self.layout, self.schemes[name], self.meta_tensors[name].shape)

    def _mapped(self, module: str) -> Parts:
        return {name[len(module) + 1 :]: self._files.mapped(name) for name in self._parts[module]}


def _widened(files: TensorFiles, quantization: Any, method: str | None) -> Weights:
    """The stored tensors, with those in MXFP4 or in blocks of FP8 unpacked to bf16."""
    meta_tensors = {
        name: torch.empty(shape, dtype=dtype or files.mapped(name).dtype, device="meta")
        for name, (shape, dtype) in files.layouts.items()
    }
    packed: dict[str, tuple[int, ...]] = {}
    for name in list(meta_tensors) if method else ():
        if name.endswith("_blocks") and f"{(stem := name.removesuffix('_blocks'))}_scales" in meta_tensors:
            experts, outputs, groups, size = meta_tensors.pop(name).shape
            del meta_tensors[f"{stem}_scales"]
            packed[stem] = (experts, 2 * groups * size, outputs)
        elif f"{name}_scale_inv" in meta_tensors:
            del meta_tensors[f"{name}_scale_inv"]
            packed[name] = tuple(meta_tensors[name].shape)
    meta_tensors |= {
        name: torch.empty(each, dtype=torch.bfloat16, device="meta") for name, each in packed.items()
    }

    def read(name: str) -> Tensor:
        if name not in packed:
            return files.mapped(name)
        if method == "mxfp4":
            return widen_mxfp4(files.mapped(f"{name}_blocks"), files.mapped(f"{name}_scales"))
        values, scales = files.mapped(name).float(), files.mapped(f"{name}_scale_inv").float()
        for dimension, size in zip((-2, -1), quantization.get("weight_block_size") or (), strict=False):
            scales = scales.repeat_interleave(size, dimension).narrow(dimension, 0, values.shape[dimension])
        return (values * scales).bfloat16()

    return WeightsView(meta_tensors, read)
