"""The `tuned` method: refits, rounds and tunes one block after another, and saves each as it is done."""

import hashlib
import logging
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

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
_BLOCK_FILES = "*.layers.*.pt"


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
    """Any method's output ends the jobs that were to write it."""
    folder = progress_folder(output)
    for pattern in (_BLOCK_FILES, f".{_BLOCK_FILES}.*.tmp"):
        for path in folder.glob(pattern):
            path.unlink()
    with suppress(OSError):
        folder.rmdir()


def _is_intact(path: Path) -> bool:
    """`torch.load` does not check the archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, OSError, ValueError, NotImplementedError):
        # The last is for a damaged header, which seems to name an unknown compression.
        return False


class _SavedBlock(NamedTuple):
    """`is_rare` has an entry for each expert."""

    layers: dict[str, GroupQuantized]
    is_rare: list[bool]
    is_improved: bool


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
        found = [each for each in self._paths if self._file(each).exists()]
        done = {each for each in found if _is_intact(self._file(each))}
        for each in (each for each in found if each not in done):
            logger.warning("%s is damaged, so that block is tuned again", self._file(each))
        if found:
            logger.info("Resuming: %d of %d blocks are in %s", len(done), len(self._paths), self._folder)
        elif any(self._folder.glob(_BLOCK_FILES)):
            logger.info("Starting over, as %s is from other weights, data or options", self._folder)
        else:
            logger.info("Finished blocks are kept in %s, from where the same command resumes", self._folder)
        is_rare, improved = list[bool](), 0
        for block, original in zip(blocks, originals, strict=True):
            if block.path not in done:
                self._tune_block(block, original)
            saved = self._saved(block.path)
            for path, packed in saved.layers.items():
                block.block.get_parameter(f"{path}.weight").copy_(packed.to(torch.float32))
            is_rare, improved = is_rare + saved.is_rare, improved + saved.is_improved
        warn_of_rare_experts(is_rare, block.config.hidden_size)
        if self._effort:
            hint = "; it needs more steps, from --effort or --windows" * (2 * improved < len(self._paths))
            logger.info("Gradient descent improved %d of %d blocks%s", improved, len(self._paths), hint)

    def tensors(self) -> Iterator[tuple[str, GroupQuantized]]:
        """The tuned weights, by native name."""
        for block in self._paths:
            yield from ((f"{block}.{path}.weight", each) for path, each in self._saved(block).layers.items())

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
            torch.save((layers, refit.is_rare, tuned is not start), file)

    def _file(self, block: str) -> Path:
        return self._folder / f"{self._job}.{block}.pt"

    def _saved(self, block: str) -> _SavedBlock:
        layers, *notes = torch.load(self._file(block), "cpu", weights_only=True)
        return _SavedBlock({path: GroupQuantized(**each) for path, each in layers.items()}, *notes)
