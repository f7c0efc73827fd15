"""Projects on tiny models of any type in transformers, which the sweep's code makes."""

import sys
from pathlib import Path

import torch

from tests.support import Project

sys.path.append(str(Path(__file__).parents[2] / "scripts"))

from sweep.compare import logits_of, trial, write_base, write_recipe

__all__ = ["Tuned", "logits_of", "trial", "write_recipe"]

LENGTHS = (17, 3, 9, 5, 12, 2, 7, 4, 11, 6, 3, 8)


class Tuned(Project):
    """Its steps have two micro-batches of three examples."""

    def __init__(self, folder, name, **config):
        self.folder, self.run, self.base = folder, folder / "run", folder / "base"
        self.model = write_base(self.base, name, **config)
        keys = {"backend": "auto", "train_steps": 2, "batch_size": 3, "micro_batches_per_step": 2}
        self.recipe_file = write_recipe(folder, self.model.config.is_encoder_decoder, LENGTHS, **keys)

    def load(self, folder):
        model, report = type(self.model).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        return model
