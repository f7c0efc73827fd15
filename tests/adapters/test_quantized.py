import pytest
import torch

import trainkit
from tests.fake_cuda import CUDA, fake_cuda
from tests.tuning import QLORA
from trainkit.adapters.frozen import frozen_weight
from trainkit.adapters.shards import frozen_shard
from trainkit.config.sections.adapters import AdapterSpec
from trainkit.kernels.quantized import BnbQuantized, packed_bytes

# QLoRA's paper, appendix E; and a float with two exponent bits, as bitsandbytes scales it.
NF4 = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0, 0.0795803, 0.1609302]
NF4 += [0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1]
FP4 = [sign * each / 12 for sign in (1, -1) for each in (0, 0.0625, 2, 3, 4, 6, 8, 12)]


def weight(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("width", [64, 96, 40])
@pytest.mark.parametrize(("quant_type", "levels"), [("bnb_NF4", NF4), ("bnb_FP4", FP4)])
def test_four_bits_give_the_nearest_level_in_each_block_of_64(quant_type, levels, width):
    original, levels = weight(16, width), torch.tensor(levels)
    blocks = original.view(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales
    unpacked = BnbQuantized.of(original, quant_type, double=False).to(torch.float32)
    torch.testing.assert_close(unpacked, nearest.view_as(original), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("quant_type", "bits"), [("bnb_NF4", 4), ("bnb_8bit", 8), ("awq_gemm", 4), ("awq_gemm", 8)]
)
def test_unpacking_to_16_bits_rounds_once_and_makes_no_fp32_matrix(quant_type, bits, dtype):
    adaptation = AdapterSpec(quantized=["layer"], quant_type=quant_type, double_quantize=True, w_bit=bits)
    with fake_cuda() as gpu:
        packed = frozen_weight("layer.weight", weight(32, 256), adaptation, CUDA)
        gpu.reset()
        unpacked = packed.to(dtype)
    assert [shape for shape, kind in gpu.made if kind == torch.float32 and shape.numel() >= 32 * 256] == []
    assert gpu.waits == []
    torch.testing.assert_close(unpacked, packed.to(torch.float32).to(dtype), atol=0, rtol=0)


@pytest.mark.parametrize("quant_type", ["bnb_NF4", "bnb_8bit", "awq_gemm"])
@pytest.mark.parametrize(
    ("inputs", "dimension", "part", "has_whole_blocks"),
    [
        (256, 0, range(5, 12), True),
        (256, 1, range(128, 256), True),
        (192, 1, range(96, 192), False),
        (40, 0, range(3, 9), False),
    ],
)
def test_a_shard_has_the_values_of_the_whole_matrix(quant_type, inputs, dimension, part, has_whole_blocks):
    adaptation = AdapterSpec(quantized=["layer"], quant_type=quant_type, double_quantize=True, group_size=64)
    whole = frozen_weight("layer.weight", weight(12, inputs), adaptation, torch.device("cpu"))
    shard = frozen_shard(whole, dimension, part)
    assert shard.to(torch.float32).equal(whole.to(torch.float32).narrow(dimension, part.start, len(part)))
    assert shard.values.untyped_storage().nbytes() < 0.6 * whole.values.nbytes or not has_whole_blocks


def test_eight_bits_round_each_row_to_127_steps():
    original = weight(9, 50)
    error = (BnbQuantized.of(original, "bnb_8bit", double=False).to(torch.float32) - original).abs()
    assert (error <= 0.7 * original.abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.parametrize(
    ("quant_type", "double", "bits"),
    [("bnb_NF4", False, 4.5), ("bnb_FP4", True, 4.13), ("bnb_8bit", False, 8.06)],
)
def test_bits_a_weight_and_their_forecast(quant_type, double, bits):
    original = weight(512, 512)
    original[3] = 0
    packed = BnbQuantized.of(original, quant_type, double=double)
    assert 8 * packed.nbytes / original.numel() == pytest.approx(bits, abs=0.01)
    assert packed_bytes(original.shape, quant_type, double=double) == pytest.approx(packed.nbytes, abs=100)
    assert (packed.to(torch.float32) - original).square().mean() < 0.02


@pytest.mark.parametrize("method", [QLORA, "training={quant_layers: mlp, quant_type: bnb_8bit}"])
def test_qlora_is_lora_on_the_dequantized_base(tuning, method):
    tuning.train(method, "training.learning_rate=1e-30", run="untrained")
    tuning.export("rounded", run="untrained")
    tuning.train(method)
    tuning.train("training.train_from=rounded", run="plain")
    tuning.assert_same_curve("run", "plain", tolerance=1e-4)


def test_without_lora_the_other_layers_train_and_the_quantized_ones_stay(tuning):
    tuning.train("training={lora_layers: [], quant_layers: mlp, quant_type: bnb_FP4}")
    names = tuning.tensors(part="model")
    assert "decoder.layers.0.self_attn.linear_keys.weight" in names
    assert not any(".mlp." in name for name in names)
    assert trainkit.evaluate(tuning.run, "valid.jsonl")["nll"] == pytest.approx(
        tuning.rows("valid")[-1]["nll"]
    )
