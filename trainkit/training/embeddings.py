"""Special sources of embeddings: word vectors, remapping for `update_vocab`, and untrained chat markers."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from trainkit.config.sections.tokenizers import Side
from trainkit.config.sections.training import TrainingConfig
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import Weights, canonical_name
from trainkit.readers.word_vectors import read_word_vectors
from trainkit.specs.modules import tied_with
from trainkit.tokenization.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# As a share of the median row's norm. Rows that never occur shrink to nothing, or all take the same steps.
# In SmolLM2-135M the markers are 0.02 from another row, and in its instruct model 0.13.
_NEGLIGIBLE_NORM = 0.05
_MOST_COMPARED = 2048

_NEW = -1
_SPECIAL_ROLES = ("unk_token", "pad_token", "bos_token", "eos_token", "start_token")
_TENSOR_SUFFIXES = (".pt", ".pth", ".npy", ".safetensors")


def untrained_markers(base: StoredModel, codec: HFCodec) -> list[int]:
    """The ids of the chat template's markers that the base has embeddings for, but never trained."""
    description, weights = base.description, base.native_weights()
    rows = description.codec.sizes[0]
    markers = [each for each in codec.chat.marker_ids if each < rows] if codec.chat else []
    unused = sorted({*codec.tokenizer.added_ids, *codec.output_vocabulary.filler_ids()} & set(range(rows)))
    others = sorted({*markers, *unused[-_MOST_COMPARED:]})
    names = {
        canonical_name(description.architecture, f"{each}.weight")
        for each in ("decoder.embeddings", "generator")
    }
    return sorted(
        {each for name in names if markers for each in _untrained(weights.read(name), markers, others)}
    )


def _untrained(embedding: Tensor, markers: list[int], others: list[int]) -> list[int]:
    """The markers whose row is near 0, or nearly equals another's. embedding: [vocabulary, width]."""
    least = (
        _NEGLIGIBLE_NORM * embedding[:: max(1, len(embedding) // _MOST_COMPARED)].float().norm(dim=1).median()
    )
    rows = embedding[markers].float()
    has_duplicate = (torch.cdist(rows, embedding[others].float()) < least).sum(1) > 1
    return [
        each
        for each, is_untrained in zip(markers, has_duplicate | (rows.norm(dim=1) < least), strict=True)
        if is_untrained
    ]


class RemappedVocabulary:
    """`Weights` for another vocabulary. A known token keeps its rows, and a new one gets the mean row."""

    def __init__(self, weights: Weights, before: TextCodec, now: TextCodec) -> None:
        self._weights = weights
        self._output_side = now.output_side
        self._old_ids = {side: _old_ids(before, now, side) for side in now.vocabularies}
        self.meta_tensors = {
            name: each if (ids := self._ids_for(name)) is None else each[ids.clamp(min=0).to("meta")]
            for name, each in weights.meta_tensors.items()
        }

    def _ids_for(self, name: str) -> Tensor | None:
        if name == "encoder.embeddings.weight":
            return self._old_ids["src"]
        is_by_token = name == "decoder.embeddings.weight" or name.startswith("generator.")
        return self._old_ids[self._output_side] if is_by_token else None

    def read(self, name: str) -> Tensor:
        stored = self._weights.read(name)
        if (ids := self._ids_for(name)) is None:
            return stored
        rows = stored[ids.clamp(min=0)]
        # In fp64, so that the number of threads does not show.
        rows[ids == _NEW] = stored.mean(0, dtype=torch.float64).to(stored.dtype)
        return rows


def _old_ids(before: TextCodec, now: TextCodec, side: Side) -> Tensor:
    """For each token, its id in `before`. A renamed special token is matched by its role."""
    assert isinstance(before, NativeCodec) and isinstance(now, NativeCodec)
    old, new = before.vocabularies[side], now.vocabularies[side]
    places = {token: place for place, token in enumerate(old.tokens)}
    ids = [places.get(token, _NEW) for token in new.tokens]
    specials = {new[token] for token in now.specials.special_tokens()}
    for role in _SPECIAL_ROLES:
        if ids[place := new[getattr(now.specials, role)]] == _NEW:
            ids[place] = old[getattr(before.specials, role)]
    fillers = set(new.filler_ids())
    ordinary = [ids[place] for place in set(range(len(ids))) - specials - fillers]
    if not (kept := len(ordinary) - ordinary.count(_NEW)):
        hint = "check that both split their text in the same way"
        raise UserError(f"update_vocab: the {side} vocabulary shares no token with train_from's; {hint}")
    logger.info("The %s vocabulary keeps %d tokens, and gains %d", side, kept, len(ordinary) - kept)
    return torch.tensor([_NEW if place in fillers else each for place, each in enumerate(ids)])


def pretrained_rows(
    training: TrainingConfig, description: ModelDescription
) -> dict[str, tuple[Tensor, Tensor]]:
    """The recipe's word vectors, by the embedding weight's name: ids [count] and rows [count, hidden]."""
    architecture, codec = description.architecture, description.codec
    sides: dict[str, Side] = {"encoder": "src", "decoder": codec.output_side}
    found = {}
    for name, stack in architecture.stacks.items():
        key = f"pre_word_vecs_{name[:3]}"
        weight = f"{tied_with(architecture, f'{name}.embeddings')[0]}.weight"
        if (path := getattr(training, key)) and weight not in found and not training.train_from:
            try:
                found[weight] = _read_rows(Path(path), codec.vocabularies[sides[name]], stack.hidden_size)
            except UserError as error:
                raise UserError(f"training.{key}: {error}") from error
    return found


def _read_rows(path: Path, vocabulary: Vocabulary, width: int) -> tuple[Tensor, Tensor]:
    if not path.is_file():
        raise UserError(f"no such file: {path}")
    tokens = len(vocabulary) - len(vocabulary.filler_ids())
    if path.suffix.lower() in _TENSOR_SUFFIXES:
        matrix = _read_matrix(path)
        if matrix.shape not in ((tokens, width), (len(vocabulary), width)):
            need = f"{tokens} rows of {width}: one for each token in order, the special ones included"
            raise UserError(f"{path} has the shape {list(matrix.shape)}, but the model needs {need}")
        return torch.arange(len(matrix)), matrix
    if not (vectors := read_word_vectors(path, vocabulary, width)):
        raise UserError(f"{path} has a vector for none of the vocabulary's {tokens} tokens")
    logger.info("%s has vectors for %d of %d tokens; any others start at random", path, len(vectors), tokens)
    return torch.tensor(vocabulary.ids_of(vectors)), torch.from_numpy(np.stack(list(vectors.values())))


def _read_matrix(path: Path) -> Tensor:
    try:
        stored = _load_tensors(path)
    except MemoryError:
        raise
    except Exception as error:  # torch's reader lets any kind of error out of a file that it did not write.
        raise UserError(
            f"{path} is damaged, or holds more than plain tensors; save the one matrix"
        ) from error
    tensors = list(stored.values()) if isinstance(stored, dict) else [stored]
    if len(tensors) != 1 or not isinstance(tensors[0], Tensor) or not tensors[0].is_floating_point():
        raise UserError(f"{path} must hold just one matrix of floats")
    if not (matrix := tensors[0].detach().float()).isfinite().all():
        raise UserError(f"{path} holds a number that is not finite")
    return matrix


def _load_tensors(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        return torch.from_numpy(np.load(path))
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)
