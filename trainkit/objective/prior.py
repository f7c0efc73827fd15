"""A frozen language model, towards whose predictions the loss pulls the model's."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from trainkit.model.transformer import ModelInputs, NativeModel
from trainkit.objective.cross_entropy import TeacherKL
from trainkit.records import IGNORED


@dataclass(frozen=True)
class Teacher:
    """`start_ids` are the trained model's start token and the prior's own, if both have one."""

    model: NativeModel
    weight: float
    temperature: float
    start_ids: tuple[int, int] | None = None

    @torch.no_grad()
    def kl_term(self, feed: ModelInputs) -> TeacherKL:
        """It reads the whole target in its own type, whichever tokens of it `feed` holds."""
        batch, device = feed.batch, self.model.device
        inputs, firsts = batch.inputs.copy(), np.cumsum(batch.target_lengths) - batch.target_lengths
        if self.start_ids:
            inputs[firsts[inputs[firsts] == self.start_ids[0]]] = self.start_ids[1]
        with torch.autocast(device.type, enabled=False):
            states = self.model(replace(batch, source=None, source_lengths=None, inputs=inputs))
        supervised = np.arange(len(inputs))[feed.places][feed.labels != IGNORED]
        return TeacherKL(
            states[self.model.ids(supervised)], self.model.generator, self.weight, self.temperature
        )
