"""What is particular to Marian, BART and mBART: their framing, their logit bias and their published files."""

import json
from pathlib import Path

import ctranslate2
import pytest
import torch
import transformers

import trainkit
from tests.hf_models import config_of, load_native, load_oracle, write_model
from tests.marks import quick_or_slow, slow
from tests.merging.support import assert_refused, edit_json, json_of, tensors_of
from tests.support import write_lines
from tests.tokenizers import SENTENCES, write_tokenizer
from tests.tuning import IN_FULL, assert_same_logits, our_logits, their_logits, write_published, write_rows
from trainkit.errors import UserError
from trainkit.families.registry import FAMILIES, read_config

MODELS = [("marian", "marian"), ("bart", "bart"), ("mbart", "mbart"), ("mbart", "mbart50")]
LANGUAGES = {"src_lang": "en_XX", "tgt_lang": "de_DE"}
SOURCE, TARGET = ">>deu<< the lazy dog <pad> jumps", "der faule Hund springt"
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def published(family, kind, **config):
    """Writes `model`, and returns its languages and transformers' tokenizer."""
    write_published(
        Path("model"), family, tokenizer=kind, **{"pad_token_id": 1} if kind != "marian" else {}, **config
    )
    languages = LANGUAGES if family == "mbart" else {}
    return languages, transformers.AutoTokenizer.from_pretrained("model", **languages)


def all_but_letters(tokenizer):
    return [[each] for each in range(len(tokenizer)) if not tokenizer.decode(each).strip().isalpha()]


def generated(folder, tokenizer, text, **options):
    ids = load_oracle(Path(folder)).generate(**tokenizer(text, return_tensors="pt"), **options)[0]
    return tokenizer.decode(
        [each for each in ids if each == tokenizer.unk_token_id or each not in tokenizer.all_special_ids]
    )


