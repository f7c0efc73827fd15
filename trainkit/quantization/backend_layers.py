"""Finds the matrices of a model on the `transformers` back end that can be stored packed."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainkit.errors import UserError
from trainkit.families.base import WeightMap
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.backend import as_saved
from trainkit.formats.hf.quantization_config import config_entry
from trainkit.formats.weights import Weights
from trainkit.models.hf import library
from trainkit.models.hf.conversion import Loaded
from trainkit.models.hf.model import HFModel, build_pristine
from trainkit.quantization.settings import QuantizeSettings
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.quantization import Quantization

logger = logging.getLogger(__name__)

_ROUTER = re.compile(r"\.(gate|shared_expert_gate|router(\.\w+)?)\.weight$")
_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")


class BackendLayers:
    """`weights` are as `save_pretrained` writes them. `modules` and `experts` go by those names too."""

    def __init__(
        self,
        description: ModelDescription,
        weights: Weights,
        dtype: torch.dtype | None,
        settings: QuantizeSettings,
    ) -> None:
        architecture, size = description.architecture, description.codec.sizes[0]
        assert isinstance(architecture, TransformersSpec)
        layout = settings.layout
        self.weights = as_saved(description, weights, dtype)
        model, hf = HFModel(architecture, size), build_pristine(architecture, size)
        loaded = Loaded(hf, self.weights.meta_tensors, self.weights.read)
        self._linears = {path: each for path, each in hf.named_modules() if isinstance(each, nn.Linear)}
        in_blocks = {each for block in model.blocks() for each in block.parameters() if each.ndim > 1}
        matrices = {name: each for name, each in model.named_parameters() if each in in_blocks}
        # transformers would not pack a layer that it keeps in fp32, or whose weight the model reads itself.
        kept = {*model.uncast, *model.kept_in_fp32(torch.float16)}
        self._in_memory: dict[str, str] = {}
        self.experts: list[str] = []
        left: dict[str, int] = {}
        for name, matrix in matrices.items():
            theirs = model.origins[name].names[0]
            path, sources = theirs.removesuffix(".weight"), loaded.sources(theirs)
            is_known = type(self._linears.get(path)) is nn.Linear or layout != "bitsandbytes"
            if _ROUTER.search(theirs):
                continue
            if path in self._linears and is_known and name not in kept and theirs in loaded.renamed:
                self._in_memory[sources[0].removesuffix(".weight")] = path
            elif matrix.ndim == 3 and layout == "compressed-tensors" and all(map(_EXPERT.search, sources)):
                self.experts += [each.removesuffix(".weight") for each in sources]
            else:
                left[theirs] = matrix.numel()
        self.modules = [*self._in_memory, *self.experts]
        if not self._in_memory:
            problem = (
                f"transformers would load no layer of this {architecture.model_type} model from {layout}"
            )
            raise UserError(f"{problem}; `predict --compute-dtype int8` quantizes it as it loads")
        if (share := sum(left.values()) / sum(each.numel() for each in matrices.values())) > 0.05:
            problem = "%.0f%% of the blocks' weights, such as %s, stay as they are"
            logger.warning(
                f"{problem}: transformers would not load them packed",
                100 * share,
                max(left, key=left.__getitem__),
            )
        if settings.method == "rtn" and not library.loads_without_weights(hf, self._in_memory.values()):
            problem = f"transformers fails to load a {architecture.model_type} model with packed integers"
            logger.warning("%s, unless it gets `CompressedTensorsConfig(dequantize=True)`", problem)

    def config_entry(self, quantization: Quantization, type_name: str, *, double: bool) -> Mapping[str, Any]:
        """It names layers as they are in memory."""
        schemes = {
            WeightMap(self._in_memory.get(module, module), (module,)): each
            for module, each in quantization.schemes.items()
        }
        packed = set(self._in_memory.values())
        skipped = [each for each in self._linears if each not in packed]
        return config_entry(quantization.layout, schemes, skipped, type_name, double=double)
