"""Telling model types, beside a plain transformers loop. `scripts/sweep-types` does the same for all."""

import pytest

from tests.backend.support import trial
from tests.marks import slow

PATHS = {
    "seq2seq/t5": "fused head, padded, plain",
    "causal/qwen3_5": "fused head, padded, positions",
    "causal/qwen3_next": "fused head, padded, positions",
    "causal/gemma4": "fused head, packed, padded",
    "causal/gpt_oss": "fused head, packed, padded",
    "causal/deepseek_v3": "fused head, packed, padded",
    "causal/falcon_h1": "fused head, padded, positions",
    "causal/bert": "fused head, packed, padded",
    "causal/roberta": "fused head",
    "seq2seq/pegasus": "fused head, padded, plain",
}
QUICK = ("causal/qwen3_5",)


@pytest.mark.parametrize("name", [each if each in QUICK else slow(each) for each in PATHS])
def test_a_step_its_export_and_beams_match_transformers(name, tmp_path):
    outcome = trial(name, tmp_path)
    assert outcome.verdict == "matches", outcome.detail
    assert outcome.detail.startswith(PATHS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal/gpt2", "seq2seq/t5", "causal/gemma4", "causal/falcon"])
def test_an_adapter_gives_the_same_merged_and_in_peft(name, tmp_path):
    outcome = trial(name, tmp_path, lora=True)
    assert outcome.verdict == "matches", outcome.detail
