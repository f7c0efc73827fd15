"""Models come in and go out whole."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import trainkit
from tests.hf_models import load_oracle
from tests.merging.support import edit_json, edit_tensors, json_of, merge_file, tensors_of
from tests.support import RUNNING_TEXT
from tests.tokenizers import SENTENCES, write_tokenizer
from tests.tuning import assert_same_logits, our_logits, their_logits, write_published
from trainkit.errors import UserError
from trainkit.merging.hf_config import renumber


def test_an_adapter_over_resized_tables_gives_pefts_logits(tuning):
    theirs = tuning.peft_adapter(rows=tuning.tokens + 2, modules_to_save=["embed_tokens", "lm_head"])
    assert_same_logits(our_logits("theirs"), their_logits(theirs))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"r": 8}, "has the rank 4, not 8"),
        ({"target_modules": ["q_proj"]}, "v_proj, which target_modules leaves out"),
        ({"target_modules": ["q_proj", "v_proj", "up_proj"]}, "lacks an adapter for .*up_proj"),
        ({"layers_to_transform": [0]}, r"layers\.1.* leaves out"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head"),
    ],
)
def test_an_adapters_tensors_and_its_config_must_agree(tuning, change, fault):
    tuning.peft_adapter(target_modules=["q_proj", "v_proj"])
    edit_json("theirs/adapter_config.json", **change)
    with pytest.raises(UserError, match=fault):
        our_logits("theirs")


def test_a_tokenizers_settings_roles_and_side_files_survive(tuning):
    settings = {"model_input_names": ["input_ids"], "processor_class": "Own", "own_setting": 3}
    edit_json("base/tokenizer_config.json", **settings, extra_special_tokens={"start_token": "<|im_start|>"})
    Path("base/preprocessor_config.json").write_text("{}")
    tuning.train("training={lora_layers: [], train_steps: 1}")
    trainkit.export("run", "whole")
    trainkit.quantize("run", "small", method="rtn", group_size=16)
    for folder in ("whole", "small"):
        assert json_of(f"{folder}/tokenizer_config.json").items() >= settings.items()
        assert AutoTokenizer.from_pretrained(folder).start_token == "<|im_start|>"
        assert Path(folder, "preprocessor_config.json").exists()


def test_an_export_has_the_positions_that_were_trained(project):
    write_tokenizer(project.folder / "tokens", "bytes")
    keys = (
        "extends=lm-tiny",
        "transforms=[huggingface_tokenize]",
        "transforms_configs.huggingface_tokenize.path=tokens",
    )
    project.train(
        *RUNNING_TEXT,
        *keys,
        "data.valid=",
        "training={context_length: 4096, batch_size: 4096, train_steps: 1}",
    )
    assert json_of(trainkit.export("run", "out") / "config.json")["max_position_embeddings"] == 4096


@pytest.mark.parametrize(
    ("config", "numbers", "expected"),
    [
        ({"sliding_window_pattern": 3}, [2, 0], {"layer_types": ["full_attention", "sliding_attention"]}),
        ({"model_type": "gemma2"}, [1], {"layer_types": ["full_attention"]}),
        ({"first_k_dense_replace": 3}, [2, 3, 4], {"first_k_dense_replace": 1}),
        ({"mlp_only_layers": [0, 3]}, [2, 3, 3], {"mlp_only_layers": [1, 2]}),
        ({"decoder_sparse_step": 2}, [2, 3], {}),
        ({"first_k_dense_replace": 3}, [4, 0], None),
        ({"decoder_sparse_step": 2}, [1, 2], None),
        ({"scale_attn_by_inverse_layer_idx": True}, [1], None),
    ],
)
def test_a_sliced_layer_keeps_its_kind_or_is_refused(config, numbers, expected):
    section, origins = dict(config), [(config, each) for each in numbers]
    if expected is None:
        with pytest.raises(UserError, match=f"since {next(iter(config))} depends on the layer index"):
            renumber(section, origins, 6)
    else:
        renumber(section, origins, 6)
        assert section == config | expected


def test_a_merge_file_may_keep_anchors_under_spare_keys_but_no_other(tuning):
    recipe = "a: &model base\na: {b: &half 0.5}\nmerge_method: passthrough\n"
    recipe += "models: [{model: *model, parameters: {scale: *half}}]\n"
    merge_file(recipe)
    assert tensors_of("out")["model.norm.weight"].equal(tensors_of("base")["model.norm.weight"] / 2)
    with pytest.raises(UserError, match="dtpye: unknown key"):
        merge_file(recipe + "dtpye: float16", "other")


def test_spare_rows_stay_and_are_merged(make_tuning):
    make_tuning(spare_rows=5)
    write_published(Path("other"), spare_rows=5, seed=1)
    trainkit.merge(["base", "other"], "out", tokenizer="union")
    one, other, merged = (tensors_of(each)["model.embed_tokens.weight"] for each in ("base", "other", "out"))
    torch.testing.assert_close(merged, (one + other) / 2)


def test_under_a_union_the_bases_text_splits_as_before(tuning):
    write_published(Path("other"), tokenizer="bytes", seed=1)
    trainkit.merge(["base", "other"], "out", tokenizer="union")
    base, other, merged = map(AutoTokenizer.from_pretrained, ("base", "other", "out"))
    assert merged(SENTENCES)["input_ids"] == base(SENTENCES)["input_ids"]
    assert merged.get_vocab().keys() == base.get_vocab().keys() | other.get_vocab().keys()
    assert merged.get_vocab().items() >= base.get_vocab().items()
    assert merged.tokenize("<|im_end|>") == ["<|im_end|>"]


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_an_extracted_adapter_keeps_changed_biases(make_tuning, family):
    tuning = make_tuning(family)
    write_published(Path("tuned"), family)
    tensors = tensors_of("tuned")
    changed = [name for name in tensors if "attn" in name]
    edit_tensors("tuned", **{name: tensors[name] + 0.05 for name in changed})
    trainkit.merge(["tuned"], "out", base="base", extract_lora=2)
    expected = their_logits(load_oracle(Path("tuned")))
    assert_same_logits(their_logits(tuning.in_peft("out")), expected)
    assert_same_logits(our_logits("out"), expected)