@pytest.mark.parametrize(("family", "kind"), quick_or_slow(MODELS, MODELS[0], MODELS[2]))
def test_a_step_and_its_exports_are_those_of_transformers(family, kind):
    languages, tokenizer = published(family, kind, **NO_DROPOUT)
    # A random model would only repeat its first input.
    edit_json("model/generation_config.json", bad_words_ids=all_but_letters(tokenizer))
    write_rows(Path("rows.jsonl"), [{"prompt": SOURCE, "response": TARGET}] * 2)
    training = {
        "train_from": "model",
        "model_path": "run",
        "train_steps": 1,
        "batch_size": 2,
        "batch_type": "sents",
    }
    training |= {
        "optim": "sgd",
        "learning_rate": 0.1,
        "decay_method": "none",
        "max_grad_norm": 0,
        "weight_decay": 0,
    }
    recipe = {
        "data": {"main": {"path": "rows.jsonl", **languages}},
        "training": training | {"normalization": "tokens"},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    trainkit.train("recipe.yaml")
    trainkit.export("run", "out")

    model, pair = (
        load_oracle(Path("model")),
        tokenizer([SOURCE] * 2, text_target=[TARGET] * 2, return_tensors="pt"),
    )
    model(**pair).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(load_oracle(Path("out")).state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    assert torch.equal(*(tensors_of(each)["final_logits_bias"] for each in ("model", "out")))

    # The export alone says how to start, and in which language.
    exported = transformers.AutoTokenizer.from_pretrained("out", **languages)
    theirs = generated("out", exported, SOURCE, max_new_tokens=8 + (kind == "mbart50"))
    for name in ("run", "out"):
        options = {"src_lang": "en_XX"} if languages else {}
        assert next(trainkit.predict(name, [SOURCE], max_length=8, **options)).strip() == theirs.strip() != ""

    served = ctranslate2.Translator(str(trainkit.export("run", "served", format="ctranslate2")))
    source, labels = (tokenizer.convert_ids_to_tokens(each[0]) for each in (pair.input_ids, pair.labels))
    logits = model(**pair).logits[0].detach()
    if family == "marian":
        logits[:, tokenizer.pad_token_id] = -torch.inf
    wanted = logits.log_softmax(1).gather(1, pair.labels[0, :, None])[: labels.index("</s>") + 1, 0]
    (found,) = served.score_batch(
        [source], [labels[-1:] * (kind == "mbart") + labels[: labels.index("</s>")]]
    )
    assert found.log_probs == pytest.approx(wanted.tolist(), abs=2e-4)


def test_bart_s_generation_settings_act():
    _, tokenizer = published("bart", "bart")
    rules = {"forced_bos_token_id": 0, "min_length": 7, "max_length": 12, "no_repeat_ngram_size": 2}
    for beams in ({}, {"num_beams": 3, "length_penalty": 2.0}, {"min_length": 12, "num_beams": 3}):
        edit_json("model/generation_config.json", **rules | beams, bad_words_ids=all_but_letters(tokenizer))
        ours = list(trainkit.predict("model", SENTENCES[:2]))
        assert ours == [generated("model", tokenizer, each) for each in SENTENCES[:2]]
    pair = tokenizer(SOURCE, text_target=TARGET, return_tensors="pt")
    row = trainkit.evaluate(
        "model", write_lines(Path("s"), [SOURCE]), write_lines(Path("t"), [TARGET]), metrics=[]
    )
    assert row["nll"] == pytest.approx(load_oracle(Path("model"))(**pair).loss.item(), abs=1e-5)


def test_marian_bans_its_padding_before_the_softmax():
    published("marian", "marian")
    tensors, found = tensors_of("model"), []
    for logit in (-99, 99):
        tensors["final_logits_bias"][0, -1] = logit
        save_as_pickle(tensors)
        found.append(next(trainkit.predict("model", [SOURCE], beam_size=3, max_length=6, with_score=True)))
    assert found[0] == found[1]
    trainkit.export("model", "out")
    settings = json_of("out/generation_config.json")
    assert (
        settings["bad_words_ids"] == [[config_of(Path("out"))["pad_token_id"]]]
        and settings["renormalize_logits"]
    )


def save_as_pickle(tensors):
    Path("model/model.safetensors").unlink(missing_ok=True)
    torch.save(tensors, "model/pytorch_model.bin")


def test_a_folder_as_opus_mt_publishes_it():
    published("marian", "marian")
    model = load_oracle(Path("model"))
    save_as_pickle(model.state_dict())  # With each tied copy, and the sinusoids.
    dead = {"normalize_embedding": False, "static_position_embeddings": True, "classif_dropout": 0.1}
    edit_json("model/config.json", **dead, num_hidden_layers=2, num_beams=4, max_length=512)
    Path("model/generation_config.json").unlink()
    Path("model/tokenizer_config.json").write_text('{"source_lang": "en", "target_lang": "de"}')
    assert_same_logits(our_logits("model"), their_logits(model))
    assert read_config(config_of(Path("model")), "model").notices == ()
    save_as_pickle(model.state_dict() | {"model.decoder.embed_positions.weight": torch.zeros(256, 64)})
    assert_refused("Marian's sinusoids", our_logits, "model")


def test_a_bart_without_its_head_has_no_bias():
    model = write_model(Path("model"), "bart")
    save_as_pickle(model.model.state_dict() | {"encoder.version": torch.ones(1)})
    edit_json("model/config.json", architectures=["BartModel"])
    native = load_native(Path("model"))
    assert not native.generator.bias.any() and torch.equal(native.generator.weight, model.lm_head.weight)


@pytest.mark.parametrize(
    "keys", [slow(IN_FULL), "training.modules_to_save=[lm_head]", slow("training.lora_rank=2")]
)
def test_the_bias_is_neither_trained_nor_decayed_and_grows_by_zeros(make_tuning, keys):
    tuning = make_tuning("marian")
    tuning.train(keys, "added_tokens=['>>new<<']", "training.weight_decay=0.5", "training.train_steps=2")
    before, after = (
        tensors_of(each)["final_logits_bias"] for each in (tuning.base, tuning.export("out", format="hf"))
    )
    assert torch.equal(after, torch.cat([before, torch.zeros(1, 1)], 1))
    if keys != IN_FULL:
        adapted = tuning.in_peft(tuning.export("adapter", format="peft"), rows=tuning.tokens + 1)
        assert_same_logits(our_logits(tuning.run), their_logits(adapted))


@pytest.mark.parametrize("family", ["marian", "bart", "mbart"])
def test_the_three_dropout_rates_are_read_and_layer_drop_is_named(family):
    rates = {"dropout": 0.1, "attention_dropout": 0.2, "activation_dropout": 0.3, "decoder_layerdrop": 0.4}
    read = read_config({"model_type": family, **rates}, "config.json")
    assert (read.dropout, read.attention_dropout, read.activation_dropout) == (0.1, 0.2, 0.3)
    assert [each.split()[0] for each in read.notices] == ["decoder_layerdrop"]


@pytest.mark.parametrize("keys", [{"share_encoder_decoder_embeddings": False}, {"decoder_vocab_size": 7}])
def test_a_vocabulary_for_each_side_is_refused_by_its_key(keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        read_config({"model_type": "marian", **FAMILIES["marian"].tiny, **keys}, "config.json")


@pytest.mark.slow
def test_a_model_from_scratch_is_exported_with_the_special_tokens_of_its_training(project):
    write_tokenizer(Path("tokenizer"), "bart")
    shape = read_config({"model_type": "bart", **FAMILIES["bart"].tiny}, "config.json").architecture
    model = shape.model_dump(exclude_defaults=True)
    tokenizer = f"transforms_configs={{huggingface_tokenize: {{path: {Path('tokenizer').absolute()}}}}}"
    keys = ["transforms=[huggingface_tokenize]", tokenizer, "share_vocab=true", f"model={json.dumps(model)}"]
    project.train(*keys, "training.train_steps=1")
    exported = transformers.AutoTokenizer.from_pretrained(trainkit.export(project.run, "out"))
    assert exported("dog").input_ids == [*exported.encode("dog", add_special_tokens=False), 2]
    assert json_of("out/config.json")["model_type"] == "bart"


def test_a_published_model_takes_a_prefix_that_trainkit_never_trained(make_tuning):
    base, keys = make_tuning("marian").base, {"max_length": 4, "with_score": True}
    prefixed, joined, plain = (
        list(trainkit.predict(base, [line], **keys, **prefix))
        for line, prefix in (("dog", {"src_prefix": "red"}), ("red dog", {}), ("dog", {}))
    )
    assert prefixed == joined != plain
    for name, line in (("bare", "dog"), ("joined", "red dog")):
        (base / name).write_text(line)
    prefixed, joined = (
        trainkit.evaluate(base, base / name, base / "bare", metrics=[], **prefix)["nll"]
        for name, prefix in (("bare", {"src_prefix": "red"}), ("joined", {}))
    )
    assert prefixed == joined
