"""Every family trains as transformers does, and alike on every layout."""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import trainkit
from tests.hf_models import FAMILIES, config_of, load_oracle, mostly_slow
from tests.marks import slow
from tests.ranks import answers_of, start_ranks
from tests.support import LANGUAGE_MODEL, sentence_pairs
from tests.tokenizers import write_tokenizer
from tests.tuning import Tuning, assert_same_logits, our_logits, their_logits, write_published, write_rows
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.kernels.dropout import Dropout
from trainkit.quantization.awq import best_scales
from trainkit.quantization.calibration import calibrate_blocks
from trainkit.quantization.channels import smooth
from trainkit.records import Batch
from trainkit.specs.quantization import Scheme

# One step of SGD at a rate of 1 moves each weight by its gradient.
ONE_STEP = (
    "training={lora_layers: [], optim: sgd, learning_rate: 1, train_steps: 1, max_grad_norm: 0}",
    "training={dropout: 0, attention_dropout: 0, compute_dtype: fp32, normalization: tokens, num_workers: 0}",
    "data.valid=",
)
QK_NORMS = "query_norm: true, key_norm: true"
LAYOUTS = {
    "zero": "zero_stage: 3",
    "tensor": "tensor_parallel_size: 2",
    "pipeline": "pipeline_parallel_size: 2",
    "sequence": "sequence_parallel_size: 2",
}


def oracle_loss(model, example):
    """Summed over the supervised tokens of one example, which has a row to itself."""
    ids, labels = torch.tensor([example["input_ids"]]), torch.tensor(example["labels"])
    source = example.get("source_ids")
    output = model(torch.tensor([source]), decoder_input_ids=ids) if source else model(ids)
    return torch.nn.functional.cross_entropy(output.logits[0], labels, reduction="sum")


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "gemma2", "granitemoe"))
def test_the_loss_the_gradients_and_the_exported_weights_equal_transformers(make_tuning, family):
    tuning = make_tuning(family)
    write_rows(tuning.folder / "train.jsonl", ({"prompt": a, "response": b} for a, b in sentence_pairs(4, 1)))
    keys = (*ONE_STEP, "report_every=1", "training.router_aux_loss_coef=0")
    examples = trainkit.preview(tuning.recipe_file, keys, count=4)["examples"]
    oracle = load_oracle(tuning.base)
    tokens = sum(label >= 0 for each in examples for label in each["labels"])
    loss = sum(oracle_loss(oracle, each) for each in examples) / tokens
    loss.backward()
    torch.optim.SGD(oracle.parameters(), lr=1).step()

    tuning.train(*keys)
    tuning.export("exported")
    assert tuning.rows("train")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    exported = load_oracle(tuning.folder / "exported")
    torch.testing.assert_close(exported.state_dict(), oracle.state_dict(), atol=1e-4, rtol=0)


def train_each(recipes, keys, layout):
    for recipe in recipes:
        trainkit.train(recipe, [*keys, f"training.model_path={recipe.parent / layout}"])


def train_layouts(recipes, keys):
    for name, layout in LAYOUTS.items():
        train_each(recipes, (*keys, f"training={{world_size: 2, {layout}}}"), name)


@pytest.mark.slow
def test_every_layout_follows_one_process(tmp_path_factory):
    """One pair of ranks trains every family on every layout."""
    # With the first seed a key of OLMoE's lies on its clip, where rounding switches a gradient on or off.
    tunings = [Tuning(tmp_path_factory.mktemp(each), each, seed=int(each == "olmoe")) for each in FAMILIES]
    keys = (
        *ONE_STEP,
        "report_every=1",
        "training={learning_rate: 0.5, micro_batches_per_step: 2, batch_size: 2}",
    )
    recipes, differing = [each.recipe_file for each in tunings], {}
    train_each(recipes, keys, "alone")
    assert answers_of(start_ranks(2, train_layouts, recipes, keys), timeout=900) == [None, None]
    for tuning, layout in product(tunings, LAYOUTS):
        try:
            tuning.assert_same_curve(layout, "alone", tolerance=1e-4)
        except AssertionError as error:
            differing[tuning.folder.name, layout] = str(error)
    assert not differing


