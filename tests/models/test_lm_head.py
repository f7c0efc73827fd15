from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.padded import VOCABULARY, padded_loss, random_batch, random_model
from trainkit.kernels import cross_entropy as module
from trainkit.records import IGNORED


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "_MIN_CHUNK_ROWS", 1)
    monkeypatch.setattr(module, "CPU_CHUNK_LOGITS", 4 * VOCABULARY)
    monkeypatch.setattr(module, "LARGEST_IN_HEAP_BYTES", 0)  # So that the chunks share their memory.


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_chunks_and_masked_labels_equal_full_logits(small_chunks, smoothing):
    model = random_model(share_decoder_embeddings=True)
    batch = random_batch(model)
    batch = replace(batch, labels=np.where(np.arange(len(batch.labels)) % 3, batch.labels, IGNORED))
    ours, metrics = model.lm_head.cross_entropy(model(batch), batch.labels, smoothing)
    loss, nll, correct = padded_loss(model, batch, smoothing)
    torch.testing.assert_close([ours, metrics.nll, metrics.correct.long()], [loss, nll, correct])
    assert metrics.tokens == batch.supervised_tokens == 15
    gradients, expected = (
        torch.autograd.grad(0.37 * each, list(model.parameters())) for each in (ours, loss)
    )
    torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("supervised", [3, 0])
def test_token_logprobs_and_their_gradients_equal_full_logits(small_chunks, supervised):
    model = random_model(share_decoder_embeddings=True)
    batch = random_batch(model)
    labels = np.where(np.arange(len(batch.labels)) % 4 < supervised, batch.labels, IGNORED)
    ours, metrics = model.lm_head.token_logprobs(model(batch), labels)
    logits, ids = (
        model.generator(model(batch))[labels != IGNORED],
        torch.tensor(labels[labels != IGNORED]).long(),
    )
    expected = logits.log_softmax(1).gather(1, ids[:, None])[:, 0]
    torch.testing.assert_close([ours, metrics.nll], [expected, -expected.sum()])
    assert (metrics.correct, metrics.tokens) == ((logits.argmax(1) == ids).sum(), len(ids))
    weights = torch.linspace(-1, 2, len(ids))
    gradients = (
        torch.autograd.grad((weights * each).sum(), list(model.parameters())) for each in (ours, expected)
    )
    torch.testing.assert_close(*gradients)


def test_only_a_chunk_of_supervised_logits_ever_exists(small_chunks, monkeypatch):
    shapes, product = [], module.matmul_nt
    monkeypatch.setattr(
        module, "matmul_nt", lambda *args: shapes.append(product(*args).shape) or product(*args)
    )
    model = random_model()
    batch = random_batch(model)
    batch = replace(batch, labels=np.where(np.arange(len(batch.labels)) < 10, batch.labels, IGNORED))
    model.lm_head.cross_entropy(model(batch), batch.labels)
    assert [rows for rows, columns in shapes if columns == VOCABULARY] == [4, 4, 2]


def test_a_batch_with_no_supervised_token_gives_zero_gradients():
    model = random_model()
    batch = random_batch(model)
    batch = replace(batch, labels=np.full_like(batch.labels, IGNORED))
    loss, metrics = model.lm_head.cross_entropy(model(batch), batch.labels, 0.1)
    assert (loss.item(), metrics.tokens) == (0, 0)
    assert not any(each.any() for each in torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_sums_and_gradients_stay_fp32(dtype):
    model = random_model(torch.float32, query_norm=True, layer_norm="rms", position_encoding_type="Rotary")
    batch = random_batch(model)
    with torch.autocast("cpu", dtype):
        loss = model.lm_head.cross_entropy(model(batch), batch.labels, 0.1)[0]
    expected = padded_loss(model, batch, 0.1)[0]
    gradient, wanted = (torch.autograd.grad(each, model.generator.weight)[0] for each in (loss, expected))
    assert loss.dtype == gradient.dtype == torch.float32
    assert 0 < abs(loss - expected) < 0.01 * expected
    assert (gradient - wanted).norm() < 0.05 * wanted.norm()


def test_the_loss_weight_keeps_fp16_products_in_range():
    model = random_model(torch.float32)
    batch = random_batch(model)
    batch = replace(batch, labels=np.zeros_like(batch.labels))
    hidden = torch.full_like(model(batch), 8000.0)
    weight = model.generator.weight
    weight.detach().zero_()
    wanted = torch.autograd.grad(0.01 * model.lm_head.cross_entropy(hidden, batch.labels)[0], weight)[0]
    with torch.autocast("cpu", torch.float16):
        loss = replace(model.lm_head, loss_weight=0.01).cross_entropy(hidden, batch.labels)[0]
    torch.testing.assert_close(torch.autograd.grad(0.01 * loss, weight)[0], wanted, rtol=0.01, atol=0)
