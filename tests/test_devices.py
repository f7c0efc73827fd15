"""What only a real GPU shows. `scripts/check-gpu` runs it, and compares the GPU's results with the CPU's."""

import pytest
import torch

from trainkit.parallel.step_runner import StepRunner


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("keys", ["dropout: 0.1", "compute_dtype: bf16, attention_dropout: 0"])
def test_on_a_gpu_the_passes_never_wait_for_it(project, monkeypatch, keys):
    run = StepRunner._run

    def without_waiting(*given):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run(*given)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(StepRunner, "_run", without_waiting)
    assert project.train("training.device=cuda", f"training={{{keys}}}").step == 6
