"""Tensor parallelism on blocks that are not pre-norm and dense: one process's gradients, or a refusal."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest

import trainkit
from tests.parallel.test_model_parallel import MODELS
from tests.ranks import on_ranks
from trainkit.kernels.linear import Linear
from trainkit.models.block import Block
from trainkit.models.mlp import MLP
from trainkit.specs.block import MLPSpec, ModuleSpec

KEYS = (*MODELS["translation"], "model.layers=2", "data.valid=", "valid_metrics=[]")


def post_norm(block, hidden, attend, rope, encoded, dropout):
    hidden = block.self_attn_norm(hidden + block.self_attn(hidden, hidden, attend, rope, dropout))
    if encoded:
        attended = block.context_attn(hidden, encoded.states, encoded.attend, None, dropout)
        hidden = block.context_attn_norm(hidden + attended)
    return block.mlp_norm(hidden + block.mlp(hidden, dropout))


def routes_the_output(mlp, hidden, dropout):
    return mlp.router(hidden).sigmoid() * mlp.down_proj(mlp.gate_up_proj(hidden).tanh())


def routes_the_units(mlp, hidden, dropout):
    return mlp.down_proj(mlp.router(hidden).sigmoid() * mlp.gate_up_proj(hidden).tanh())


def train_toy(recipe, keys, forward, sharding):
    init, modules = MLP.__init__, MLPSpec.modules

    def with_router(mlp, spec):
        init(mlp, spec)
        mlp.router = Linear(spec.width, 1)

    def declared(spec):
        return ({"router": ModuleSpec("linear", sharding)} if sharding else {}) | modules(spec)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Block if forward is post_norm else MLP, "forward", forward))
        if forward is not post_norm:
            stack.enter_context(patch.object(MLP, "__init__", with_router))
            stack.enter_context(patch.object(MLPSpec, "modules", declared))
        trainkit.train(recipe, keys)


@pytest.mark.parametrize(
    ("forward", "sharding"),
    [(post_norm, None), (routes_the_output, "replicated"), (routes_the_units, "partial_grad")],
)
def test_a_toy_block_gets_the_gradients_of_one_process(project, forward, sharding):
    alone = [*KEYS, f"training.model_path={project.folder / 'alone'}"]
    train_toy(project.recipe_file, alone, forward, sharding)
    keys = [*KEYS, "training.tensor_parallel_size=2"]
    on_ranks(2, train_toy, project.recipe_file, keys, forward, sharding)
    project.assert_same_curve("run", "alone")


def test_a_parameter_that_declares_no_sharding_is_refused(project):
    keys = [*KEYS, "training.tensor_parallel_size=2"]
    with pytest.raises(trainkit.UserError, match=r"no plan for encoder\.layers\.0\.mlp\.router\.weight"):
        on_ranks(2, train_toy, project.recipe_file, keys, routes_the_output, None)
