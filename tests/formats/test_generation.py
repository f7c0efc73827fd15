import json

import pytest
import torch
from transformers import GenerationConfig

from tests.hf_models import config_of, load_native, load_oracle, write_model
from trainkit.config.sections.inference import InferenceConfig
from trainkit.errors import UserError
from trainkit.formats.hf.generation import generation_config, read_generation
from trainkit.generation.generator import Generator
from trainkit.generation.request import Request, SamplingParams

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
TRANSLATION = {"decoder_start_token_id": 2, "num_beams": 5, "max_length": 200, "early_stopping": True}


def read(folder, raw, family="llama"):
    (folder / "generation_config.json").write_text(json.dumps(raw))
    return read_generation(folder, {"model_type": family})


@pytest.mark.parametrize(
    ("raw", "inference", "ignored"),
    [
        ({}, {}, ()),
        ({"temperature": 0.6, "min_p": 0.1, "max_length": 4096, "length_penalty": 2}, {}, ()),
        (SAMPLING, {"temperature": 0.6, "top_k": 50, "top_p": 0.9}, ()),
        ({"do_sample": True, "top_k": 0, "min_p": 0.1, "num_beams": 2}, {"min_p": 0.1}, ("num_beams",)),
        ({"num_beams": 4, "length_penalty": 0.6}, {"beam_size": 4, "alpha": 0.6}, ()),
        ({"num_beams": 4, "length_penalty": -1}, {"beam_size": 4}, ("length_penalty",)),
        ({"max_new_tokens": 9, "no_repeat_ngram_size": 3}, {"max_length": 9, "block_ngram_repeat": 3}, ()),
        ({"repetition_penalty": 1.1, "min_length": 5}, {"repetition_penalty": 1.1}, ("min_length",)),
        ({"repetition_penalty": 1.0, "suppress_tokens": [], "forced_eos_token_id": 0}, {}, ()),
    ],
)
def test_settings_are_translated_or_named(tmp_path, raw, inference, ignored):
    generation = read(tmp_path, raw)
    assert (generation.inference, generation.ignored) == ({"beam_size": 1} | inference, ignored)
    assert (InferenceConfig(**generation.inference).strategy == "sample") == raw.get("do_sample", False)
    assert generation.raw == raw


def test_end_tokens_come_from_the_file_and_then_from_the_config(tmp_path):
    assert read_generation(tmp_path, {"model_type": "qwen2"}).end_ids == ()
    assert read(tmp_path, {"eos_token_id": [7, 0, 7]}).end_ids == (7, 0)
    assert read(tmp_path, {}, "gpt2").end_ids == (50256,)


def test_an_old_config_holds_the_settings_itself(tmp_path):
    generation = read_generation(tmp_path, {"model_type": "m2m_100", "forced_bos_token_id": 9, **TRANSLATION})
    assert generation.inference == {"beam_size": 5, "max_length": 199, "max_length_ratio": 0}
    assert (generation.decoder_start_id, generation.forced_first_id, generation.end_ids) == (2, 9, (2,))
    assert generation.raw.items() >= TRANSLATION.items()


def test_a_translation_is_the_one_that_transformers_generates(tmp_path):
    write_model(tmp_path, "m2m_100")
    raw = {"decoder_start_token_id": 2, "eos_token_id": 2, "pad_token_id": 1, "num_beams": 3, "max_length": 9}
    read(tmp_path, raw | {"no_repeat_ngram_size": 2})
    inference = InferenceConfig(**read_generation(tmp_path, config_of(tmp_path)).inference)
    params = SamplingParams.from_config(inference, end_ids=(2,), max_length=inference.max_length)
    request = Request([2], [5, 17, 40, 2], params)
    [ours] = Generator(load_native(tmp_path)).generate([request])
    assert [2, *ours.tokens] == load_oracle(tmp_path).generate(torch.tensor([request.source]))[0].tolist()


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ([], "must hold a JSON object"),
        ({"num_beams": "4"}, "num_beams is"),
        ({"num_beams": 0}, "num_beams: "),
        ({"do_sample": True, "top_p": 3}, "top_p: "),
        ({"eos_token_id": "</s>"}, "eos_token_id is"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, raw, message):
    with pytest.raises(UserError, match=f"generation_config.json: {message}"):
        read(tmp_path, raw)


@pytest.mark.parametrize(("raw", "family"), [(SAMPLING, "llama"), (TRANSLATION, "m2m_100"), ({}, "gpt2")])
@pytest.mark.parametrize(
    "choices",
    [
        {},
        {"beam_size": 1},
        {"beam_size": 3, "alpha": 0.5, "n_best": 2},
        {"temperature": 0.8},
        {"temperature": 0},
        {"max_length": 250, "min_length": 2, "block_ngram_repeat": 3},
    ],
)
def test_an_export_is_valid_and_decodes_as_the_recipe_says(tmp_path, raw, family, choices):
    def meaning(inference):
        own = {"greedy": (), "beam": ("beam_size", "alpha"), "sample": ("temperature", "top_k", "top_p")}
        keys = {"n_best", "max_length", "min_length", "block_ngram_repeat", *own[inference.strategy]}
        return inference.strategy, inference.model_dump(include=keys)

    before = InferenceConfig(**read(tmp_path, raw, family).inference)
    merged = InferenceConfig(**before.defaults_under(choices) | choices)
    for inference in (merged, InferenceConfig(**choices)):
        exported = generation_config(raw, inference, [2, 7])
        after = read(tmp_path, exported, family)
        GenerationConfig.from_pretrained(tmp_path).validate(strict=True)
        assert (meaning(InferenceConfig(**after.inference)), after.end_ids) == (meaning(merged), (2, 7))
        assert choices or exported == raw | {"eos_token_id": [2, 7]}
