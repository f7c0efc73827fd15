"""Runs a step of a model on the `transformers` back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from trainkit.comm import Comm
from trainkit.kernels.dropout import Dropout
from trainkit.models.hf.rows import passes_of
from trainkit.parallel.step_runner import LossFunction, StepRunner
from trainkit.records import Batch, Totals
from trainkit.specs.backend import Batching


@dataclass(kw_only=True)
class BackendRunner(StepRunner):
    """Gives each call of the model a backward pass of its own, so that ranks can make equally many."""

    batching: Batching
    comm: Comm
    group: int = 1

    def run(
        self, batches: Sequence[Batch], dropouts: Sequence[Dropout], loss: LossFunction, weight: float
    ) -> Totals:
        filler = Batch.filler(has_source=batches[0].source is not None, group=self.group)
        # A model that takes one sequence a call makes as many calls for a filler as for a pair.
        batches = [each if each.group == self.group else filler for each in batches]
        passes = [
            (batch.select(sequences), replace(dropout.at(number), part=None))
            for batch, dropout in zip(batches, dropouts, strict=True)
            for number, sequences in enumerate(
                passes_of(batch.source_lengths, batch.target_lengths, self.batching, self.group)
            )
        ]
        if not self.layout.syncs_only_at_end:
            passes += [(filler, passes[0][1])] * (round(self.comm.max(len(passes))[0]) - len(passes))
        totals = super().run([batch for batch, _ in passes], [each for _, each in passes], loss, weight)
        # ZeRO gives an idle expert a zero gradient, so every layout must, or they would step it differently.
        for each in self.layout.stepped.values():
            if each.grad is None:
                each.grad = torch.zeros_like(each)
        return totals
