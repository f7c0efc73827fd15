import pytest
import torch

from tests.padded import (
    ARCHITECTURES,
    LONGROPE,
    VARIANTS,
    make_batch,
    padded_loss,
    random_batch,
    random_model,
)
from trainkit.config.sections.model import ModelConfig
from trainkit.kernels import linear, padded_groups
from trainkit.kernels.dropout import Dropout
from trainkit.models.transformer import NativeModel

# Rounds to no dropped level, so it takes the written-out attention path and drops nothing.
WRITTEN_OUT = Dropout(attention_rate=1e-9)


def assert_matches_padded(model, batch, dropout, tolerance):
    parameters = list(model.parameters())
    ours, metrics = model.lm_head.cross_entropy(model(batch, dropout), batch.labels, smoothing=0.1)
    loss, nll, correct = padded_loss(model, batch, smoothing=0.1)
    torch.testing.assert_close([ours, metrics.nll], [loss, nll], rtol=tolerance, atol=0)
    assert metrics.correct == correct
    gradients, expected = (torch.autograd.grad(each / metrics.tokens, parameters) for each in (ours, loss))
    torch.testing.assert_close(gradients, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dropout", [Dropout(), WRITTEN_OUT], ids=["kernel", "written out"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradients_equal_the_padded_model(architecture, variant, dropout):
    model = random_model(architecture=architecture, **VARIANTS[variant])
    assert_matches_padded(model, random_batch(model), dropout, 1e-6)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_longrope_picks_each_sequences_table_by_its_own_length(architecture):
    model = random_model(architecture=architecture, **LONGROPE)
    assert_matches_padded(model, random_batch(model), Dropout(), 1e-6)


@pytest.mark.parametrize("dropout", [Dropout(), WRITTEN_OUT], ids=["kernel", "written out"])
@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_lengths_far_apart_equal_the_padded_model_in_fp32(architecture, window, dropout):
    lengths = [(2, 3), (150, 140), (1, 1), (3, 160), (90, 2), (4, 4), (5, 2)]
    model = random_model(torch.float32, architecture=architecture, sliding_window=window)
    batch = random_batch(model, lengths)
    assert len(padded_groups.group_by_length(batch.target_lengths, batch.target_lengths)) > 1
    assert_matches_padded(model, batch, dropout, 1e-5)


@pytest.mark.parametrize("lengths", [[300, 300], [300, 3, 290, 257]], ids=["in order", "ragged"])
def test_long_causal_sequences_in_bands_equal_the_padded_model(lengths):
    model = random_model(architecture="transformer_lm", **VARIANTS["llama"])
    assert_matches_padded(model, random_batch(model, [(1, each) for each in lengths]), Dropout(), 1e-6)


@pytest.mark.parametrize("variant", ["defaults", "biases", "llama", "head norms", "half rotary"])
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(variant):
    model, dropout = random_model(**VARIANTS[variant]), Dropout(0.3, 0.2, (1,))
    batch, parameters = random_batch(model), list(model.parameters())
    generator = torch.Generator().manual_seed(1)
    way = [torch.randn(each.shape, generator=generator, dtype=each.dtype) for each in parameters]

    def loss_after(distance):
        with torch.no_grad():
            torch._foreach_add_(parameters, way, alpha=distance)
        return model.lm_head.cross_entropy(model(batch, dropout), batch.labels, smoothing=0.1)[0]

    gradients = torch.autograd.grad(loss_after(0), parameters)
    slope = (loss_after(1e-7) - loss_after(-2e-7)).item() / 2e-7
    assert sum((a * b).sum() for a, b in zip(gradients, way, strict=True)).item() == pytest.approx(
        slope, 1e-6
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("variant", ["tied", "biases"])
def test_onednn_products_equal_the_padded_model(monkeypatch, variant):
    monkeypatch.setattr(linear, "_MIN_ONEDNN_WORK", 1)
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: True)
    model = random_model(torch.float32, **VARIANTS[variant])
    with torch.profiler.profile() as profile:
        assert_matches_padded(model, random_batch(model), Dropout(), 1e-5)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}


@pytest.mark.parametrize("dropout", [Dropout(), Dropout(0.2, 0.2, (1,))])
def test_a_packed_document_sees_nothing_of_the_one_before(dropout):
    model = random_model(architecture="transformer_lm")
    states = [
        model(make_batch(None, [first, [9, 8, 7]]), dropout) for first in ([4, 5, 6, 7], [11, 12, 13, 14])
    ]
    assert states[0][4:].equal(states[1][4:])
    assert not states[0][1:4].equal(states[1][1:4])


def test_tied_tables_are_one_tensor_after_leaving_the_meta_device():
    model = random_model(**VARIANTS["tied"])
    assert model.encoder.embeddings.weight is model.decoder.embeddings.weight is model.generator.weight


def test_parameter_count_follows_the_formula():
    keys = {"layers": 3, "hidden_size": 256, "heads": 4, "transformer_ff": 1024}
    config = ModelConfig(**keys, share_embeddings=True, share_decoder_embeddings=True)
    attention_size, feed_forward, norm = 4 * 256**2, 2 * 256 * 1024, 2 * 256
    blocks = 3 * (3 * attention_size + 2 * feed_forward + 5 * norm)
    count = sum(each.numel() for each in NativeModel(config.resolved(), 8000, 8000).parameters())
    assert count == blocks + 2 * norm + 8000 * 256 + 8000


def test_dropout_in_the_backward_pass_uses_the_forward_masks():
    model = random_model()
    batch, dropout, weight = random_batch(model), Dropout(0.3, 0.3, (5,)), model.encoder.embeddings.weight

    def loss():
        return model.lm_head.cross_entropy(model(batch, dropout), batch.labels)[0]

    (gradient,) = torch.autograd.grad(loss(), weight)
    direction = torch.randn(weight.shape, dtype=weight.dtype, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        before = loss()
        weight += 1e-8 * direction
        slope = (loss() - before) / 1e-8
    assert slope.item() == pytest.approx((gradient * direction).sum().item(), rel=1e-4)


def test_every_dropout_site_has_a_mask_of_its_own(monkeypatch):
    paths = []
    monkeypatch.setattr("trainkit.kernels.dropout.derive_seed", lambda *path: paths.append(path) or 0)
    model = random_model()
    model(random_batch(model), Dropout(0.1, 0.1))
    # Each stack's embeddings; for each block, two for each attention and two for the feed-forward.
    assert len(set(paths)) == len(paths) == 2 + 2 * 4 + 2 * 6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("variant", ["defaults", "llama", "window"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_on_a_gpu_the_fused_kernel_agrees_with_the_rectangles(architecture, variant):
    model = random_model(torch.float32, architecture=architecture, head_dim=16, **VARIANTS[variant])
    batch = random_batch(model)
    expected = model(batch)
    torch.testing.assert_close(model.cuda()(batch).cpu(), expected, atol=1e-4, rtol=1e-4)
    with torch.autocast("cuda", torch.float16):
        torch.testing.assert_close(model(batch).float().cpu(), expected, atol=0.03, rtol=0.03)
