"""DoRA's layer against PEFT's. Whole runs are compared in test_lora.py."""

from copy import deepcopy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import trainkit
from tests.fake_cuda import CUDA, fake_cuda
from tests.tuning import QLORA, assert_same_logits, our_logits
from trainkit.adapters.frozen import attach_frozen
from trainkit.adapters.layers import LoraDropout, LoraLinear
from trainkit.kernels.device import allocate
from trainkit.kernels.dropout import Dropout

DORA = "training.use_dora=true"


def dora_layer(plain, rate, device):
    dropout = LoraDropout(rate, {"layer": "target"}, Dropout(path=(1,)))
    layer = LoraLinear(plain, "layer", dropout)
    layer.add_low_rank(4, 3.0, use_dora=True)
    attach_frozen(layer, {name: each.detach().to(device) for name, each in plain.named_parameters()})
    allocate(layer, device, torch.float32)
    return layer, dropout.of("layer")


@pytest.mark.parametrize("as_head", [False, True])
def test_with_dropout_the_output_and_the_gradients_are_those_of_peft(as_head):
    torch.manual_seed(0)
    plain, input = nn.Linear(24, 40), torch.randn(9, 24, requires_grad=True)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], use_dora=True, lora_dropout=0.3)
    theirs = peft.get_peft_model(nn.Sequential(deepcopy(plain)), config).base_model.model[0]
    ours, dropout = dora_layer(plain, 0.3, torch.device("cpu"))
    theirs.lora_dropout["default"].forward = lambda values: dropout(values, "layer adapter")
    trained = [
        each["default"].weight for each in (theirs.lora_A, theirs.lora_B, theirs.lora_magnitude_vector)
    ]
    for mine, other in zip(ours.parameters(), trained, strict=True):
        mine.detach().copy_(other.detach().normal_(0, 0.3))
    output = plain(input) + nn.functional.linear(*ours.low_rank_term(input)) if as_head else ours(input)
    expected, weights = theirs(input), torch.randn(9, 40)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        torch.autograd.grad(output, [input, *ours.parameters()], weights),
        torch.autograd.grad(expected, [input, *trained], weights),
    )


def test_on_a_gpu_it_waits_for_nothing_and_makes_no_full_matrix():
    plain = nn.Linear(256, 128, bias=False)
    with fake_cuda() as gpu:
        layer, _ = dora_layer(plain, 0.1, CUDA)
        input = torch.ones(3, 256, device=CUDA, requires_grad=True)
        gpu.reset()
        layer(input).sum().backward()
    assert gpu.waits == [] and max(shape.numel() for shape, _ in gpu.made) < 256 * 128


def test_a_new_adapter_changes_nothing_on_a_quantized_base(tuning):
    keys = (
        QLORA,
        "added_tokens=[Hund]",
        "training={lora_embedding: true, learning_rate: 1e-30, train_steps: 1}",
    )
    tuning.train(*keys, DORA)
    tuning.train(*keys, run="plain")
    assert_same_logits(our_logits("run"), our_logits("plain"))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "bf16, use_amp: false"])
def test_sixteen_bits_stay_close(make_tuning, precision):
    tuning = make_tuning(dtype=torch.bfloat16)
    keys = DORA, "training={lora_layers: [all-linear, lm_head], lora_embedding: true, lora_dropout: 0.1}"
    tuning.train(*keys, run="wide")
    tuning.train(*keys, f"training={{compute_dtype: {precision}}}")
    assert tuning.rows("valid")[-1]["nll"] == pytest.approx(tuning.rows("valid", "wide")[-1]["nll"], abs=0.05)


@pytest.mark.parametrize("family", ["llama", pytest.param("stablelm", marks=pytest.mark.slow)])
def test_merge_folds_it_as_peft_does(tuning, family):
    """trainkit has no StableLM of its own, and merges it by the tensors' names."""
    if family != "llama":
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(
            family, vocab_size=tuning.tokens, num_key_value_heads=4, **shape
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tuning.base)
    expected = tuning.peft_adapter(use_dora=True).merge_and_unload().state_dict()
    trainkit.merge(["theirs"], "merged", method="passthrough")
    torch.testing.assert_close(load_file("merged/model.safetensors"), dict(expected))
