"""The memory and traffic of each rank of a run, without starting it."""

import logging
from typing import Any

from torch import nn

from trainkit.config.model import Architecture, StackConfig
from trainkit.config.recipe import Recipe
from trainkit.parallel.arranging import blocks_of
from trainkit.parallel.costs import Costs

logger = logging.getLogger(__name__)


def forecast(recipe: Recipe, model: nn.Module, batches: dict[str, Any]) -> dict[str, Any]:
    """For the rank that has most, at the largest size of a step. `model` may be on the meta device."""
    training, blocks = recipe.training, blocks_of(model)
    ranks, in_blocks = training.world_size, {each for block in blocks for each in block.parameters()}
    costs = Costs(
        training,
        ranks,
        [[each.shape for each in block.parameters()] for block in blocks],
        [each.shape for each in model.parameters() if each not in in_blocks],
        passes=-(-max(training.step_sizes) // ranks),
        stored=training.storage_dtype.itemsize,
    )
    if notice := training.idle_ranks(ranks):
        logger.warning("%s", notice)
    return {
        "layout": {
            "ranks": ranks,
            "zero_stage": training.zero_stage,
            "shards": costs.shards,
            "replicas": ranks // costs.shards,
        },
        "memory_bytes": _memory(recipe, costs, batches),
        "bytes_sent_per_step": costs.traffic_bytes(),
    }


def _memory(recipe: Recipe, costs: Costs, batches: dict[str, Any]) -> dict[str, int]:
    """Exact but for `gathered`, and for `activations` of one micro-batch. Python and torch come on top."""
    training, own, stored = recipe.training, costs.own_elements, costs.stored
    moments = 0 if training.optim == "sgd" else 8
    most = training.batch_size * (1 if training.batch_type == "tokens" else recipe.context_length)
    rows = batches["rows"] or max(1, most // recipe.context_length)
    source, target = batches["source_tokens"] or most, batches["target_tokens"] or most
    values = _saved_values(
        recipe.model.resolved(), source, target, rows if max(training.attention_dropout) else None
    )
    return {
        "weights": own * stored,
        "gradients": own * stored,
        "optimizer": own * (moments + (2 if stored < 4 else 0)),
        "average": own * 4 if training.average_decay else 0,
        "gathered": costs.gathered_bytes(),
        "activations": int(values * training.torch_compute_dtype.itemsize),
    }


def _saved_values(architecture: Architecture, source: float, target: float, rows: float | None) -> float:
    """The numbers that the backward pass keeps. A dropout mask counts as a quarter of its tensor.

    Attention weights are kept only under attention dropout; `rows` is None without it.
    """

    def attention(stack: StackConfig, queries: float, keys: float) -> float:
        weights = 2.25 * stack.heads * queries * keys / rows if rows else 0
        projections = 2 * stack.head_width * (stack.heads * queries + stack.key_heads * keys)
        return 2.25 * stack.hidden_size * queries + projections + weights

    def block(stack: StackConfig, tokens: float) -> float:
        inner = stack.transformer_ff * (4.25 if "gated" in stack.mlp_activation_fn else 2.25)
        return attention(stack, tokens, tokens) + tokens * (2.25 * stack.hidden_size + inner)

    encoder, decoder = architecture.encoder, architecture.decoder
    values = decoder.layers * block(decoder, target)
    if encoder:
        values += encoder.layers * block(encoder, source) + decoder.layers * attention(
            decoder, target, source
        )
    return values
