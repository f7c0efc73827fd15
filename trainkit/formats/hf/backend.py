"""Reads and writes the folders of the `transformers` back end. Importing it loads that library."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.config.sections.root import DEFAULT_CONTEXT_LENGTH
from trainkit.errors import UserError
from trainkit.families.base import UNRUN_CODE
from trainkit.formats.description import CONFIG_FILE, HFOrigin, ModelDescription
from trainkit.formats.hf.backend_quantized import WIDENED, StoredTensors, method_of
from trainkit.formats.hf.folder import read_codec
from trainkit.formats.hf.generation import read_generation
from trainkit.formats.hf.own_settings import with_own_settings, without_own_settings
from trainkit.formats.hf.quantization_config import QUANTIZATION_KEY
from trainkit.formats.hf.weights import DERIVED_BUFFER
from trainkit.formats.tensor_files import listed
from trainkit.formats.weights import Weights, WeightsView
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.models.hf import library
from trainkit.models.hf.conversion import Loaded, Saved
from trainkit.models.hf.model import HFModel, build_pristine
from trainkit.models.hf.probe import probe
from trainkit.models.hf.wiring import SOURCE, TARGET, token_layers
from trainkit.specs.backend import Probed, TransformersSpec
from trainkit.specs.block import Kind
from trainkit.specs.model import StackConfig
from trainkit.specs.modules import GENERATOR
from trainkit.specs.quantization import Quantization

logger = logging.getLogger(__name__)

_POSITIONS = r"^(max_(\w+_)?position(s|_embeddings)|max_seq_len|n_positions)$"
_AUXILIARY_LOSS = r"(aux|z)_loss_(coef|alpha|weight)"
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def open_backend_folder(folder: Path, config: Mapping[str, Any]) -> tuple[ModelDescription, Weights]:
    """`config` is the folder's config.json. The weights are opened too, as they decide what is tied."""
    plain = {key: value for key, value in without_own_settings(config).items() if key != QUANTIZATION_KEY}
    try:
        hf = library.build(library.read_config(plain))
        layers = token_layers(hf)
    except UserError as error:
        raise UserError(f"{folder / CONFIG_FILE}: {error}") from error
    files = _Files(folder, hf, config.get(QUANTIZATION_KEY))
    outline = _outline(plain, hf, layers, files)
    model = HFModel(outline, outline.vocabulary_size)
    weights, carried = files.weights_of(model), files.unused_by(model)
    architecture = outline.model_copy(update=_module_fields(model))
    known = library.text_configs(hf.config)[::-1]
    ids = {
        key: each
        for part in known
        for key, each in vars(part).items()
        if "_token_id" in key and each is not None
    }
    translates = architecture.encoder is not None
    generation = read_generation(folder, ids | plain | {"is_encoder_decoder": translates} | ids)
    codec, inference = read_codec(folder, plain, generation, outline.vocabulary_size, translates=translates)
    notices = list(_notices(config, hf.config))
    published = ModelDescription(
        architecture,
        codec,
        architecture.n_positions or DEFAULT_CONTEXT_LENGTH,
        inference,
        dropout={key: architecture.rate(key) for key in ("dropout", "attention_dropout")},
        lineage=HFOrigin(plain, generation.raw, list(generation.ignored), notices, folder, carried),
        quantization=files.quantization(model),
    )
    return with_own_settings(published, config, folder), weights


def _outline(config: dict[str, Any], hf: Any, layers: dict[str, str], files: "_Files") -> TransformersSpec:
    rows, width = hf.get_submodule(layers[GENERATOR]).weight.shape
    stack = StackConfig(layers=1, hidden_size=width, heads=1)
    # T5's `n_positions` limits nothing, and is no key of its class.
    limits = library.settings(hf.config, _POSITIONS)
    declared = {key for part in library.text_configs(hf.config) for key in part.__dataclass_fields__}
    weights = {name: f"{path}.weight" for name, path in layers.items()}
    return TransformersSpec(
        encoder=stack if SOURCE in layers else None,
        decoder=stack,
        position_encoding_type="Learned",
        n_positions=min((each for key, each in limits.items() if key in declared and each > 0), default=None),
        share_embeddings=SOURCE in layers and files.are_tied(weights[SOURCE], weights[TARGET]),
        share_decoder_embeddings=files.are_tied(weights[TARGET], weights[GENERATOR]),
        generator_bias=hf.get_submodule(layers[GENERATOR]).bias is not None,
        config=config,
        vocabulary_size=rows,
        hf_paths=layers,
        rates=library.dropout_rates(hf.config),
    )


