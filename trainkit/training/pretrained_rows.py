"""The rows that `pre_word_vecs_enc` and `pre_word_vecs_dec` put in a new model's embedding tables."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from trainkit.config.data import Side
from trainkit.config.layers import tied_with
from trainkit.config.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.text.vocabulary import Vocabulary
from trainkit.text.word_vectors import read_word_vectors

logger = logging.getLogger(__name__)

_TENSOR_SUFFIXES = (".pt", ".pth", ".npy", ".safetensors")


@dataclass(frozen=True)
class PretrainedRows:
    """ids: [count]. values: [count, hidden]."""

    ids: Tensor
    values: Tensor

    def put_in(self, table: Tensor) -> Tensor:
        return table.index_copy_(0, self.ids, self.values)


def pretrained_rows(training: TrainingConfig, description: ModelDescription) -> dict[str, PretrainedRows]:
    """By the name of the table's weight."""
    architecture, codec = description.architecture, description.codec
    sides: dict[str, Side] = {"encoder": "src", "decoder": codec.output_side}
    found: dict[str, PretrainedRows] = {}
    for name, stack in architecture.stacks.items():
        key = f"pre_word_vecs_{name[:3]}"
        weight = f"{tied_with(architecture, f'{name}.embeddings')[0]}.weight"
        if (path := getattr(training, key)) and weight not in found and not training.train_from:
            try:
                found[weight] = _read(Path(path), codec.vocabularies[sides[name]], stack.hidden_size)
            except UserError as error:
                raise UserError(f"training.{key}: {error}") from error
    return found


def _read(path: Path, vocabulary: Vocabulary, width: int) -> PretrainedRows:
    if not path.is_file():
        raise UserError(f"no such file: {path}")
    tokens = len(vocabulary) - len(vocabulary.filler_ids())
    if path.suffix.lower() in _TENSOR_SUFFIXES:
        matrix = _matrix(path)
        if matrix.shape not in ((tokens, width), (len(vocabulary), width)):
            need = f"{tokens} rows of {width}: one for each token in order, the special ones included"
            raise UserError(f"{path} has the shape {list(matrix.shape)}, but the model needs {need}")
        return PretrainedRows(torch.arange(len(matrix)), matrix)
    if not (vectors := read_word_vectors(path, vocabulary, width)):
        raise UserError(f"{path} has a vector for none of the vocabulary's {tokens} tokens")
    logger.info("%s has vectors for %d of %d tokens; any others are drawn", path, len(vectors), tokens)
    return PretrainedRows(
        torch.tensor(vocabulary.ids_of(vectors)), torch.from_numpy(np.stack(list(vectors.values())))
    )


def _matrix(path: Path) -> Tensor:
    try:
        stored = _loaded(path)
    except MemoryError:
        raise
    except Exception as error:  # torch's reader lets any kind of error out of a file that is not its own.
        raise UserError(
            f"{path} is damaged, or holds more than plain tensors; save the one matrix"
        ) from error
    tensors = list(stored.values()) if isinstance(stored, dict) else [stored]
    if len(tensors) != 1 or not isinstance(tensors[0], Tensor) or not tensors[0].is_floating_point():
        raise UserError(f"{path} must hold just one matrix of floats")
    if not (matrix := tensors[0].detach().float()).isfinite().all():
        raise UserError(f"{path} holds a number that is not finite")
    return matrix


def _loaded(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        return torch.from_numpy(np.load(path))
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)
