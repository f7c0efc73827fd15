"""Training state as torch.distributed.checkpoint's safetensors, which any layout of ranks can read."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from torch import Tensor
from torch.distributed import checkpoint

_LEAST_FILE_BYTES = 16 * 2**20
_MOST_FILES = 32


def save_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Tensors only: this writer takes other values too, but then leaves a file that none can read."""
    assert all(isinstance(each, Tensor) for each in tensors.values())
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), _file_numbers(tensors), save_distributed=True)
    with _in_one_process():
        checkpoint.save(dict(tensors), storage_writer=writer, no_dist=True)


def _file_numbers(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The writer holds two copies of a file in memory, so the state is spread over several."""
    sizes = [each.nbytes for each in tensors.values()]
    file_bytes = max(_LEAST_FILE_BYTES, sum(sizes) // _MOST_FILES)
    return {
        name: 1 + start // file_bytes
        for name, start in zip(tensors, accumulate(sizes, initial=0), strict=False)
    }


def stored_names(folder: Path) -> set[str]:
    return set(checkpoint.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata)


def load_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fills `tensors` in place, converting to the type of each."""
    with _in_one_process():
        checkpoint.load(
            dict(tensors), storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)), no_dist=True
        )


@contextmanager
def _in_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except checkpoint.CheckpointException as wrapper:
            # The wrapper is no Exception, and would slip past every handler of the real error.
            raise next(iter(wrapper.failures.values()))[0] from None
