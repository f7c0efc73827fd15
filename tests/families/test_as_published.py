"""What real folders have that tiny ones lack, and what their users then do."""

import json

import peft
import pytest
import torch
import transformers

import trainkit
from tests.backend.support import Tuned
from tests.tuning import our_logits, write_rows
from trainkit.formats.opening import open_model


def test_phi_s_copy_of_its_own_code_does_not_keep_it_from_running_natively(make_tuning, caplog):
    tuning = make_tuning("phi3")
    before, path = our_logits(tuning.base), tuning.base / "config.json"
    remote = {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": remote}))
    assert (
        trainkit.check(tuning.recipe_file)["backend"] == "native" and "remote code is not run" in caplog.text
    )
    assert our_logits(tuning.base).equal(before)
    assert "auto_map" not in (tuning.export("out", "base") / "config.json").read_text()


def test_an_export_s_tokenizer_has_the_languages_of_training(make_tuning):
    tuning = make_tuning("m2m_100")
    swapped = (f"data.{each}={{src_lang: deu_Latn, tgt_lang: eng_Latn}}" for each in ("main", "valid"))
    tuning.train(*swapped, "training.train_steps=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.export("out"))
    assert tokenizer.convert_ids_to_tokens(tokenizer("Hund").input_ids)[0] == "deu_Latn"


def test_an_encoder_decoder_refuses_a_template_and_warns_of_lost_line_breaks(make_tuning, caplog):
    tuning = make_tuning("marian")
    with pytest.raises(trainkit.UserError, match="chat_template: is for language models"):
        tuning.recipe("chat_template=chatml")
    trainkit.check(tuning.recipe_file)
    assert "line breaks" not in caplog.text
    write_rows(tuning.folder / "train.jsonl", [{"prompt": "red dog", "response": "rot\nHund"}])
    trainkit.check(tuning.recipe_file)
    assert "changes the line breaks or spaces of 100% of its targets" in caplog.text


@pytest.mark.slow
def test_an_adapter_on_a_multimodal_model_s_text_model_loads(tmp_path):
    assert type(Tuned(tmp_path, "causal/qwen3_5").model).__name__ == "Qwen3_5ForConditionalGeneration"
    alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(alone, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    ours = open_model(tmp_path / "adapter").weights()
    merged = {
        name: each for name, each in adapted.merge_and_unload().state_dict().items() if "q_proj" in name
    }
    for name, expected in merged.items():
        torch.testing.assert_close(
            ours.read(f"hf.{name.replace('model.', 'model.language_model.')}"), expected
        )
    assert merged
