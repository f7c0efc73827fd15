"""A merge of runs on a published base opens in transformers, and in trainkit with the runs' settings."""

from pathlib import Path

import pytest
import torch
import transformers

import trainkit
from tests.hf_models import load_oracle
from tests.merging.support import assert_close, edit_json, json_of, merge_file, tensors_of
from tests.tuning import IN_FULL, assert_same_logits, our_logits, their_logits
from trainkit.api import merge_layout
from trainkit.errors import UserError
from trainkit.formats.description import codec_settings
from trainkit.formats.opening import open_model

STEP = "training.train_steps=1"
DECODING = "inference={beam_size: 2, length_penalty: wu, ban_unk_token: true}", "training.context_length=48"
CHATS = "chat_template=chatml", "inference.system_prompt=Be brief"
CASES = {
    "plain prompts": ("llama", ["data.main.fields={prompt: prompt, response: response}"]),
    "chats": ("qwen2", [IN_FULL, *CHATS]),
    "translation": ("m2m_100", []),
    "back end": ("llama", [*CHATS, "training.backend=transformers"]),
}


def settings_of(name):
    found = open_model(name).description
    codec = found.codec
    template = codec.tokenizer.chat_template
    own = found.context_length, found.inference.model_dump(), found.reading, found.dropout
    return *own, codec_settings(codec, Path()), codec.fingerprint, template, set(codec.end_ids)


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=[pytest.mark.slow] * (each != "plain prompts")) for each in CASES]
)
def test_it_opens_in_both(make_tuning, case):
    family, keys = CASES[case]
    tuning = make_tuning(family)
    tuning.train(STEP, *DECODING, *keys)
    tuning.train(STEP, *DECODING, *keys, "seed=9", run="other")
    assert trainkit.merge(["run", "other"], "out", weights=[1, 3])["layout"] == "hf"
    kind = transformers.AutoModelForSeq2SeqLM if case == "translation" else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    one, other = (
        load_oracle(tuning.export(f"{each}-hf", run=each)).state_dict() for each in ("run", "other")
    )
    assert_close(model.state_dict(), {name: one[name].lerp(other[name], 0.75) for name in one})
    assert_same_logits(our_logits("out"), their_logits(model))
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    if CHATS[0] in keys:
        text = tokenizer.apply_chat_template([{"role": "user", "content": "dog"}], tokenize=False)
        assert text.count("Be brief") == 1
    trainkit.merge("out", "again")
    assert settings_of("out") == settings_of("again") == settings_of("run")
    assert "trainkit" not in json_of(trainkit.export("out", "exported") / "config.json")
    assert not list(Path().glob(".out*"))


def test_it_predicts_scores_and_trains_on_as_the_run_does(make_tuning):
    tuning = make_tuning()
    tuning.train(STEP, *DECODING)
    trainkit.merge("run", "out")
    ours, theirs = (list(trainkit.predict(each, ["red dog", "small house"])) for each in ("out", "run"))
    assert ours == theirs
    ours, theirs = (trainkit.evaluate(each, "valid.jsonl")["nll"] for each in ("out", "run"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    tuning.train(STEP, "training.train_from=out", run="on")
    trainkit.merge("run", "out", dtype="bf16", force=True)
    assert {each.dtype for each in tensors_of("out").values()} == {torch.bfloat16}
    edit_json("out/generation_config.json", max_new_tokens=3)
    assert open_model("out").description.inference.max_length == 3
    edit_json("out/config.json", trainkit={"format_version": 2})
    with pytest.raises(UserError, match="`trainkit` is damaged"):
        open_model("out")


def test_filters_keep_the_native_names(make_tuning):
    make_tuning().train(IN_FULL, "training={train_steps: 2, save_checkpoint_steps: 1}")
    weight = [{"filter": "linear_query", "value": 1}, {"value": 0}]
    models = [{"model": "run/step_1", "parameters": {"weight": weight}}, {"model": "run/step_2"}]
    merge_file({"merge_method": "linear", "models": models, "parameters": {"weight": 1}})
    merged, last = tensors_of("out"), tensors_of(trainkit.export("run", "last"))
    assert {name.split(".")[-2] for name in last if not last[name].equal(merged[name])} == {"q_proj"}
    trainkit.merge(config="out/merge.yaml", output="again")
    assert_close(tensors_of("again"), merged, 0)


def test_what_transformers_cannot_hold_stays_a_trainkit_folder(make_tuning, monkeypatch, caplog):
    make_tuning().train(STEP)

    def refuse(model, folder, *_, **__):
        (folder / "half.safetensors").touch()
        raise UserError("another tokenization")

    monkeypatch.setattr(merge_layout, "write_hf_model", refuse)
    assert trainkit.merge("run", "out")["layout"] == "trainkit" and "another tokenization" in caplog.text
    assert_same_logits(our_logits("out"), our_logits("run"))
    assert not Path("out/half.safetensors").exists()
