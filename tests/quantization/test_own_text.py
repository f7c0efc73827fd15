from dataclasses import replace
from pathlib import Path

import pytest
import transformers

import trainkit
from tests.merging.support import assert_refused, tensors_of
from tests.objectives.support import sequences_of
from tests.tuning import write_published
from trainkit.api.models import load_model
from trainkit.config.sections.inference import InferenceConfig
from trainkit.evaluation import compare
from trainkit.formats.opening import open_model
from trainkit.quantization.own_text import own_batches


@pytest.mark.parametrize("chat", [False, True])
def test_the_model_writes_as_many_tokens_as_were_asked_for(here, chat):
    write_published(Path("model"))
    stored = open_model("model")
    description = replace(stored.description, inference=InferenceConfig(chat=chat))
    batches = own_batches(load_model(stored, "cpu"), description, 96, 4)
    rows = [inputs.tolist() for batch in batches for _, inputs, _ in sequences_of(batch)]
    assert sum(map(len, rows)) == 96 * 4 and max(map(len, rows)) <= 96 and rows[0] != rows[1]
    text = transformers.AutoTokenizer.from_pretrained("model").decode(rows[0])
    assert text.startswith("<s>[INST] ") == ("[/INST]" in text) == chat


def test_it_calibrates_better_than_rounding_and_alike_each_time(here):
    write_published(Path("model"))
    for output, method in (("rtn", "rtn"), ("one", "gptq"), ("two", "gptq")):
        trainkit.quantize("model", output, method=method, window=64, windows=32)
    original = load_model(stored := open_model("model"), "cpu")
    unseen = own_batches(original, stored.description, 64, 96)[-1:]
    rounded, calibrated = (
        compare(original, load_model(open_model(each), "cpu"), unseen)["divergence"]
        for each in ("rtn", "one")
    )
    assert calibrated < rounded
    assert all(each.equal(tensors_of("two")[name]) for name, each in tensors_of("one").items())


def test_a_translation_model_needs_a_file(here):
    write_published(Path("model"), "m2m_100")
    assert_refused("pass --calibration", trainkit.quantize, "model", "out", method="gptq")
