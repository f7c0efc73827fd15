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
from trainkit.formats.tensor_files import TensorFiles
from trainkit.formats.weights import meta_model
from trainkit.runs.folder import OPTIMIZER_FILE, WEIGHT_FILES
from trainkit.specs.model import ModelSpec

# Each table is in the order in which eole lists its parameters, by which its optimizer's state goes.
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
    **{f"self_attn.{theirs}": f"self_attn.{ours}" for theirs, ours in _ATTENTION.items()},
    "precontext_layernorm": "context_attn_norm",
    **{f"context_attn.{theirs}": f"context_attn.{ours}" for theirs, ours in _ATTENTION.items()},
    "post_attention_layernorm": "mlp_norm",
    **{f"mlp.{name}": f"mlp.{name}" for name in ("gate_up_proj", "down_proj", "up_proj")},
}
_TABLES = {"encoder": "src_emb", "decoder": "tgt_emb"}
# These follow from the config, or act only in blocks that are refused.
_BUFFER = re.compile(r"_emb\.pe\.pe$|\.layer_scalar$|\.rope\.\w+$")
_MOST_LISTED = 8


def stored_names(description: ModelDescription) -> dict[str, list[str]]:
    """eole's names for each native parameter, in eole's order. A tied one has several."""
    parameters = dict(meta_model(description).named_parameters(remove_duplicate=False))
    first_names = {id(each): name for name, each in reversed(parameters.items())}
    names: dict[str, list[str]] = {}
    for theirs, ours in _modules(description.architecture):
        for kind in ("weight", "bias"):
            if (parameter := parameters.get(f"{ours}.{kind}")) is not None:
                names.setdefault(first_names[id(parameter)], []).append(f"{theirs}.{kind}")
    return names


def _modules(architecture: ModelSpec) -> Iterator[tuple[str, str]]:
    """eole's name and ours, of every module that such a model may have."""
    for name, stack in architecture.stacks.items():
        for layer in range(stack.layers):
            for theirs, ours in _BLOCK.items():
                yield f"{name}.transformer_layers.{layer}.{theirs}", f"{name}.layers.{layer}.{ours}"
        yield f"{name}.layer_norm", f"{name}.final_norm"
    for name in architecture.stacks:
        yield f"{_TABLES[name]}.embeddings", f"{name}.embeddings"
        yield f"{_TABLES[name]}.pe", f"{name}.position_embeddings"
    yield from {
        "estimator.ff.0": "estimator.first",
        "estimator.ff.3": "estimator.second",
        "estimator.ff.6": "estimator.output",
    }.items()
    yield "generator", "generator"


def unused_rows(name: str, skipped_positions: int) -> int:
    """How many of its first rows eole stores, but never reads."""
    return skipped_positions if name.endswith(".position_embeddings.weight") else 0


class EoleWeights:
    """A missing, surplus or misshapen tensor is an error."""

    def __init__(self, folder: Path, description: ModelDescription, skipped_positions: int) -> None:
        self._folder = folder
        self._skipped_positions = skipped_positions
        self._files = _files_by_tensor(folder)
        self._names = stored_names(description)
        wanted = dict(meta_model(description).named_parameters())
        used = {each for names in self._names.values() for each in names}
        self._refuse(
            [problem for name, each in wanted.items() for problem in self._misfits(name, each.shape)]
            + [f"{name} is surplus" for name in self._files if name not in used and not _BUFFER.search(name)]
        )
        self._refuse([problem for name in wanted for problem in self._unequal_copies(name)])
        self.meta_tensors = {
            name: each.detach().to(self._layout(self._present(name)[0])[1]) for name, each in wanted.items()
        }

    def read(self, name: str) -> Tensor:
        """In its stored type. It owns its memory."""
        return self._mapped(self._present(name)[0])[unused_rows(name, self._skipped_positions) :].clone()

    def _present(self, name: str) -> list[str]:
        return [each for each in self._names[name] if each in self._files]

    def _layout(self, stored_name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
        return self._files[stored_name].layouts[stored_name]

    def _mapped(self, stored_name: str) -> Tensor:
        return self._files[stored_name].mapped(stored_name)

    def _misfits(self, name: str, own_shape: torch.Size) -> Iterator[str]:
        wanted = [own_shape[0] + unused_rows(name, self._skipped_positions), *own_shape[1:]]
        if not self._present(name):
            yield f"{self._names[name][0]} is missing"
        for each in self._present(name):
            shape, dtype = self._layout(each)
            if list(shape) != wanted:
                yield f"{each} is {list(shape)}, not {wanted}"
            elif dtype is None:
                yield f"{each} is not stored as float32, float16 or bfloat16"

    def _unequal_copies(self, name: str) -> Iterator[str]:
        first, *others = self._present(name)
        for each in others:
            if not torch.equal(self._mapped(first), self._mapped(each)):
                yield f"{each} differs from {first}, to which it is tied"

    def _refuse(self, problems: list[str]) -> None:
        if not problems:
            return
        if any(".lora_" in name for name in self._files):
            hint = "merge it into its base with eole, and name the folder that results"
            raise UserError(
                f"{self._folder} holds a LoRA adapter of eole, which trainkit cannot read; {hint}"
            )
        more = [f"and {len(problems) - _MOST_LISTED} more"] if len(problems) > _MOST_LISTED else []
        listed = "".join(f"\n  {line}" for line in problems[:_MOST_LISTED] + more)
        hint = "Take all files from one step. eole saves no part that freeze_encoder or freeze_decoder froze"
        raise UserError(f"{self._folder}: the weights do not fit config.json and vocab.json:{listed}\n{hint}")


def _files_by_tensor(folder: Path) -> dict[str, TensorFiles]:
    files: dict[str, TensorFiles] = {}
    for path in sorted(folder.glob(WEIGHT_FILES)):
        file = TensorFiles(folder, [path.name])
        if twice := next((name for name in file.layouts if name in files), None):
            raise UserError(f"{path}: {twice} is also in {files[twice].path.name}; they are not of one model")
        files |= dict.fromkeys(file.layouts, file)
    if not files:
        raise UserError(f"{folder}: holds no weights; eole keeps them in model.00.safetensors")
    return files


# eole's optimizer.pt: the number of updates, and torch's state for each parameter by its number.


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
