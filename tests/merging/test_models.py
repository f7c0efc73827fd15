"""Every kind of model as an input: families, ties, vocabularies, adapters and runs."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import trainkit
from tests.hf_models import FAMILIES, load_oracle, mostly_slow, write_model
from tests.merging.support import (
    assert_close,
    assert_refused,
    edit_json,
    edit_tensors,
    json_of,
    merge_file,
    tensors_of,
    write_models,
)
from tests.support import write_lines
from tests.tokenizers import CHATML
from tests.tuning import QLORA, assert_same_logits, our_logits, their_logits, write_published
from trainkit.formats.opening import open_model
from trainkit.merging.plan import NAMED_TEMPLATES

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def weights_of(name):
    weights = open_model(name).weights()
    return {each: weights.read(each) for each in weights.meta_tensors}


def mean_of(*states):
    return {name: sum(each[name] for each in states) / len(states) for name in states[0]}


def write_words(name, words, seed):
    """A Llama whose tokens are these words. Returns its embeddings and its head, by token."""
    import tokenizers

    tokens = ["<unk>", "<s>", "</s>", *words]
    table = tokenizers.models.WordLevel({token: place for place, token in enumerate(tokens)}, "<unk>")
    splitter = tokenizers.Tokenizer(table)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="</s>").save_pretrained(name)
    write_model(Path(name), "llama", len(tokens), seed=seed)
    return rows_by_token(name)


def rows_by_token(name):
    ids, tensors = transformers.AutoTokenizer.from_pretrained(name).get_vocab(), tensors_of(name)
    return {token: torch.cat([tensors[EMBEDDINGS][at], tensors[HEAD][at]]) for token, at in ids.items()}


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "llama", "m2m_100", "granitemoe"))
def test_the_mean_of_each_family_loads_in_transformers_and_here(here, family):
    write_models("a", "b", family=family, shard_size="100KB")
    trainkit.merge(["a", "b"], "out")
    oracle = load_oracle(Path("out"))
    assert_close(oracle.state_dict(), mean_of(*(load_oracle(Path(each)).state_dict() for each in "ab")))
    assert_same_logits(our_logits("out"), their_logits(oracle))
    tokenizer = "target.spm" if family == "marian" else "tokenizer.json"
    assert Path("out", tokenizer).read_bytes() == Path("a", tokenizer).read_bytes()


def write_stranger(name, seed, kind="persimmon", **keys):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, **shape | keys)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(name)
    return model


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("phimoe", {"num_local_experts": 2, "num_key_value_heads": 2}), ("bert", {})],
)
def test_families_that_cannot_be_trained_merge_and_stack(here, kind, keys):
    one, other = (write_stranger(name, seed, kind, **keys) for seed, name in enumerate("ab"))
    trainkit.merge(["a", "b"], "out")
    assert_close(load_oracle(Path("out")).state_dict(), mean_of(one.state_dict(), other.state_dict()))
    merge_file(
        "merge_method: passthrough\nslices: [&s {sources: [{model: a, layer_range: [0, 2]}]}, *s]", "deep"
    )
    assert load_oracle(Path("deep")).config.num_hidden_layers == 4


def test_another_family_s_adapter_is_folded_by_name_and_its_settings_are_compared(here):
    keys = {"target_modules": ["dense", "query_key_value"], "modules_to_save": ["final_layernorm"]}
    config = peft.LoraConfig(r=4, lora_alpha=6, use_rslora=True, alpha_pattern={"dense": 3}, **keys)
    model = peft.get_peft_model(write_stranger("base", 0), config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.detach().normal_(std=0.2)
    model.save_pretrained("adapter")
    trainkit.merge(["base+adapter"], "out", method="passthrough")
    assert_same_logits(their_logits(load_oracle(Path("out"))), their_logits(model.eval()))
    shutil.rmtree("out")
    write_stranger("wide", 1, hidden_size=48)
    assert_refused("matches no module of", trainkit.merge, ["wide+adapter"], "out")
    write_stranger("turned", 1, rope_theta=500)
    assert_refused("rope_theta is 10000.* and 500", trainkit.merge, ["base", "turned"], "out")


def test_pickled_weights_and_ones_saved_without_a_head_merge(here):
    write_models("a", "b", family="gpt2")
    states = [load_oracle(Path(each)).state_dict() for each in "ab"]
    torch.save(states[0], "a/pytorch_model.bin")
    torch.save(
        {name.removeprefix("transformer."): each for name, each in tensors_of("b").items()},
        "b/pytorch_model.bin",
    )
    for name in "ab":
        Path(name, "model.safetensors").unlink()
    trainkit.merge(["b", "a"], "out")
    assert HEAD not in tensors_of("out")
    assert_close(load_oracle(Path("out")).state_dict(), mean_of(*states))


@pytest.mark.parametrize("order", [["tied", "untied"], ["untied", "tied"]])
def test_tied_with_untied_is_untied(here, order):
    write_models("tied", tie_word_embeddings=True)
    write_models("untied")
    trainkit.merge(order, "out")
    assert json_of("out/config.json")["tie_word_embeddings"] is False
    states = (load_oracle(Path(each)).state_dict() for each in order)
    assert_close(load_oracle(Path("out")).state_dict(), mean_of(*states))


def test_another_rotary_base_is_refused_by_name(models, caplog):
    write_models("turned", num_hidden_layers=3, rope_theta=5e5)
    assert_refused("rotary_theta is 10000.* and 500000", trainkit.merge, ["a", "turned"], "out")
    trainkit.merge(["turned", "a"], "out", allow_mismatch=True)
    assert "rotary_theta" in caplog.text
    assert open_model("out").description.architecture.decoder.rope_config.rotary_theta == 5e5


def test_different_vocabularies_are_refused_or_aligned_by_token(here):
    base = write_words("base", ["red", "dog", "cat"], 0)
    a = write_words("a", ["dog", "red", "new", "both"], 1)
    b = write_words("b", ["both", "cat", "dog"], 2)
    c = write_words("c", ["dog"], 3)
    assert_refused(
        "'red' has the id 3 in base, but is 4 in a; to align", trainkit.merge, ["base", "a"], "out"
    )
    trainkit.merge(["a", "b", "c"], "out", method="task_arithmetic", base="base", tokenizer="union")
    expected = {
        "dog": a["dog"] + b["dog"] + c["dog"] - 2 * base["dog"],
        "red": a["red"],
        "cat": b["cat"],
        "new": a["new"],
        "both": (a["both"] + b["both"]) / 2,
    }
    out = rows_by_token("out")
    assert out.keys() == {*base, *expected}
    assert_close({token: out[token] for token in expected}, expected)
    assert load_oracle(Path("out")).config.vocab_size == 8
    assert open_model("out").description.codec.tokenizer.encode("both red") == [7, 3]


def test_single_tokens_are_lent_zeroed_and_padded(here):
    a, b = write_words("a", ["red", "dog", "cat"], 1), write_words("b", ["dog", "cat", "gone"], 2)
    merge_file("""
