"""Adapters under tensor and pipeline parallelism follow one process."""

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.parallel.test_model_parallel import (
    INTERLEAVED,
    MODELS,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    train_in_small_pieces,
)
from tests.ranks import on_ranks
from tests.tuning import QLORA

SGD = "training={optim: sgd, learning_rate: 0.1, max_grad_norm: 0, train_steps: 3, micro_batches_per_step: 3}"
DORA, DROPOUT = "training.use_dora=true", "training.lora_dropout=0.2"
EVERYTHING = (
    "added_tokens=[Hund]",
    "training={lora_layers: [all-linear, lm_head], lora_embedding: true}",
    "training.modules_to_save=[norm, layers.1.mlp.down_proj]",
)
ADDED, ONLY_LAST = "added_tokens=[Hund]", "training={lora_layers: layers.3.mlp, average_decay: 0.1}"
RECOMPUTED = "training.use_ckpting=block"


def train_split(project, keys, size, layout):
    keys = [*keys, f"training={{world_size: {size}, {layout}}}"]
    on_ranks(size, train_in_small_pieces, project.recipe_file, keys, "zero_stage" in layout)
    return keys


@pytest.fixture
def tuning(make_tuning):
    """Each shard of `down_proj` has whole blocks of 64, and no shard of `o_proj` has."""
    shape = {"num_hidden_layers": 4, "intermediate_size": 128, "attention_bias": True, "mlp_bias": True}
    return make_tuning(dtype=torch.bfloat16, tie_word_embeddings=True, **shape)


@pytest.mark.parametrize(
    ("size", "layout", "method"),
    [
        (2, TENSOR, (*EVERYTHING, DROPOUT, DORA)),
        (2, PIPELINE, (ONLY_LAST,)),
        slow(2, INTERLEAVED, (*EVERYTHING, DROPOUT, RECOMPUTED)),
        slow(4, f"{TENSOR}, {PIPELINE}", (ADDED, DROPOUT, QLORA, DORA)),
        slow(4, f"{TENSOR}, {SEQUENCE}, zero_stage: 3", (*EVERYTHING, DORA)),
        slow(4, f"{INTERLEAVED}, zero_stage: 3", (ONLY_LAST, DROPOUT, RECOMPUTED)),
        slow(4, f"{PIPELINE}, zero_stage: 1", (ONLY_LAST, QLORA)),
        slow(4, PIPELINE, ("training.lora_layers=layers.0.mlp",)),
    ],
)
def test_each_layout_trains_the_adapter_of_one_process(tuning, size, layout, method):
    tuning.train(SGD, *method, run="alone")
    keys = train_split(tuning, (SGD, *method), size, layout)
    tuning.assert_same_curve("alone", "run")
    whole = trainkit.check(tuning.recipe_file, [SGD, *method])["memory_bytes"]["base"]
    for row, foretold in zip(
        tuning.rows("ranks")[-size:], trainkit.check(tuning.recipe_file, keys)["ranks"], strict=True
    ):
        assert foretold["memory_bytes"]["base"] < 0.85 * whole
        if "zero_stage" not in layout:
            # The plan's base also has room for one matrix to be widened.
            planned = sum(foretold["memory_bytes"][key] for key in ("weights", "base"))
            assert 0 < planned - row["parameter_bytes"] <= 4 * 64 * (tuning.tokens + 2)


@pytest.mark.slow
def test_an_adapter_resumes_from_layout_to_layout(tuning):
    keys = (
        SGD,
        *EVERYTHING,
        DROPOUT,
        DORA,
        "training={optim: adam, adam_eps: 0.01, learning_rate: 0.003, valid_steps: 1}",
        "report_every=1",
    )
    tuning.train(*keys, run="alone")
    train_split(tuning, (*keys, "training.train_steps=1"), 2, TENSOR)
    train_split(tuning, (*keys, "training.train_steps=2"), 2, PIPELINE)
    tuning.train(*keys)
    tuning.assert_same_curve("alone", "run", tolerance=2e-4)  # The gradient's norm is about 30.


@pytest.mark.slow
def test_uneven_shards_of_a_translation_model_with_experts(project):
    shape = "model={layers: 2, transformer_ff: 25, num_experts: 3, num_experts_per_tok: 2}"
    model = (*MODELS["translation"], shape, "valid_metrics=[]")
    project.train(*model, "training.learning_rate=0.01", run="base")
    adapter = (
        "training={train_from: base, reset_optim: all, lora_layers: all-linear, modules_to_save: router}"
    )
    keys = (*model, adapter, SGD, DROPOUT, DORA)
    project.train(*keys, run="alone")
    train_split(project, keys, 4, f"{TENSOR}, {PIPELINE}")
    project.assert_same_curve("alone", "run")
    saved = project.tensors(part="model")
    assert {"decoder.layers.1.mlp.router.weight", "encoder.layers.0.mlp.experts.2.down_proj.lora_B"} <= set(
        saved
    )
    assert not any("router.lora" in name for name in saved)
