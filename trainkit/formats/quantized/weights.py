"""A quantized model's weights under the native names, unpacked or as they are stored."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from trainkit.adapters.packing import QuantizedWeight
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.families import WeightMap, linear_weight_maps
from trainkit.formats.published_weights import HFWeights
from trainkit.formats.quantized.layouts import from_parts
from trainkit.formats.stored_tensors import TensorFiles
from trainkit.formats.weights import meta_model

_CPU = torch.device("cpu")


class _Unpacking(TensorFiles):
    """Shows each quantized module as if it had a plain weight in fp32."""

    def __init__(self, folder: Path, description: ModelDescription, links: list[WeightMap]) -> None:
        super().__init__(folder)
        assert description.quantization
        self._quantization, model = description.quantization, meta_model(description)
        self._links = {f"{each.published}.weight": each for each in links}
        self._parts: dict[str, list[str]] = {each.published: [] for each in links}
        for name in list(self.layouts):
            module = name.rpartition(".weight.")[0] or name.rpartition(".")[0]
            if module in self._parts and name != f"{module}.bias":
                self._parts[module].append(name)
                del self.layouts[name]
        self._shapes = {}
        for name, link in self._links.items():
            outputs, inputs = model.get_parameter(f"{link.native[0]}.weight").shape
            self._shapes[link] = shape = torch.Size([outputs * len(link.native), inputs])
            self.layouts[name] = (tuple(shape[::-1] if link.transposed else shape), torch.float32)

    def packed(self, link: WeightMap, device: torch.device, module: str | None = None) -> QuantizedWeight:
        """The whole layer, or the part of it that is that native module."""
        mapped, shape, start = super().mapped, self._shapes[link], len(link.published) + 1
        parts = {name[start:]: mapped(name).to(device, copy=True) for name in self._parts[link.published]}
        layout, scheme = self._quantization.layout, self._quantization.schemes[link.native[0]]
        try:
            whole, rows = from_parts(parts, layout, scheme, shape), shape[0] // len(link.native)
            return whole.rows(link.native.index(module) * rows, rows) if module and link.native[1:] else whole
        except (LookupError, ValueError, RuntimeError, ZeroDivisionError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            fault = f"the tensors of {link.published} do not fit config.json: {reason}"
            raise UserError(f"{self.path}: {fault}; take both from the same model") from error

    def mapped(self, name: str) -> Tensor:
        if (link := self._links.get(name)) is None:
            return super().mapped(name)
        weight = self.packed(link, _CPU).to(torch.float32)
        return weight.T if link.transposed else weight


class QuantizedWeights:
    def __init__(self, folder: Path, description: ModelDescription, *, is_hf: bool) -> None:
        assert description.quantization
        schemes, lineage = description.quantization.schemes, description.lineage if is_hf else None
        links = (
            linear_weight_maps(lineage.config) if lineage else [WeightMap(each, (each,)) for each in schemes]
        )
        links = [each for each in links if each.native[0] in schemes]
        self._links = {f"{module}.weight": link for link in links for module in link.native}
        self._stored = _Unpacking(folder, description, links)
        self._published = HFWeights(folder, lineage.config, self._stored) if lineage else None
        self.meta_tensors = (
            self._published.meta_tensors if self._published else self._own_meta_tensors(description)
        )

    def _own_meta_tensors(self, description: ModelDescription) -> Mapping[str, Tensor]:
        wanted = {name: tuple(each.shape) for name, each in meta_model(description).named_parameters()}
        found = {name: shape for name, (shape, dtype) in self._stored.layouts.items() if dtype}
        if odd := next((name for name in wanted | found if wanted.get(name) != found.get(name)), None):
            raise UserError(f"{self._stored.path} does not fit config.json, in the tensor {odd}")
        return {
            name: torch.empty(wanted[name], dtype=self._stored.layouts[name][1], device="meta")
            for name in wanted
        }

    def read(self, name: str) -> Tensor:
        return self._published.read(name) if self._published else self._stored.mapped(name).clone()

    def packed(self, name: str, device: torch.device) -> QuantizedWeight | None:
        link = self._links.get(name)
        return self._stored.packed(link, device, name.removesuffix(".weight")) if link else None
