"""The frozen model that a student learns from: distillation's teacher, or a language-model prior."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from trainkit.kernels.cross_entropy import TeacherKL
from trainkit.kernels.device import to_device
from trainkit.models.base import Model, ModelInputs
from trainkit.records import IGNORED


@dataclass(frozen=True)
class Teacher:
    """`start_ids` are the student's and its start tokens, if both have one."""

    model: Model
    start_ids: tuple[int, int] | None = None

    @torch.no_grad()
    def divergence(
        self,
        inputs: ModelInputs,
        weight: float,
        temperature: float,
        beta: float = 0.0,
        label_weight: float = 1.0,
    ) -> TeacherKL:
        """The teacher reads the full target in its own dtype, whichever tokens of it `inputs` holds."""
        batch, device = inputs.batch, self.model.device
        ids, firsts = batch.inputs.copy(), np.cumsum(batch.target_lengths) - batch.target_lengths
        if self.start_ids:
            ids[firsts[ids[firsts] == self.start_ids[0]]] = self.start_ids[1]
        if not self.model.architecture.encoder:
            batch = replace(batch, source=None, source_lengths=None)
        with torch.autocast(device.type, enabled=False):
            states = self.model(replace(batch, inputs=ids))
        supervised = to_device(np.arange(len(ids))[inputs.places][inputs.labels != IGNORED], device)
        return TeacherKL(
            states[supervised], self.model.lm_head.logits, weight, temperature, beta, label_weight
        )
