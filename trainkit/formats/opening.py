"""`open_model`, which opens any model that a user can name. Weights, and torch, are loaded on demand."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from trainkit.errors import UserError
from trainkit.families.registry import is_native
from trainkit.formats.description import CONFIG_FILE, ModelDescription
from trainkit.formats.eole.folder import EoleFolder
from trainkit.formats.hf.folder import describe_hf_folder
from trainkit.hub.models import address_hint, fetch_model, is_hub_name
from trainkit.runs.folder import (
    ADAPTER_CONFIG_FILE,
    MODEL_FOLDER,
    RunFolder,
    find_model_folder,
    is_eole_config,
)
from trainkit.runs.manifest import MANIFEST_FILE, Manifest
from trainkit.specs.backend import Backend, Probed, TransformersSpec, backend_of
from trainkit.storage import read_json

if TYPE_CHECKING:
    import torch

    from trainkit.formats.weights import Weights


@dataclass(frozen=True)
class StoredModel:
    """An opened model of any format.

    `name` is its permanent identifier: an absolute folder, or `hub/name@commit`. `native_weights` opens the
    weights in its folder, which for an adapter are only the adapter's. `eole` is set if eole wrote the
    folder.
    """

    name: str
    folder: Path
    description: ModelDescription
    native_weights: Callable[[], "Weights"]
    is_hf: bool = False
    eole: EoleFolder | None = None

    @property
    def step_folder(self) -> Path | None:
        """The checkpoint that this model is part of."""
        parent = self.folder.parent
        return parent if self.folder.name == MODEL_FOLDER and (parent / MANIFEST_FILE).is_file() else None

    @property
    def recipe(self) -> dict[str, Any] | None:
        """The recipe of the run that saved it. Of an eole run, only the keys that a new run may inherit."""
        if self.eole:
            return self.eole.recipe
        return Manifest.read(self.step_folder).recipe if self.step_folder else None

    @property
    def has_training_state(self) -> bool:
        return self.eole.has_optimizer if self.eole else self.step_folder is not None

    @property
    def lacking(self) -> list[str]:
        """Its decoding settings that trainkit does not support."""
        source = self.eole or self.description.lineage
        return source.lacking if source else []

    @property
    def is_quantized(self) -> bool:
        """Whether its files hold quantized weights. An adapter's never do."""
        return self.description.quantization is not None and self.description.adapter is None

    @property
    def folders(self) -> list[Path]:
        """Its folder, and that of its base."""
        return [self.folder, *([self.base().folder] if self.description.adapter else [])]

    def base(self) -> "StoredModel":
        adapter = self.description.adapter
        assert adapter
        return _open_base(adapter.base, self.name, self.backend)

    @property
    def backend(self) -> Backend:
        return backend_of(self.description.architecture)

    def generative(self, use: str) -> "StoredModel":
        """The model, unless it is a reward model, which has lost what `use` needs."""
        if self.description.architecture.add_score:
            hint = "name it among objective.rewards, or export it with --format hf"
            raise UserError(f"{self.name} is a reward model, which cannot {use}; {hint}")
        return self

    @property
    def needs_probe(self) -> bool:
        """Whether it is on the back end, and has not been checked under this version of transformers."""
        spec = self.description.architecture
        return isinstance(spec, TransformersSpec) and not (
            spec.probed and spec.probed.version == version("transformers")
        )

    def probed(self, device: "torch.device") -> "StoredModel":
        """The model, with the shortcuts that are right for it. Finding those runs it on a few tokens."""
        if not self.needs_probe:
            return self
        from trainkit.formats.hf.backend import probe_stored

        plain = self.base() if self.description.adapter else self
        return self.with_probed(probe_stored(plain.description, plain.native_weights(), device))

    def with_probed(self, probed: Probed) -> "StoredModel":
        architecture = self.description.architecture.model_copy(update={"probed": probed})
        return replace(self, description=replace(self.description, architecture=architecture))

    def weights(self, *, original_base: bool = False) -> "Weights":
        """The weights with any adapter merged. QLoRA's base is quantized first, unless `original_base`."""
        from trainkit.formats.weights import MergedLoraWeights

        if self.description.adapter is None:
            return self.native_weights()
        base, _ = base_weights(self.base(), self.description, self.name)
        return MergedLoraWeights(base, self.native_weights(), self.description, quantizes=not original_base)


def open_model(
    name: str | PathLike[str], base: str | PathLike[str] | None = None, backend: str = "auto"
) -> StoredModel:
    """Opens a folder, a run or a hub name. `base` overrides the base that an adapter has recorded.

    Only a Hugging Face model has a choice of `backend`. On `transformers` its weights are downloaded at once.
    """
    if backend not in get_args(Backend):
        raise UserError(f"`{backend}` is not a back end; choose from {', '.join(get_args(Backend))}")
    found, folder, with_weights = locate(fspath(name))
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        from trainkit.formats.peft import PeftAdapter

        adapter = PeftAdapter(with_weights())
        stored_base = _open_base(fspath(base or adapter.base_name()), found, backend)
        description, weights = adapter.on_base(
            stored_base.description, stored_base.name, stored_base.native_weights
        )
        return StoredModel(found, folder, description, lambda: weights)
    config = read_json(folder / CONFIG_FILE)
    if isinstance(config, dict) and "text_config" in config:
        from trainkit.formats.hf.carried import with_stored_head

        config = with_stored_head(config, folder, with_weights)
    if isinstance(config, dict) and config.get("format") == "trainkit":
        model = open_native_model(with_weights(), found)
    elif is_eole_config(config):
        model = _eole_model(EoleFolder.read(folder, config), found)
    elif backend == "native" or not isinstance(config, dict) or (backend == "auto" and is_native(config)):
        model = _hf_model(describe_hf_folder(folder, config), found, folder, with_weights)
    else:
        model = _backend_model(with_weights(), found)
    check_backend(model.backend, backend, found)
    return model if base is None else with_base(model, fspath(base))


