"""A textbook training loop on the padded model, to hold whole runs against."""

import math
from dataclasses import dataclass, field
from itertools import islice

import torch
from safetensors.torch import load_file

from tests.padded import padded_logits, padded_loss, padded_states
from tests.support import LANGUAGE_MODEL, initialise, write_lines
from trainkit.models.transformer import NativeModel
from trainkit.records import Batch, Cursor

# SGD, because Adam hides a wrongly scaled gradient; GELU, because rounding can flip a ReLU.
PLAIN = (
    "training={optim: sgd, learning_rate: 0.5, dropout: 0, attention_dropout: 0, max_grad_norm: 0}",
    "training.train_steps=3",
    "model.mlp_activation_fn=gelu",
    "report_every=1",
)
SCORED = ("data.main.path_sco=train.sco", "training.score_threshold=0")


def write_scores(project):
    """A pair's score is a seventh of its number of words."""
    write_lines(project.folder / "train.sco", (len(each.split()) / 7 for each in project.lines("train.src")))


def sgd(rate=0.5):
    return lambda model: torch.optim.SGD(model.parameters(), lr=rate)


@dataclass
class Textbook:
    """It takes the batches and the model's shape from the recipe, and nothing else.

    `extra(model, batches, step)` is added to the divided loss. `frozen(name)` says what stays.
    """

    optimizer: object = field(default_factory=sgd)
    sizes: tuple = (1, 1, 1)
    smoothing: float = 0.0
    by_rows: bool = False
    clip: float = math.inf
    frozen: object = None
    extra: object = None

    def run(self, project, keys):
        """The weights before the first step and after each, and each step's loss."""
        with project.stream(*keys) as (stream, codec):
            steps = list(islice(stream.steps(Cursor(), 1, lambda n: self.sizes[n - 1]), len(self.sizes)))
        model = NativeModel(project.recipe(*keys).model.resolved(), *codec.sizes)
        initialise(model.materialize(torch.device("cpu")), "xavier_uniform", 0, 7)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not (self.frozen and self.frozen(name)))
        optimizer, history, losses = self.optimizer(model), [_weights(model)], []
        for number, batches in enumerate((step.batches for step in steps), start=1):
            count = sum(each.rows if self.by_rows else len(each.labels) for each in batches)
            loss = sum(padded_loss(model, each, self.smoothing)[0] for each in batches) / count
            loss = loss + (self.extra(model, batches, number) if self.extra else 0)
            model.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            history.append(_weights(model))
            losses.append(loss.item())
        return history, losses

    def assert_matches(self, project, *keys):
        keys = (*PLAIN, *keys)
        project.train(*keys)
        history, losses = self.run(project, keys)
        torch.testing.assert_close(project.tensors(part="model"), history[-1], atol=2e-5, rtol=0)
        torch.testing.assert_close([row["loss"] for row in project.rows("train")], losses, atol=0, rtol=1e-4)


def _weights(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def train_prior(project, *keys):
    """A language model of the target side, with its vocabulary. Returns the keys that make it the prior."""
    shared = ("src_vocab=both.vocab", "share_vocab=true")
    with project.stream(*shared):
        pass
    own = (*LANGUAGE_MODEL, "data.main.path_src=train.tgt", "data.valid=", "model.hidden_size=16")
    project.train(*shared, *own, "training.learning_rate=0.05", *keys, run="prior")
    return (*shared, f"training.lm_prior_model={project.folder / 'prior'}")


def prior_term(project, weight, temperature):
    recipe = project.recipe(*LANGUAGE_MODEL, "model.hidden_size=16")
    stored = load_file(project.folder / "prior/latest/model/model.safetensors")
    size = len(stored["generator.weight"])
    teacher = NativeModel(recipe.model.resolved(), size, size).materialize(torch.device("cpu"))
    teacher.load_state_dict(stored)

    def term(model, batches, _):
        total = 0
        for batch in batches:
            alone = Batch(None, None, batch.inputs, batch.labels, batch.target_lengths, batch.rows)
            wanted = (padded_logits(teacher, alone).detach() / temperature).softmax(-1)
            found = (padded_logits(model, batch) / temperature).softmax(-1)
            divergences = (wanted * (wanted / found).log()).sum(-1)
            total += sum(
                row[:length].sum() for row, length in zip(divergences, batch.target_lengths, strict=True)
            )
        return weight * temperature**2 * total / sum(len(each.labels) for each in batches)

    return term


def estimates(model, batch):
    weights, states = dict(model.named_parameters()), padded_states(model, batch)
    values = torch.stack(
        [row[:length].mean(0) for row, length in zip(states, batch.target_lengths, strict=True)]
    )
    for layer in ("first", "second", "output"):
        values = values @ weights[f"estimator.{layer}.weight"].T + weights[f"estimator.{layer}.bias"]
        values = values if layer == "output" else values.clamp(min=0)
    return values[:, 0]


def estimator_term(*weights):
    """One weight for each step. The scores are those of `write_scores`."""

    def term(model, batches, step):
        errors = [estimates(model, each) - torch.from_numpy(each.source_lengths) / 7 for each in batches]
        return weights[step - 1] * torch.cat(errors).square().mean()

    return term
