"""`MultiNodeTrainer`'s checkpoints: a user's module and optimizer, in the format of a run's state."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.checkpoint.tensors import CheckpointReader, commit, remove, temp_path, tensors_to_write
from trainkit.comm import Comm
from trainkit.errors import UserError
from trainkit.parallel.external.wrapped_module import WrappedModule
from trainkit.runs.folder import STATE_FOLDER
from trainkit.runs.manifest import DamagedCheckpoint, Manifest


def save_wrapped(folder: Path, wrapped: WrappedModule, step: int, extra: Any, savers: Comm) -> None:
    tensors, plain_state = _module_tensors(wrapped), dict[str, dict[str, Any]]()
    for name, parameter in wrapped.parameters.items():
        for kind, value in wrapped.optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"optimizer.{name}.{kind}"] = value
            else:
                plain_state.setdefault(name, {})[kind] = value
    content = {
        "optimizer": type(wrapped.optimizer).__name__,
        "groups": _groups(wrapped),
        "state": plain_state,
        "extra": extra,
    }
    try:
        content = json.loads(json.dumps(content))
    except TypeError as error:
        raise UserError(f"`extra` and the optimizer's settings must be plain JSON values: {error}") from error
    if savers.from_leader(folder.exists()):
        raise UserError(f"{folder} already exists; a checkpoint is never replaced, so name a new folder")
    if savers.is_leader:
        remove(temp_path(folder))
    savers.barrier()
    # Buffers may differ from rank to rank, and only one rank's belong together.
    buffers = {name: tensors.pop(name) for name in list(tensors) if name.startswith("buffers.")}
    local = tensors_to_write(tensors, savers, savers.size) | (buffers if savers.is_leader else {})
    commit(folder, local, Manifest(step, {}, {}, content, {}), savers)
    savers.barrier()


def load_wrapped(folder: Path, wrapped: WrappedModule, comm: Comm) -> tuple[int, Any]:
    """Loads a checkpoint, and returns its step and `extra`. It changes nothing unless everything fits."""
    manifest = _verified_manifest(folder, comm)
    stored, tensors, content = (
        CheckpointReader(folder / STATE_FOLDER),
        _module_tensors(wrapped),
        manifest.progress,
    )
    _check_fit(folder, stored, tensors, content, wrapped)
    optimizer = wrapped.optimizer
    optimizer.state.clear()
    for name, values in content["state"].items():
        optimizer.state[wrapped.parameters[name]].update(values)
    for key, meta in stored.meta_tensors.items():
        if key.startswith("optimizer."):
            name, _, kind = key.removeprefix("optimizer.").rpartition(".")
            tensors[key] = optimizer.state[wrapped.parameters[name]][kind] = _empty_state(meta, wrapped, name)
    stored.fill(tensors)
    for group, saved in zip(optimizer.param_groups, content["groups"], strict=True):
        group.update(
            {key: _from_json(group.get(key), value) for key, value in saved.items() if key != "params"}
        )
    wrapped.refresh_mirrors()
    return manifest.step, content["extra"]


def _verified_manifest(folder: Path, comm: Comm) -> Manifest:
    comm.barrier()  # Some ranks may still be saving it.
    if not folder.is_dir():
        raise UserError(f"{folder} is not a checkpoint's folder")
    damage = None
    try:
        manifest = Manifest.read(folder)
        for name in comm.share(manifest.files):
            manifest.verify(folder, name)
    except DamagedCheckpoint as error:
        damage = str(error)
    if damage := next(filter(None, comm.gather(damage)), None):
        raise UserError(f"the checkpoint {folder} is damaged: {damage}")
    if "groups" not in manifest.progress:
        raise UserError(f"{folder} is a step of a recipe's run, not a MultiNodeTrainer's checkpoint")
    return manifest


def _check_fit(
    folder: Path,
    stored: CheckpointReader,
    tensors: dict[str, Tensor],
    content: dict[str, Any],
    wrapped: WrappedModule,
) -> None:
    saved = {
        name: list(each.shape)
        for name, each in stored.meta_tensors.items()
        if not name.startswith("optimizer.")
    }
    for name in dict.fromkeys([*tensors, *saved]):
        here = list(tensors[name].shape) if name in tensors else "missing"
        if saved.get(name, "missing") != here:
            raise UserError(
                f"{folder} does not fit: {name} is {saved.get(name, 'missing')} there, and {here} here"
            )
    if content["optimizer"] != type(wrapped.optimizer).__name__:
        raise UserError(
            f"{folder} holds the state of {content['optimizer']}, not of {type(wrapped.optimizer).__name__}"
        )
    if [sorted(group["params"]) for group in content["groups"]] != [
        sorted(group["params"]) for group in _groups(wrapped)
    ]:
        raise UserError(f"{folder} does not fit: its optimizer has different parameter groups")


def _module_tensors(wrapped: WrappedModule) -> dict[str, Tensor]:
    wrapped.settle()
    weights = {f"weights.{name}": each.detach() for name, each in wrapped.parameters.items()}
    # The state dict leaves out buffers that are only caches.
    persistent = wrapped.module.state_dict().keys()
    return weights | {
        f"buffers.{name}": each for name, each in wrapped.module.named_buffers() if name in persistent
    }


def _groups(wrapped: WrappedModule) -> list[dict[str, Any]]:
    names = {parameter: name for name, parameter in wrapped.parameters.items()}
    return [
        {key: value.item() if isinstance(value, Tensor) else value for key, value in group.items()}
        | {"params": [names[each] for each in group["params"]]}
        for group in wrapped.optimizer.param_groups
    ]


def _empty_state(meta: Tensor, wrapped: WrappedModule, name: str) -> Tensor:
    parameter, defaults = wrapped.parameters[name], wrapped.optimizer.defaults
    if meta.shape == parameter.shape:
        return torch.zeros_like(parameter, dtype=meta.dtype)
    # torch keeps a step's count on the CPU, unless a kernel has to read it.
    on_device = meta.ndim or defaults.get("fused") or defaults.get("capturable")
    return torch.zeros_like(meta, device=parameter.device if on_device else "cpu")


def _from_json(old: Any, value: Any) -> Any:
    """`value` in the type of `old`, as JSON has neither tuples nor tensors."""
    if isinstance(old, Tensor):
        return old.fill_(value)
    return tuple(value) if isinstance(old, tuple) else value
