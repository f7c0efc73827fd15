import pytest
import torch
from torch.nn import functional as F

from tests.ranks import train_on
from trainkit.errors import UserError
from trainkit.objectives.rdrop import RDrop
from trainkit.records import IGNORED

KEYS = "objective={type: rdrop, alpha: 3}", "training={label_smoothing: 0.1, train_steps: 3}"


def test_the_loss_and_its_gradient_follow_the_formula(project, monkeypatch):
    ours, divergences = RDrop.loss, []

    def checked(self, hidden, inputs, head):
        if not hidden.requires_grad:
            return ours(self, hidden, inputs, head)
        leaf = hidden.detach().requires_grad_()
        rows = head.logits(leaf).split(inputs.batch.target_lengths.tolist())
        labels = torch.as_tensor(inputs.labels).long().split(inputs.batch.target_lengths.tolist())
        wanted = 0
        for first, second, ids, again in zip(rows[::2], rows[1::2], labels[::2], labels[1::2], strict=True):
            assert ids.equal(again) and IGNORED not in ids
            p, q = first.log_softmax(1), second.log_softmax(1)
            divergences.append(divergence := ((p.exp() - q.exp()) * (p - q)).sum())
            smoothed = torch.where(F.one_hot(ids, p.shape[1]) == 1, 0.9, 0.1 / (p.shape[1] - 1))
            both = -(smoothed * (p + q)).sum()
            wanted += (both + 3 * divergence / 2) / 2
        found = ours(self, leaf, inputs, head)[0]["loss"]
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(each, leaf) for each in (found, wanted)))
        return ours(self, hidden, inputs, head)

    monkeypatch.setattr(RDrop, "loss", checked)
    project.train(*KEYS, "training.dropout=0.3")
    assert min(divergences) > 0


def test_where_nothing_is_dropped_it_is_cross_entropy(project):
    keys = *KEYS, "training={dropout: 1.0e-9, attention_dropout: 0, optim: sgd, learning_rate: 0.1}"
    project.train(*keys)
    project.train(*keys[1:], run="plain")
    torch.testing.assert_close(project.tensors(part="model"), project.tensors(run="plain", part="model"))


@pytest.mark.slow
def test_more_ranks_give_the_same_model(project):
    keys = *KEYS, "training={optim: sgd, learning_rate: 0.1, micro_batches_per_step: 3}"
    project.train(*keys, run="alone")
    train_on(2, project, *keys)
    project.assert_same_curve("run", "alone")


def test_it_needs_dropout(project):
    with pytest.raises(UserError, match="dropout"):
        project.train(*KEYS, "training={dropout: 0, attention_dropout: 0}")
