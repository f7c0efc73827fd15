"""A model folder: a description and its weights. It can be moved, and is enough to predict."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.weights_file import write_streamed
from trainkit.model.transformer import Transformer

WEIGHTS_FILE = "model.safetensors"


def write_model(
    folder: Path, description: ModelDescription, outlines: Mapping[str, Tensor], weights: Iterable[Tensor]
) -> None:
    """`outlines` describe `weights`, which come one by one. A tied tensor has its first name alone."""
    folder.mkdir()
    description.write(folder)
    write_streamed(folder / WEIGHTS_FILE, outlines, weights)


def read_model(folder: Path, description: ModelDescription, device: torch.device) -> Transformer:
    """The model in fp32, however it is stored. A missing, surplus or misshapen tensor is an error."""
    model = Transformer(description.architecture, *description.codec.sizes).materialise(device)
    parameters, path = dict(model.requires_grad_(False).named_parameters()), folder / WEIGHTS_FILE
    try:
        with safe_open(path, framework="pt") as weights:
            if odd := sorted(set(weights.keys()) ^ set(parameters)):
                how = "lacks" if odd[0] in parameters else "has a surplus"
                raise UserError(f"{path} does not fit config.json: it {how} tensor {odd[0]}")
            for name, parameter in parameters.items():
                stored = weights.get_tensor(name)
                if stored.shape != parameter.shape:
                    shapes = f"{name} is {list(stored.shape)}, not {list(parameter.shape)}"
                    raise UserError(f"{path} does not fit config.json and vocab.json: {shapes}")
                parameter.copy_(stored)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: cannot read these weights: {error}") from error
    return model