@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("mixtral", "num_experts: 4, moe_transformer_ff: 16"),
        slow("qwen3_moe", f"num_experts: 4, dense_layers: [0], moe_renormalize: false, {QK_NORMS}"),
        slow("granitemoe", "num_experts: 4, residual_scale: 0.3, logit_scale: 0.3"),
        slow("olmo2", f"norm_position: output, qk_norm_across_heads: true, {QK_NORMS}"),
        slow("phi3", "rope_config: {rotary_dim: 6}, sliding_window: 5"),
        slow("smollm3", "nope_layers: [0], sliding_window: 5, full_attention_layers: [0]"),
    ],
)
def test_a_model_trained_from_scratch_is_exported_as_the_family_that_fits(project, family, model):
    """Its RoPE pairs neighbouring channels, as is the default, so the export permutes them."""
    write_tokenizer(project.folder / "tokenizer", "bytes")
    project.train(
        *LANGUAGE_MODEL,
        "transforms=[huggingface_tokenize]",
        "transforms_configs.huggingface_tokenize.path=tokenizer",
        "model={position_encoding_type: Rotary, layer_norm: rms, mlp_activation_fn: gated-silu}",
        f"model={{layers: 2, generator_bias: false, {model}}}",
        "training={train_steps: 1, param_init_method: normal, param_init: 0.2, batch_size: 256}",
        "data.valid=",
    )
    trainkit.export(project.run, "exported")
    assert config_of(Path("exported"))["model_type"] == family
    assert_same_logits(our_logits(project.run), their_logits(load_oracle(Path("exported"))))


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "gemma3_text"))
@torch.no_grad()
def test_awq_s_rescaling_alone_changes_no_logit(tmp_path, family):
    write_published(tmp_path, family)
    stored, ids, lengths = open_model(tmp_path), np.arange(4, 84), np.array([50, 30])
    source = (ids, lengths[::-1].copy()) if FAMILIES[family].is_encoder_decoder else (None, None)
    batch, cpu = Batch(*source, ids, ids, lengths, 2), torch.device("cpu")
    model, moved = read_model(stored, cpu), 0
    expected = model.lm_head.logits(model(batch))
    for calibrated in calibrate_blocks(stored.description, stored.weights(), [batch], cpu):
        for site, inputs in (each for group in calibrated.observe() for each in group.items()):
            inputs.hessian.diagonal()[3] *= 400
            inputs.sizes[3] *= 20
            smooth(
                calibrated,
                site,
                inputs,
                partial(best_scales, scheme=Scheme(kind="groups", group_size=32)),
                torch.bfloat16,
            )
        for name, parameter in calibrated.block.named_parameters(calibrated.sites[0].block):
            moved += not parameter.equal(model.get_parameter(name))
            model.get_parameter(name).copy_(parameter)
    assert moved >= 4
    torch.testing.assert_close(model.lm_head.logits(model(batch)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("gpt2", {"embd_pdrop": 0.3, "resid_pdrop": 0.2}, {"embeddings": 0.3, "output": 0.2}),
        slow("gpt2", {"embd_pdrop": 0.3, "resid_pdrop": 0.0}, {"embeddings": 0.3}),
        slow("phi3", {"embd_pdrop": 0.3, "resid_pdrop": 0.2}, {"output": 0.2}),
        slow("gpt_neox", {"hidden_dropout": 0.2}, {"embeddings": 0.2, "output": 0.2}),
        slow("mixtral", {"attention_dropout": 0.2}, {}),
    ],
)
def test_dropout_acts_where_the_family_applies_it(make_tuning, monkeypatch, family, keys, expected):
    tuning, rates, mask = make_tuning(family, **keys), {}, Dropout.mask

    def noting(dropout, like, site):
        rates.update({site: dropout.rate} if dropout.rate else {})
        return mask(dropout, like, site)

    monkeypatch.setattr(Dropout, "mask", noting)
    tuning.train("training={train_steps: 1, lora_dropout: 0}", "data.valid=")
    assert rates == expected


@pytest.mark.parametrize(
    ("family", "name", "expected"),
    [
        ("phi3", "gate_up_proj", {"gate_up_proj", "up_proj"}),
        slow("llama", "gate_up_proj", {"gate_up_proj"}),
        slow("mixtral", "mlp.experts.gate_up_proj", {"gate_up_proj", "up_proj"}),
        slow("gpt_neox", "attention.dense", {"final_linear"}),
    ],
)
def test_a_family_s_own_names_win_in_lora_layers(make_tuning, family, name, expected):
    tuning = make_tuning(family)
    for steps in (1, 2):
        tuning.train(f"training={{lora_layers: {name}, train_steps: {steps}}}", "data.valid=")
    assert {each.split(".")[-2] for each in tuning.tensors(part="model")} == expected