merge_method: linear
models: [{model: b}, {model: a}]
parameters: {weight: 1}
tokenizer:
  source: a
  pad_to_multiple_of: 16
  tokens:
    red: {source: {kind: zero}}
    dog: {source: b, force: true}
    cat: {source: b}
    fresh: {source: {kind: model_token, model: a, token_id: 3}}
""")
    expected = {"red": a["red"] / 2, "dog": b["dog"], "cat": (a["cat"] + b["cat"]) / 2, "fresh": a["red"]}
    out, table = rows_by_token("out"), tensors_of("out")[EMBEDDINGS]
    assert_close({token: each for token, each in out.items() if token[0] != "<"}, expected)
    assert len(table) == 16 and table[7].equal(table[15]) and table[7].any()


def test_end_tokens_a_template_and_added_tokens_survive_training_merging_and_export(make_tuning):
    tuning = make_tuning("qwen2")
    ends = [tuning.tokens - 1, tuning.tokens - 3]
    shutil.copytree("base", "plain")
    Path("plain/chat_template.jinja").unlink()
    edit_json("base/generation_config.json", eos_token_id=ends)
    tuning.train("added_tokens=[<tool>]")
    trainkit.merge(["plain", "run"], "hf")
    trainkit.merge(["run"], "own", method="task_arithmetic", weights=[0.5])
    trainkit.export("own", "exported")
    for folder in map(Path, ("hf", "exported")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.chat_template, tokenizer.encode("<tool>")) == (CHATML, [tuning.tokens])
        assert load_oracle(folder).generation_config.eos_token_id == ends
    assert tensors_of("hf")[EMBEDDINGS][-1].equal(weights_of("run")["decoder.embeddings.weight"][-1])


RENDERED = {
    "alpaca": "S\n\n### Instruction:\nQ\n\n### Response:\nA</s>\n\n### Instruction:\nR\n\n### Response:\n",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    "A<|im_end|>\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n",
    "exaone": "[|system|]S[|endofturn|]\n[|user|]Q\n[|assistant|]A[|endofturn|]\n[|user|]R\n[|assistant|]",
    "llama3": "".join(
        f"<|start_header_id|>{role}<|end_header_id|>\n\n{text and text + '<|eot_id|>'}"
        for role, text in (
            ("system", "S"),
            ("user", "Q"),
            ("assistant", "A"),
            ("user", "R"),
            ("assistant", ""),
        )
    ),
    "mistral": " [INST] S\n\nQ [/INST] A</s> [INST] R [/INST]",
    "{{ messages | length }}": "4",
}


@pytest.mark.parametrize("name", RENDERED)
def test_a_chosen_chat_template_renders_in_transformers(models, name):
    assert NAMED_TEMPLATES.keys() < RENDERED.keys()
    trainkit.merge(["a", "b"], "out", chat_template=name)
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, "SQAR", strict=True)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert text.removeprefix("<s>") == RENDERED[name]


def test_auto_takes_the_commonest_template(models):
    for name in "ab":
        Path(name, "chat_template.jinja").write_text("{{ 1 }}")
    for choice, is_theirs in ((None, False), ("auto", True)):
        trainkit.merge(["base", "a", "b"], "out", chat_template=choice, force=True)
        assert (Path("out/chat_template.jinja").read_text() == "{{ 1 }}") == is_theirs


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1]])
def test_adapters_of_different_rank_give_the_weighted_sum_of_their_full_deltas(tuning, weights):
    names = ["two", "five"][: len(weights)]
    folded = [
        tuning.peft_adapter(name, r=rank).merge_and_unload().state_dict()
        for name, rank in zip(names, (2, 5), strict=False)
    ]
    trainkit.merge(names, "out", method="task_arithmetic", weights=weights)
    expected = {
        name: each + sum(weight * (own[name] - each) for weight, own in zip(weights, folded, strict=True))
        for name, each in tensors_of("base").items()
    }
    assert_close(tensors_of("out"), expected)


def test_qlora_adapters_merge_over_the_base_as_it_was_quantized(tuning, caplog):
    tuning.train(QLORA)
    tuning.train(QLORA, "seed=8", run="other")
    trainkit.merge(["run", "other"], "out", method="task_arithmetic", weights=[1, 0])
    assert_same_logits(our_logits("out"), our_logits("run"))
    trainkit.merge(["run", "other"], "null", method="task_arithmetic", weights=[1e-9, 0])
    name = "decoder.layers.0.mlp.up_proj.weight"
    assert (weights_of("null")[name] - weights_of("base")[name]).abs().max() > 0.01
    trainkit.merge(["run"], "named", method="task_arithmetic", base="base")
    assert "includes that error" in caplog.text
    tuning.train(run="plain")
    shutil.rmtree("out")
    assert_refused("quantize theirs differently", trainkit.merge, ["run", "plain"], "out", method="ties")


def test_runs_merge_into_a_model_that_predicts_and_trains_on(project):
    project.train("training.save_checkpoint_steps=2")
    report = trainkit.merge("run", "out", last=2, weights=[1, 3])
    early, late = (project.tensors(step, part="model") for step in (4, 6))
    assert report["layout"] == "trainkit"
    assert_close(tensors_of("out"), {name: early[name].lerp(late[name], 0.75) for name in late})
    assert len(list(trainkit.predict("out", ["red dog"]))) == 1
    project.train("training.train_from=out", run="on")
    shutil.rmtree("out")
    assert_refused("has 3 checkpoint.*2, 4, 6", trainkit.merge, "run", "out", last=4)
    assert_refused("needs a language model", trainkit.merge, "run", "out", chat_template="chatml")
    write_published(Path("published"))
    assert_refused("cannot be merged with Hugging Face", trainkit.merge, ["run", "published"], "out")


def test_runs_with_other_words_and_ties_are_aligned_on_each_side(project):
    project.train("model.share_decoder_embeddings=true", "training.train_steps=1")
    write_lines(Path("train.tgt"), [f"neu {line}" for line in project.lines("train.tgt")])
    project.train("training.train_steps=1", run="other")
    assert_refused("has the id", trainkit.merge, ["run", "other"], "out")
    trainkit.merge(["run", "other"], "out", tokenizer="union")

    def row(model, token):
        own, index = weights_of(model), open_model(model).description.codec.vocabularies["tgt"][token]
        return own.get("generator.weight", own["decoder.embeddings.weight"])[index]

    assert_close(row("out", "Hund"), (row("run", "Hund") + row("other", "Hund")) / 2)
    assert_close(row("out", "neu"), row("other", "neu"))
    assert len(list(trainkit.predict("out", ["red dog"]))) == 1


def test_a_run_s_layers_can_be_stacked(project):
    project.train("training.train_steps=1")
    layer = {"sources": [{"model": "run", "layer_range": [0, 1]}]}
    modules = {"encoder": {"models": [{"model": "run"}]}, "decoder": {"slices": [layer] * 3}}
    merge_file(json.dumps({"merge_method": "passthrough", "modules": modules}))
    assert [each.layers for each in open_model("out").description.architecture.stacks.values()] == [1, 3]
    assert len(list(trainkit.predict("out", ["red dog"]))) == 1


def test_integer_tensors_are_copied_if_they_agree(models):
    for name in "ab":
        edit_tensors(name, flag=torch.tensor([True]), places=torch.arange(5))
    trainkit.merge(["a", "b"], "kept", weights=[1, 2], dtype="bf16")
    assert tensors_of("kept")["places"].equal(torch.arange(5))
    edit_tensors("b", places=torch.arange(5) + 1)
    assert_refused("places holds integers", trainkit.merge, ["a", "b"], "out")
