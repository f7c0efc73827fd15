"""`check` foretells what tensor parallelism sends for blocks that are unlike Llama's."""

from pathlib import Path

import pytest

import trainkit
from tests.parallel.test_model_parallel_costs import bytes_written_in_the_passes, long_windows
from tests.ranks import on_ranks

TENSOR = "tensor_parallel_size: 2"


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel does not count writes")
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (
            "norm_position: output, query_norm: true, qk_norm_across_heads: true",
            f"{TENSOR}, use_ckpting: block",
        ),
        ("num_experts: 4, num_experts_per_tok: 3", f"{TENSOR}, use_ckpting: ffn"),
    ],
)
def test_check_foretells_the_bytes_that_reach_the_sockets(project, model, layout):
    keys = [*long_windows(project, 1024), f"model={{{model}}}", f"training={{world_size: 2, {layout}}}"]
    written = on_ranks(2, bytes_written_in_the_passes, project.recipe_file, keys)
    ranks = trainkit.check(project.recipe_file, keys)["ranks"]
    assert written == pytest.approx([sum(each["bytes_sent_per_step"].values()) for each in ranks], rel=0.05)
