"""The `tuned` method: refits, rounds and tunes one block after another, and saves each as it is done."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from trainkit.formats.weights import Weights, fingerprint
from trainkit.kernels.quantized import GroupQuantized
from trainkit.quantization.calibration import CalibratedBlock, warn_of_rare_experts
from trainkit.quantization.descent import descend
from trainkit.quantization.refit import Refit
from trainkit.records import Batch
from trainkit.specs.model import ModelSpec
from trainkit.specs.quantization import Scheme
from trainkit.storage import replacing

logger = logging.getLogger(__name__)

_STEP_TOKENS = 512


def step_batches(batches: Iterable[Batch]) -> list[Batch]:
    """Smaller batches: many small steps gain more than a few large ones."""
    parts = []
    for batch in batches:
        lengths = batch.target_lengths
        numbers = (lengths.cumsum() - lengths) // _STEP_TOKENS
        parts += [batch.select(np.flatnonzero(numbers == each)) for each in np.unique(numbers)]
    return parts


def progress_folder(output: Path) -> Path:
    output = output.resolve()
    return output.with_name(f".{output.name}.tuning")


def discard_progress(output: Path) -> None:
    shutil.rmtree(progress_folder(output), ignore_errors=True)


class Tuner:
    """`effort` is the number of passes over the batches, for each block. `dtype` is that of the scales.

    A saved block is used again only by a job with the same weights, data and settings.
    """

    def __init__(
        self,
        architecture: ModelSpec,
        weights: Weights,
        batches: Sequence[Batch],
        schemes: Mapping[str, Scheme],
        effort: int,
        dtype: torch.dtype,
        output: Path,
    ) -> None:
        self._schemes, self._effort, self._dtype = schemes, effort, dtype
        self._sites, self._folder = architecture.quant_sites(), progress_folder(output)
        job = version("trainkit"), architecture, fingerprint(weights), schemes, effort, dtype
        digest = hashlib.sha256(repr(job).encode())
        for batch in batches:
            for each in (batch.source, batch.source_lengths, batch.inputs, batch.target_lengths):
                digest.update(b"|" if each is None else each.tobytes() + b"|")
        self._job = digest.hexdigest()[:16]
        self._paths = list(dict.fromkeys(each.block for each in self._sites))

    def tune(self, blocks: Iterable[CalibratedBlock], originals: Iterable[CalibratedBlock]) -> None:
        """Both yield the blocks of the unquantized model. Those of `blocks` are changed."""
        if saved := sum(self._file(each).exists() for each in self._paths):
            logger.info("Resuming: %d of %d blocks are in %s", saved, len(self._paths), self._folder)
        elif any(self._folder.glob("*.pt")):
            logger.info("Starting over, as %s is from other weights, data or options", self._folder)
        is_rare: list[bool] = []
        for block, original in zip(blocks, originals, strict=True):
            if not self._file(block.path).exists():
                self._tune_block(block, original)
            layers, rare = self._saved(block.path)
            for path, packed in layers.items():
                block.block.get_parameter(f"{path}.weight").copy_(packed.to(torch.float32))
            is_rare += rare
        warn_of_rare_experts(is_rare, block.config.hidden_size)

    def tensors(self) -> Iterator[tuple[str, GroupQuantized]]:
        """The tuned weights, by native name."""
        for block in self._paths:
            yield from ((f"{block}.{path}.weight", each) for path, each in self._saved(block)[0].items())

    def _tune_block(self, block: CalibratedBlock, original: CalibratedBlock) -> None:
        targets = [original.output(each) for each in original.activations]
        refit = Refit(block, original, targets, self._schemes, self._dtype)
        start = refit.roundings()
        tuned = descend(block, targets, start, self._effort, self._dtype) if self._effort else start
        layers = {
            path: vars(GroupQuantized.on(each.grid, each.codes.flatten(1), self._dtype))
            for path, each in tuned.items()
        }
        with replacing(self._file(block.path)) as draft, draft.open("wb") as file:
            torch.save((layers, refit.is_rare), file)

    def _file(self, block: str) -> Path:
        return self._folder / f"{self._job}.{block}.pt"

    def _saved(self, block: str) -> tuple[dict[str, GroupQuantized], list[bool]]:
        layers, is_rare = torch.load(self._file(block), "cpu", weights_only=True)
        return {path: GroupQuantized(**each) for path, each in layers.items()}, is_rare
