"""What an output carries beside its weights, and what it says when it cannot."""

import json
import os
from pathlib import Path

import gguf
import pytest
import transformers

import trainkit
from tests.merging.support import assert_refused, json_of
from tests.support import RUNNING_TEXT
from trainkit.formats.opening import open_model

FROM_SCRATCH = (
    *RUNNING_TEXT,
    "extends=lm-tiny",
    "data.valid=",
    "transforms=[sentencepiece]",
    "src_vocab_size=600",
    "training.train_steps=1",
)
SYSTEM = 'Say "é" \\ {{ no }} %}\nand stop.'


def test_a_repetition_penalty_and_stop_strings_reach_every_output(tuning, caplog):
    tuning.train("inference={repetition_penalty: 1.3, stop_strings: ['###']}")
    tuning.export("hf")
    tuning.export("peft", format="peft")
    trainkit.quantize("run", "small", method="rtn", group_size=16)
    trainkit.merge(["run", "base"], "merged")
    for folder in ("hf", "peft", "small", "merged"):
        config = transformers.GenerationConfig.from_pretrained(folder)
        assert (config.repetition_penalty, config.stop_strings) == (1.3, ["###"]), folder
    tuning.export("out.gguf", format="gguf")
    assert "drops inference.stop_strings" in caplog.text


def test_the_system_prompt_becomes_the_chat_template_s_default(make_tuning):
    tuning = make_tuning("qwen2")
    tuning.train(f"inference={json.dumps({'system_prompt': SYSTEM})}")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    templates = [
        (tuning.export(each, format=each) / "chat_template.jinja").read_text()
        for each in ("hf", "peft", "ctranslate2")
    ]
    fields = gguf.GGUFReader(tuning.export("out.gguf", format="gguf")).fields
    user = {"role": "user", "content": "red"}
    default, other = ([{"role": "system", "content": each}, user] for each in (SYSTEM, "other"))
    for template in (*templates, fields["tokenizer.chat_template"].contents()):
        for given, meant in (([user], default), (other, other)):
            found = tokenizer.apply_chat_template(given, chat_template=template, tokenize=False)
            assert found == tokenizer.apply_chat_template(meant, tokenize=False)
    implied, stated = (
        list(trainkit.predict("hf", ["red"], with_score=True, system_prompt=each)) for each in (None, SYSTEM)
    )
    assert implied == stated


def test_a_merge_keeps_the_system_prompt_under_any_template_or_warns(make_tuning, caplog):
    make_tuning("qwen2").train("inference.system_prompt=Hello")
    for choice, expected in ((None, "system\nHello<|im_end|>"), ("alpaca", "Hello\n\n### Instruction")):
        trainkit.merge(["run", "base"], "out", chat_template=choice, force=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained("out")
        assert expected in tokenizer.apply_chat_template([{"role": "user", "content": "red"}], tokenize=False)
        assert tokenizer.chat_template.count("Hello") == 1
    assert "system_prompt" not in caplog.text
    trainkit.merge(["base", "run"], "other")
    assert "drops inference.system_prompt of run, as it takes the settings of base" in caplog.text


@pytest.mark.parametrize("format", ["hf", "gguf", "ctranslate2"])
def test_a_system_prompt_with_no_template_to_hold_it_is_named(project, caplog, format):
    project.train(*FROM_SCRATCH, "inference.system_prompt=Hello")
    trainkit.export("run", "out", format=format)
    assert "drops inference.system_prompt" in caplog.text


def test_the_line_break_after_a_prompt_is_named_as_such(tuning, caplog):
    tuning.train("chat_template=none")
    caplog.clear()
    tuning.export("out")
    assert "line break after each prompt" in caplog.text and "suffix" not in caplog.text


def test_a_refused_adapter_is_sent_to_hf_if_that_works(project):
    project.train(*FROM_SCRATCH, run="base")
    project.train(*FROM_SCRATCH, "training={train_from: base, reset_optim: all, lora_layers: all-linear}")
    assert_refused("export the model with --format hf", trainkit.export, "run", "out", format="peft")
    assert json_of(trainkit.export("run", "out") / "config.json")["model_type"] == "llama"


def test_a_refused_full_model_is_not_sent_to_hf_if_that_fails(project):
    project.train("training.train_steps=1", "model.position_encoding_type=Rotary")
    assert_refused("export it with --format ctranslate2", trainkit.export, "run", "out", format="peft")


def test_sentencepiece_s_sign_for_a_space_is_a_space_in_an_export(project):
    """A known limit: trainkit spells the character in bytes, which a tokenizer.json cannot."""
    project.train(*FROM_SCRATCH)
    theirs = transformers.AutoTokenizer.from_pretrained(trainkit.export("run", "out"))
    codec = open_model("run").description.codec
    ours = codec.output_vocabulary.ids_of(codec.subwords["src"].split("red dog"))
    assert theirs.encode("red▁dog", add_special_tokens=False) == list(ours)


def test_every_file_follows_the_umask(tuning):
    before = os.umask(0o002)
    try:
        tuning.train()
        for format in ("hf", "peft", "gguf", "ctranslate2"):
            tuning.export(f"out/{format}", format=format)
        trainkit.quantize("run", "out/small", method="rtn", group_size=16)
        trainkit.merge(["run", "base"], "out/merged")
    finally:
        os.umask(before)
    paths = [*Path("out").rglob("*"), *Path("run").glob("step_*/**/*")]
    assert [each for each in paths if each.stat().st_mode & 0o666 != 0o664] == []
