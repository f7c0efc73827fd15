"""Rewrites a model into another that computes the same logits, and suits quantization or a format better."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.families.granite import SCALE_KEYS
from trainkit.families.mixtral import MIXTRAL
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.carried import carried_weights
from trainkit.formats.weights import Weights, WeightsView, canonical_name, meta_model
from trainkit.specs.modules import GENERATOR, modules_of

Equivalent = tuple[ModelDescription, Weights]

_EMBEDDINGS, _FINAL_NORM = "decoder.embeddings", "decoder.final_norm"


def with_own_head(description: ModelDescription, weights: Weights) -> Equivalent:
    """An output layer that is tied to the embeddings gets a copy of them."""
    tied = description.architecture
    untied = replace(description, architecture=tied.model_copy(update={"share_decoder_embeddings": False}))
    originals = {name: canonical_name(tied, name) for name, _ in meta_model(untied).named_parameters()}
    meta_tensors = {name: weights.meta_tensors[each] for name, each in originals.items()}
    return untied, WeightsView(meta_tensors, lambda name: weights.read(originals[name]))


def rotated(description: ModelDescription, weights: Weights, device: torch.device) -> Equivalent:
    """Turns the residual stream by a random orthogonal matrix, which spreads out its outliers, as in QuaRot.

    An RMSNorm commutes with the rotation once its gain has moved into the layers that read it.
    """
    _check_rotatable(description)
    description, weights = with_own_head(description, weights)
    architecture = description.architecture
    width, kinds = architecture.decoder.hidden_size, modules_of(architecture)
    normal = torch.randn(width, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    factors = torch.linalg.qr(normal)
    # The signs make it unique, whichever library has factored it.
    rotation = (factors.Q * factors.R.diagonal().sign()).to(device, torch.float32)
    readers = {GENERATOR: _FINAL_NORM}
    writers = {module for site in architecture.quant_sites() if site.is_output for module in site.modules}
    for layer, block in enumerate(architecture.blocks("decoder")):
        for path, sublayer in block.layers.items():
            modules = (f"decoder.layers.{layer}.{path}.{each}" for each in sublayer.modules())
            first = (each for each in modules if kinds[each] != "norm" and each not in writers)
            readers |= dict.fromkeys(first, f"decoder.layers.{layer}.{block.norms(path)[0]}")
    norms = set(readers.values())

    def read(name: str) -> Tensor:
        (module, _, kind), tensor = name.rpartition("."), weights.read(name)
        if module in norms:
            return torch.ones_like(tensor)
        if module in writers:
            return (rotation.T @ tensor.to(rotation)).cpu()
        if module in readers and kind == "weight":
            return (
                tensor.to(rotation) * weights.read(f"{readers[module]}.weight").to(rotation) @ rotation
            ).cpu()
        return (tensor.to(rotation) @ rotation).cpu() if kinds.get(module) == "embedding" else tensor

    return description, WeightsView(weights.meta_tensors, read)


def _check_rotatable(description: ModelDescription) -> None:
    architecture, stack = description.architecture, description.architecture.decoder
    obstacles = {
        "has an encoder": architecture.encoder,
        f"has {stack.layer_norm} norms, not rms": stack.layer_norm != "rms",
        "has norms elsewhere than before its sublayers": stack.norm_position != "pre" or stack.embedding_norm,
        "adds sinusoids to its embeddings": architecture.position_encoding_type.startswith("Sinusoidal"),
        "has an estimator": architecture.add_estimator,
        "has vision weights": carried_weights(description.lineage).meta_tensors,
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise UserError(f"no rotation folds into the weights of a model that {obstacle}; leave out --rotate")


def as_mixtral(description: ModelDescription, weights: Weights) -> Equivalent:
    """A GraniteMoE with its four multipliers folded into the weights. Its attention must have no biases.

    Multiplying the embeddings by a power of two rounds nothing, and the whole stream is scaled to match.
    """
    architecture, stack = description.architecture, description.architecture.decoder
    multiplier = architecture.embedding_scale("decoder")
    power = 2.0 ** round(math.log2(multiplier))
    of_stream = power / multiplier
    of_logits = architecture.logit_scale / (power if architecture.share_decoder_embeddings else 1)
    of_queries = stack.attention_scale * stack.head_width**0.5 if stack.attention_scale else 1
    factors = {_EMBEDDINGS: power, _FINAL_NORM: of_logits}
    for site in architecture.quant_sites():
        if site.is_output:
            factors[site.modules[0]] = stack.residual_scale * of_stream
        elif not site.expert:
            factors[site.modules[0]] = of_queries
    plain = {"embedding_scale": None, "attention_scale": None, "residual_scale": 1.0}
    stack = stack.model_copy(update=plain | {"norm_eps": stack.norm_eps * of_stream**2})
    architecture = architecture.model_copy(update={"decoder": stack, "logit_scale": 1.0})
    if lineage := description.lineage:
        config = {key: each for key, each in lineage.config.items() if key not in SCALE_KEYS}
        names = {"model_type": MIXTRAL.model_type, "architectures": [MIXTRAL.model_class]}
        lineage = replace(lineage, config=config | names)

    def read(name: str) -> Tensor:
        factor = factors.get(name.removesuffix(".weight"))
        return weights.read(name).float() * factor if factor else weights.read(name)

    equivalent = replace(description, architecture=architecture, lineage=lineage)
    return equivalent, WeightsView(weights.meta_tensors, read)
