"""The weights and the optimizer's state in an eole folder, under the native names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.eole.folder import EoleFolder
from trainkit.formats.tensor_files import TensorFiles, listed
from trainkit.formats.weights import meta_model
from trainkit.runs.folder import OPTIMIZER_FILE, WEIGHT_FILES
from trainkit.specs.model import ModelSpec

# eole's name -> the native one, in the order of eole's parameters, which indexes its optimizer's state.
_ATTENTION = {
    "linear_keys": "linear_keys",
    "linear_values": "linear_values",
    "linear_query": "linear_query",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
    "final_linear": "final_linear",
}
_BLOCK = {
    "input_layernorm": "self_attn_norm",
    **{f"self_attn.{eole}": f"self_attn.{native}" for eole, native in _ATTENTION.items()},
    "precontext_layernorm": "context_attn_norm",
    **{f"context_attn.{eole}": f"context_attn.{native}" for eole, native in _ATTENTION.items()},
    "post_attention_layernorm": "mlp_norm",
    **{f"mlp.{name}": f"mlp.{name}" for name in ("gate_up_proj", "down_proj", "up_proj")},
}
_EMBEDDINGS = {"encoder": "src_emb", "decoder": "tgt_emb"}
# These follow from the config, or belong to unsupported blocks.
_BUFFER = re.compile(r"_emb\.pe\.pe$|\.layer_scalar$|\.rope\.\w+$")

_ADAM = {"step", "exp_avg", "exp_avg_sq"}
# What torch keeps for a parameter. Other libraries' optimizers use some of these names for other things.
_STATE_KEYS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "adagrad": {"step", "sum"},
    "adadelta": {"step", "square_avg", "acc_delta"},
}
_OTHER_LAYOUT = "the file is not as eole 0.6 writes it"
_OTHER_PARAMETERS = "they are for other parameters than the model's"


class EoleWeights:
    """The `Weights` of an eole folder. A missing, surplus or misshapen tensor is an error."""

    def __init__(self, folder: Path, description: ModelDescription, skipped_positions: int) -> None:
        if not (shards := sorted(folder.glob(WEIGHT_FILES))):
            raise UserError(f"{folder}: holds no weights; eole keeps them in model.00.safetensors")
        self._stored = stored = TensorFiles(folder, shards=shards)
        self._skipped_positions = skipped_positions
        names, parameters = stored_names(description), dict(meta_model(description).named_parameters())
        wanted = [
            (names[name], (len(each) + _unused_rows(name, skipped_positions), *each.shape[1:]))
            for name, each in parameters.items()
        ]
        if problems := list(stored.mismatches(wanted, _BUFFER)) or list(
            stored.unequal_copies(names.values())
        ):
            if any(".lora_" in name for name in stored.layouts):
                hint = "merge it into its base with eole, and name the folder that results"
                raise UserError(f"{folder} holds a LoRA adapter of eole, which trainkit cannot read; {hint}")
            raise UserError(
                f"{folder}: the weights do not fit config.json and vocab.json:{listed(problems)}\n"
                "Take all files from one step. eole saves no part that freeze_encoder or freeze_decoder froze"
            )
        self._names = {name: stored.present(names[name])[0] for name in parameters}
        self.meta_tensors = {
            name: each.detach().to(stored.layouts[self._names[name]][1]) for name, each in parameters.items()
        }

    def read(self, name: str) -> Tensor:
        """A copy, in its stored dtype."""
        return self._stored.mapped(self._names[name])[_unused_rows(name, self._skipped_positions) :].clone()


def stored_names(description: ModelDescription) -> dict[str, list[str]]:
    """eole's names for each native parameter, in eole's order. A tied one has several."""
    parameters = dict(meta_model(description).named_parameters(remove_duplicate=False))
    first_names = {id(each): name for name, each in reversed(parameters.items())}
    names: dict[str, list[str]] = {}
    for eole, native in _modules(description.architecture):
        for kind in ("weight", "bias"):
            if (parameter := parameters.get(f"{native}.{kind}")) is not None:
                names.setdefault(first_names[id(parameter)], []).append(f"{eole}.{kind}")
    return names


def _modules(architecture: ModelSpec) -> Iterator[tuple[str, str]]:
    """eole's name and the native one, of every module that such a model may have."""
    for name, stack in architecture.stacks.items():
        for layer in range(stack.layers):
            for eole, native in _BLOCK.items():
                yield f"{name}.transformer_layers.{layer}.{eole}", f"{name}.layers.{layer}.{native}"
        yield f"{name}.layer_norm", f"{name}.final_norm"
    for name in architecture.stacks:
        yield f"{_EMBEDDINGS[name]}.embeddings", f"{name}.embeddings"
        yield f"{_EMBEDDINGS[name]}.pe", f"{name}.position_embeddings"
    yield from {
        "estimator.ff.0": "estimator.first",
        "estimator.ff.3": "estimator.second",
        "estimator.ff.6": "estimator.output",
    }.items()
    yield "generator", "generator"


def _unused_rows(name: str, skipped_positions: int) -> int:
    """How many of a tensor's first rows eole stores, but never reads."""
    return skipped_positions if name.endswith(".position_embeddings.weight") else 0


@dataclass(frozen=True)
class OptimizerState:
    """The content of eole's optimizer.pt: the number of updates, and torch's state for each parameter.

    `tensors` are named `<native name>.<kind of state>`. If they could not be read, `loss` says why.
    """

    step: int
    tensors: dict[str, Tensor]
    loss: str | None = None


class _Unusable(Exception):
    pass


def read_optimizer_state(folder: EoleFolder) -> OptimizerState:
    """Reads what it can of optimizer.pt. The tensors are memory-mapped, so they cost nothing until used."""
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
    if optimizer == "sgd":  # It has no state.
        return {}
    if optimizer not in _STATE_KEYS:
        raise _Unusable(f"trainkit does not read eole's state for {optimizer}")
    names, model, tensors = _trained_names(folder), meta_model(folder.description), {}
    try:
        if [len(group["params"]) for group in saved["param_groups"]] != [len(names)]:
            raise _Unusable(_OTHER_PARAMETERS)
        for number, state in saved["state"].items():
            if state.keys() != _STATE_KEYS[optimizer]:
                raise _Unusable(f"they are not those of torch's {optimizer}, as happens without use_amp")
            name = names[number]
            for kind, stored in state.items():
                tensor = stored[_unused_rows(name, folder.skipped_positions) :] if stored.ndim else stored
                if tensor.shape != (() if kind == "step" else model.get_parameter(name).shape):
                    raise _Unusable(_OTHER_PARAMETERS)
                tensors[f"{name}.{kind}"] = tensor
    except (LookupError, TypeError, AttributeError) as error:
        raise _Unusable(_OTHER_LAYOUT) from error
    return tensors


def _trained_names(folder: EoleFolder) -> list[str]:
    """The trained parameters, in eole's order. A shared embedding is frozen by the source's key."""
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