def check_backend(kept: str, asked: str, name: str) -> None:
    if asked not in ("auto", kept):
        hint = "to change it, start from its `trainkit export --format hf`"
        raise UserError(f"{name} keeps the {kept} back end, on which it was trained; {hint}")


def _backend_model(folder: Path, name: str) -> StoredModel:
    from trainkit.formats.hf.backend import open_backend_folder

    description, weights = open_backend_folder(folder, read_json(folder / CONFIG_FILE))
    return StoredModel(name, folder, description, lambda: weights, True)


def base_weights(base: StoredModel, description: ModelDescription, adapter: str) -> tuple["Weights", str]:
    """The base's weights, resized for an adapter's `description`, and their fingerprint, which must match."""
    from trainkit.formats.weights import ResizedWeights, fingerprint

    assert description.adapter
    weights, wanted = base.native_weights(), description.adapter.base_fingerprint
    found = fingerprint(weights)
    if wanted not in (None, found) and wanted != _fingerprint_on_the_other_backend(base):
        problem = f"{base.name} is not the base that the adapter {adapter} was trained on"
        raise UserError(f"{problem}: the fingerprint of its weights is {found}, not {wanted}")
    return ResizedWeights(weights, base.description.architecture, description), found


def _fingerprint_on_the_other_backend(base: StoredModel) -> str | None:
    """The two name and fuse weights differently, and an exported adapter runs on either."""
    from trainkit.formats.weights import fingerprint

    with suppress(UserError):
        other = open_model(base.name, backend="transformers" if base.backend == "native" else "native")
        return fingerprint(other.native_weights())
    return None


def _hf_model(
    description: ModelDescription, name: str, folder: Path, with_weights: Callable[[], Path]
) -> StoredModel:
    def weights() -> "Weights":
        from trainkit.formats.hf.quantized_weights import QuantizedWeights
        from trainkit.formats.hf.weights import HFWeights

        assert description.lineage
        if description.quantization:
            return QuantizedWeights(with_weights(), description, is_hf=True)
        return HFWeights(with_weights(), description.lineage.config)

    return StoredModel(name, folder, description, weights, True)


def open_native_model(folder: Path, name: str) -> StoredModel:
    """Opens a model folder that trainkit has written."""
    description = _with_kept_base(ModelDescription.read(folder), RunFolder(folder.parent.parent))

    def weights() -> "Weights":
        from trainkit.formats.hf.quantized_weights import QuantizedWeights
        from trainkit.formats.weights import NativeWeights

        if description.quantization and not description.adapter:
            return QuantizedWeights(folder, description, is_hf=False)
        return NativeWeights(folder, description)

    return StoredModel(name, folder, description, weights)


def _with_kept_base(description: ModelDescription, run: RunFolder) -> ModelDescription:
    """Points an adapter at the copy of its base that its run keeps, if there is one."""
    adapter = description.adapter
    if not (
        adapter and adapter.base_fingerprint and (kept := run.kept_base(adapter.base_fingerprint)).is_dir()
    ):
        return description
    return replace(description, adapter=replace(adapter, base=str(kept.resolve())))


def _eole_model(folder: EoleFolder, name: str) -> StoredModel:
    def weights() -> "Weights":
        from trainkit.formats.eole.weights import EoleWeights

        return EoleWeights(folder.path, folder.description, folder.skipped_positions)

    return StoredModel(name, folder.path, folder.description, weights, eole=folder)


def with_base(model: StoredModel, base: str) -> StoredModel:
    if model.description.adapter is None:
        raise UserError(f"{model.name} is a full model, not an adapter; leave out --base")
    adapter = replace(model.description.adapter, base=base)
    return replace(model, description=replace(model.description, adapter=adapter))


def _open_base(name: str, adapter: str, backend: str) -> StoredModel:
    try:
        found, folder, _ = locate(name)
    except UserError as error:
        hint = "if it has moved, name it with --base, or in a recipe with train_from"
        raise UserError(
            f"cannot open the base of the adapter {adapter}: {error}\n{hint.capitalize()}"
        ) from error
    # Checked before opening, as an adapter may name itself.
    if (folder / ADAPTER_CONFIG_FILE).is_file() or (
        base := open_model(found, backend=backend)
    ).description.adapter:
        raise UserError(f"{name} is itself an adapter, so it is not the base of {adapter}")
    return base


def locate(name: str) -> tuple[str, Path, Callable[[], Path]]:
    """The model's permanent name, its folder, and a function that downloads its weights if need be."""
    if "://" in name:
        raise UserError(f"{name}: {address_hint(name)}")
    path = Path(name).expanduser()
    # A missing `run/step_9` beside a folder `run` is a typo, not a hub name.
    is_local = path.exists() or not is_hub_name(name) or (len(path.parts) > 1 and path.parent.is_dir())
    if is_local:
        folder = find_model_folder(path).resolve()
        return (
            str(folder.parent if (folder.parent / MANIFEST_FILE).is_file() else folder),
            folder,
            lambda: folder,
        )
    found = fetch_model(name, weights=False)
    pinned = f"{found.repository}@{found.commit}"
    return pinned, found.folder, lambda: fetch_model(pinned, weights=True).folder
