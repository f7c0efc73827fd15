"""Tiny Hugging Face models, written by transformers itself."""

import json
from copy import deepcopy

import torch
import transformers

from tests.marks import slow
from trainkit.families.registry import FAMILIES, read_config
from trainkit.formats.hf.weights import HFWeights
from trainkit.models.transformer import NativeModel

# The other kernels leave out the cap on scores.
_EAGER = {"attn_implementation": "eager"}


def mostly_slow(cases, *quick):
    return [each if each in quick else slow(each) for each in cases]


def write_model(folder, family, vocabulary_size=96, dtype=torch.float32, seed=0, shard_size="1GB", **config):
    """Saves a model in `dtype`, and returns it in fp32 with the very values that were saved."""
    keys = {
        "vocab_size": vocabulary_size,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **deepcopy(FAMILIES[family].tiny),
        **config,
    }
    if "text_config" in keys:
        # All keys but the wrapper's own are the text model's.
        own = {*FAMILIES[family].tiny, "tie_word_embeddings"}
        keys["text_config"] |= {key: keys.pop(key) for key in keys.keys() - own}
    with torch.random.fork_rng():
        model = _auto_class(family).from_config(transformers.AutoConfig.for_model(family, **keys), **_EAGER)
    _randomise(model, seed)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    # Going through a 16-bit type has rounded the position buffers too, and loading makes them anew.
    return model.eval() if dtype == torch.float32 else load_oracle(folder)


def load_oracle(folder):
    """transformers' model in fp32. Every tensor of the folder must find its place."""
    auto_class = _auto_class(config_of(folder)["model_type"])
    model, report = auto_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **_EAGER
    )
    assert not any(report.values()), report
    if model.config.model_type == "marian":  # Loading thaws its sinusoids, which are never saved.
        for stack in (model.model.encoder, model.model.decoder):
            stack.embed_positions.requires_grad_(False)
    return model.eval()


def load_native(folder):
    config = config_of(folder)
    published, weights = read_config(config, str(folder)), HFWeights(folder, config)
    rows = published.vocabulary_size
    model = NativeModel(published.architecture, rows, rows).materialize(torch.device("cpu"))
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.copy_(weights.read(name))
    return model


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def _auto_class(family):
    if family in FAMILIES and FAMILIES[family].carried:
        return transformers.AutoModelForImageTextToText
    translates = family in FAMILIES and FAMILIES[family].is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM


@torch.no_grad()
def _randomise(model, seed):
    """transformers starts norms at 1, biases at 0 and matrices near 0, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if model.config.model_type == "marian" and "embed_positions" in name:
            continue  # Sinusoids, which it does not save.
        values = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.copy_(1 + 0.3 * values if is_gain else 0.15 * values)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.5, generator=generator)
    if model.config.is_encoder_decoder:
        # transformers 5 would untie these along with the head. Published models have one table.
        for stack in (model.model.encoder, model.model.decoder):
            stack.embed_tokens.weight.copy_(model.model.shared.weight)