def _module_fields(model: HFModel) -> dict[str, Any]:
    """A recipe can name each module that has just a weight, and perhaps a bias, all to itself."""
    kinds: dict[str, Kind] = {SOURCE: "embedding", TARGET: "embedding", GENERATOR: "linear"}
    kinds |= dict.fromkeys(model.linears, "linear")
    trained = {name for name, each in model.origins.items() if len(each.names) == 1} - model.constants
    modules: dict[str, Kind] = {}
    for path, module in model.named_modules():
        own = {name for name, _ in module.named_parameters()}
        if path in kinds or (own - {"bias"} == {"weight"} and {f"{path}.{each}" for each in own} <= trained):
            modules[path] = kinds.get(path, "other")
    in_blocks = {each for block in model.blocks() for each in block.parameters() if each.ndim > 1}
    unadaptable = (
        name.removesuffix(".weight")
        for name, each in model.named_parameters()
        if each in in_blocks and name not in model.constants and name.removesuffix(".weight") not in kinds
    )
    narrow = {"fp16": torch.float16, "bf16": torch.bfloat16}
    return {
        "modules": modules,
        "transposed": model.transposed,
        "unadaptable": list(
            dict.fromkeys(".".join(re.sub(r"\.\d+", "", each).split(".")[-2:]) for each in unadaptable)
        ),
        "needs_fp32": [name for name, dtype in narrow.items() if model.kept_in_fp32(dtype)],
    }


def _notices(given: Mapping[str, Any], config: Any) -> Iterator[str]:
    for key, value in library.layer_drop(config).items():
        yield f"{key} ({value}) is not carried over"
    for key, value in library.settings(config, _AUXILIARY_LOSS).items():
        yield f"{key} ({value}) is not carried over: this loss would depend on how a step is divided"
    if given.get("auto_map"):
        yield UNRUN_CODE
    if method_of(given.get(QUANTIZATION_KEY)) in WIDENED:
        yield "The model's quantized weights are widened to bf16"


@dataclass(frozen=True)
class _PackedView(WeightsView):
    packed: Callable[[str, torch.device], QuantizedWeight | None]


