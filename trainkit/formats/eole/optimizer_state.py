"""eole's optimizer.pt: the number of updates, and torch's state for each parameter by its number."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.formats.eole.folder import EoleFolder
from trainkit.formats.eole.weights import stored_names, unused_rows
from trainkit.formats.weights import meta_model
from trainkit.runs.eole_folder import OPTIMIZER_FILE

_ADAM = {"step", "exp_avg", "exp_avg_sq"}
# What torch keeps for a parameter. Other libraries' optimizers use some of these names for other things.
_KINDS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "adagrad": {"step", "sum"},
    "adadelta": {"step", "square_avg", "acc_delta"},
}
_STATELESS = ("sgd",)
_OTHER_LAYOUT = "the file is not as eole 0.6 writes it"
_OTHER_PARAMETERS = "they are for other parameters than the model's"


@dataclass(frozen=True)
class OptimizerState:
    """`tensors` go by `<native name>.<kind of state>`. `loss` says why there are none, if there should be."""

    step: int
    tensors: dict[str, Tensor]
    loss: str | None = None


class _Unusable(Exception):
    pass


def read_optimizer_state(folder: EoleFolder) -> OptimizerState:
    """What cannot be read is left out. The tensors are mapped, so they cost nothing until they are used."""
    step = folder.description.step
    try:
        content = _load(folder.path / OPTIMIZER_FILE)
        step = content["training_step"] - 1  # eole stores the number of the next update.
        return OptimizerState(step, _tensors(folder, content.get("optimizer")))
    except _Unusable as reason:
        return OptimizerState(step, {}, str(reason))


def _load(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Unpickling a damaged file can fail in any way.
        raise _Unusable("the file is damaged, or holds objects that are not safe to load") from error
    if not isinstance(content, dict) or type(step := content.get("training_step")) is not int or step < 1:
        raise _Unusable(_OTHER_LAYOUT)
    return content


def _tensors(folder: EoleFolder, saved: Any) -> dict[str, Tensor]:
    optimizer = folder.recipe["training"].get("optim", "sgd")
    if optimizer in _STATELESS:
        return {}
    if optimizer not in _KINDS:
        raise _Unusable(f"trainkit does not read eole's state for {optimizer}")
    names, model, tensors = _trained_names(folder), meta_model(folder.description), {}
    try:
        if [len(group["params"]) for group in saved["param_groups"]] != [len(names)]:
            raise _Unusable(_OTHER_PARAMETERS)
        for number, own in saved["state"].items():
            if own.keys() != _KINDS[optimizer]:
                raise _Unusable(f"they are not those of torch's {optimizer}, as happens without use_amp")
            name = names[number]
            for kind, whole in own.items():
                tensor = whole[unused_rows(name, folder.skipped_positions) :] if whole.ndim else whole
                if tensor.shape != (() if kind == "step" else model.get_parameter(name).shape):
                    raise _Unusable(_OTHER_PARAMETERS)
                tensors[f"{name}.{kind}"] = tensor
    except (LookupError, TypeError, AttributeError) as error:
        raise _Unusable(_OTHER_LAYOUT) from error
    return tensors


def _trained_names(folder: EoleFolder) -> list[str]:
    """In eole's order. A table that the target shares with the source is frozen by the source's key."""
    embeddings = folder.config["model"].get("embeddings") or {}
    frozen = [
        f"{side}_emb"
        for side, key in (("src", "enc"), ("tgt", "dec"))
        if embeddings.get(f"freeze_word_vecs_{key}")
    ]
    return [
        name
        for name, (first, *_) in stored_names(folder.description).items()
        if first.removesuffix(".embeddings.weight") not in frozen
    ]
