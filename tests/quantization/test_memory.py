"""Quantizing takes the memory of a block, however many the model has."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.tuning import write_published

QUANTIZE = """
import sys, torch, trainkit
from trainkit.parallel.timing import peak_bytes
model, method = sys.argv[1:]
options = {"calibration": "text", "window": 64, "windows": 4} if method != "int8" else {}
options |= {"effort": 1} if method == "tuned" else {}
trainkit.quantize(model, f"{model}-out", method=method, **options)
print(peak_bytes(torch.device("cpu")))
"""


def peak_memory(layers, method):
    model = Path(f"model{layers}")
    write_published(model, num_hidden_layers=layers, hidden_size=512, intermediate_size=2048)
    return int(subprocess.check_output([sys.executable, "-c", QUANTIZE, model, method]).split()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["int8", "gptq", "tuned"])
def test_ten_times_the_layers_take_the_same_memory(here, method):
    assert peak_memory(30, method) < 1.15 * peak_memory(3, method)