class _Files:
    """A folder's weights, under the names that `hf`, which is on the meta device, has in memory."""

    def __init__(self, folder: Path, hf: Any, quantization: Any) -> None:
        self._stored = stored = StoredTensors(folder, quantization)
        self._path, self._hf = stored.path, hf
        try:
            self._loaded = Loaded(hf, stored.meta_tensors, stored.read)
        except UserError as error:
            raise UserError(f"{stored.path} does not fit {CONFIG_FILE}: {error}") from error
        stored.find_schemes({key: name for name, key in self._loaded.renamed.items()})
        self._state = hf.state_dict(keep_vars=True)

    @cached_property
    def _ties(self) -> dict[Tensor, list[str]]:
        """Each tensor's names that are stored, from the one that the others are tied to."""
        ties: dict[Tensor, list[str]] = {each: [] for each in self._state.values()}
        for name in sorted(
            self._loaded.meta_tensors, key=lambda name: name in self._hf.all_tied_weights_keys
        ):
            if name in self._state:
                ties[self._state[name]].append(name)
        return ties

    def _stored_as(self, name: str) -> str | None:
        return name if name in self._loaded.meta_tensors else next(iter(self._ties[self._state[name]]), None)

    def _are_equal(self, first: str | None, second: str | None) -> bool:
        return (
            not (first and second)
            or first == second
            or self._loaded.read(first).equal(self._loaded.read(second))
        )

    def _unequal_copy(self, source: str | None, names: tuple[str, ...]) -> str | None:
        copies = (each for each in names if each in self._loaded.meta_tensors)
        return next((each for each in copies if not self._are_equal(source, each)), None)

    def are_tied(self, first: str, second: str) -> bool:
        """As in `from_pretrained`, stored weights that differ overrule the config. Flan-T5 needs that."""
        return self._state[first] is self._state[second] and self._are_equal(
            *map(self._stored_as, (first, second))
        )

    def weights_of(self, model: HFModel) -> Weights:
        """Under our names. A missing or misshapen tensor is an error, where transformers would draw one."""
        loaded, origins, problems = self._loaded, model.origins, list[str]()
        sources = {name: self._stored_as(each.names[0]) for name, each in origins.items()}
        optional = "|".join(self._hf._keys_to_ignore_on_load_missing or ["$^"])
        derived = [
            origins[name].names[0]
            for name in model.constants
            if not sources[name] and re.search(optional, origins[name].names[0])
        ]
        if derived:
            library.initialize(self._hf, derived)
        made = {name: self._hf.get_parameter_or_buffer(name).detach() for name in derived}
        meta_tensors = {}
        for name, wanted in model.named_parameters():
            origin, source = origins[name], sources[name]
            found = loaded.meta_tensors[source] if source else made.get(origin.names[0])
            shape = origin.to_theirs(wanted).shape
            if found is None:
                problems.append(f"{origin.names[0]} is missing")
            elif found.shape != shape:
                problems.append(f"{source} is {list(found.shape)}, not {list(shape)}")
            elif found.dtype not in _FLOATS and not origin.integer_dtype:
                problems.append(f"{source} is not stored as float32, float16 or bfloat16")
            elif other := self._unequal_copy(source, origin.names):
                problems.append(f"{other} differs from {source}, to which it is tied")
            else:
                meta_tensors[name] = wanted.detach().to(
                    torch.float32 if origin.integer_dtype else found.dtype
                )
        problems += [f"{key} is surplus" for key in self._unknown]
        if problems:
            raise UserError(
                f"{self._path} does not fit {CONFIG_FILE}:{listed(problems)}\nTake both from the same model"
            )

        def read(name: str) -> Tensor:
            origin, source = origins[name], sources[name]
            tensor = loaded.read(source) if source else made[origin.names[0]]
            if origin.integer_dtype and not tensor.float().to(tensor.dtype).equal(tensor):
                raise UserError(
                    f"{self._path}: {source} holds integers that are too large for trainkit to keep"
                )
            return origin.to_ours(tensor).to(
                meta_tensors[name].dtype, memory_format=torch.contiguous_format, copy=True
            )

        keys = self._packed_names(model)

        def packed(name: str, device: torch.device) -> QuantizedWeight | None:
            return self._stored.packed(keys[name], device) if name in keys else None

        return _PackedView(meta_tensors, read, packed)

    def _packed_names(self, model: HFModel) -> dict[str, str]:
        """The stored names of the weights that can stay packed, by ours. Stacked experts cannot."""
        names = (f"{each}.weight" for each in model.linears if each not in model.transposed)
        keys = {name: self._loaded.renamed.get(model.origins[name].names[0], "") for name in names}
        return {name: key for name, key in keys.items() if key in self._stored.schemes}

    def quantization(self, model: HFModel) -> Quantization | None:
        keys = self._packed_names(model)
        schemes = {name.removesuffix(".weight"): self._stored.schemes[key] for name, key in keys.items()}
        return Quantization(layout=self._stored.layout, schemes=schemes) if schemes else None

    @cached_property
    def _surplus(self) -> dict[str, str]:
        """The stored names that the model has no place for, each as it would be in memory."""
        derived = {name for name, _ in self._hf.named_buffers()}
        unused = self._loaded.unused.items()
        return {key: name for key, name in unused if not (name in derived or DERIVED_BUFFER.search(key))}

    @property
    def _unknown(self) -> list[str]:
        """transformers knows of some that it leaves out, such as layers that predict several tokens."""
        known = "|".join(self._hf._keys_to_ignore_on_load_unexpected or ["$^"])
        return [
            key
            for key, name in self._surplus.items()
            if not (re.search(known, name) or re.search(known, key))
        ]

    def unused_by(self, model: HFModel) -> list[str]:
        """The stored names that an export must carry over."""
        used = {name for each in model.origins.values() for name in each.names}
        unused = (name for name in self._loaded.meta_tensors if name not in used)
        names = {*self._surplus, *(key for name in unused for key in self._loaded.sources(name))}
        if packed := next((each for each in sorted(names) if each not in self._stored.plain), None):
            logger.warning(
                "An export leaves out the quantized weights that the model does not use, as %s", packed
            )
        return sorted(names & self._stored.plain)


def as_saved(description: ModelDescription, weights: Weights, dtype: torch.dtype | None) -> Weights:
    """A plain model's weights as `save_pretrained` writes them, and in `dtype` if one is given."""
    architecture, size = description.architecture, description.codec.sizes[0]
    assert isinstance(architecture, TransformersSpec)
    model, hf = HFModel(architecture, size), build_pristine(architecture, size)
    wide = model.kept_in_fp32(dtype) if dtype else []
    ours = {
        theirs: name
        for name, origin in model.origins.items()
        for theirs in (origin.names if origin.names[0] in hf.all_tied_weights_keys else origin.names[:1])
        if theirs not in (hf._keys_to_ignore_on_save or ())
    }

    def converted(theirs: str, tensor: Tensor) -> Tensor:
        origin = model.origins[name := ours[theirs]]
        tensor = tensor.detach().to(origin.integer_dtype or (None if name in wide else dtype) or tensor.dtype)
        return origin.to_theirs(tensor)

    meta_tensors = {theirs: converted(theirs, weights.meta_tensors[name]) for theirs, name in ours.items()}
    return Saved(hf, meta_tensors, lambda theirs: converted(theirs, weights.read(ours[theirs])))


def probe_stored(description: ModelDescription, weights: Weights, device: torch.device) -> Probed:
    """For a model without an adapter."""
    assert isinstance(description.architecture, TransformersSpec)
    return probe(HFModel(description.architecture, description.codec.sizes[0]), weights.read, device)
