"""Text is kept whole, from the file through the tokenizer and back."""

import inspect
import json
from random import Random

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import trainkit
from tests.hf_models import load_oracle, write_model
from tests.support import RUNNING_TEXT, SUBWORDS, Project, sentence_pairs
from trainkit.errors import UserError
from trainkit.formats.opening import open_model
from trainkit.readers.words import NEWLINE

CODE = inspect.getsource(json.decoder) + inspect.getsource(json.encoder)
ON_CODE = (
    *RUNNING_TEXT,
    "extends=lm-tiny",
    "data.valid=",
    "transforms=[sentencepiece]",
    "src_vocab_size=600",
)
LINES = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\n") | st.sampled_from(" ▁\tae"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A translation model and a language model, with the tokenizers that they get by default."""
    project = Project(tmp_path_factory.mktemp("whole"))
    project.train("transforms=[sentencepiece]", "data.valid=", "training.train_steps=1", run="translator")
    # So few steps learn what follows `else:` only if it comes often.
    (project.folder / "train.src").write_text(
        CODE.replace("\n\n", "\n" + "    else:\n        pass\n" * 8), "utf-8"
    )
    project.train(*ON_CODE, "training={train_steps: 60, learning_rate: 0.003, batch_size: 256}", run="coder")
    return {name: open_model(project.folder / name) for name in ("translator", "coder")}


@pytest.mark.parametrize("name", ["translator", "coder"])
@given(LINES)
@example("  mc² 10⁶ CO₂，？ ｟ph1｠ a\u200cb\u00a0é e\u0301 <unk> </s> <0x41>\t\x00\r ")
@example("▁")
@example("a▁ ▁▁b")
def test_the_default_tokenizer_gives_back_any_line(runs, name, line):
    codec = runs[name].description.codec
    pipeline, vocabulary = codec.pipeline(), codec.vocabularies["src"]
    sampled = codec.subwords["src"].sample(line, -1, 0.5, Random(1))
    for pieces in (pipeline.split(line, "src"), sampled):
        assert pipeline._tokenizer.join(vocabulary.tokens_of(vocabulary.ids_of(pieces)), "src") == line


def test_a_model_of_code_keeps_its_indentation_and_runs_in_transformers(runs, tmp_path):
    stored = runs["coder"]
    folder = trainkit.export(stored.name, tmp_path / "out")
    tokenizer, oracle, codec = (
        AutoTokenizer.from_pretrained(folder),
        load_oracle(folder),
        stored.description.codec,
    )
    for text in (CODE, "\tπ = '<s>'  \n\n  \n"):
        ids = tokenizer(text)["input_ids"]
        assert ids == [codec.start_id, *codec.encode_input(text, codec.pipeline())]
        assert tokenizer.decode(ids[1:]) == text
    prompt = tokenizer("    else:\n", return_tensors="pt")["input_ids"]
    with torch.no_grad():
        written = tokenizer.decode(oracle.generate(prompt, max_new_tokens=8)[0, prompt.shape[1] :])
    (ours,) = trainkit.predict(stored.name, [f"    else:{NEWLINE}"], max_length=8, beam_size=1)
    assert ours.replace(NEWLINE, "\n") == written and written.startswith("    ")
    assert trainkit.export(stored.name, tmp_path / "a.gguf", format="gguf").exists()


def test_characters_that_a_model_lacks_are_named_and_never_count_as_right(project, caplog):
    project.train(*SUBWORDS, "training.train_steps=1")
    list(trainkit.predict("run", ["red", "Ø5 red"], max_length=2))
    assert "input: line 2: the model cannot read 5 Ø" in caplog.text
    for stem in ("train", "valid"):
        project.write_pairs(stem, [("red", "Ø")] * 30)
    keys = "model=", "training={train_from: run, reset_optim: all, train_steps: 20, learning_rate: 0.03}"
    with pytest.raises(UserError, match=r"100% of its examples .*: Ø; .*update_vocab"):
        project.train(*keys, run="tuned")
    project.train(*keys, "training.allow_unknown_characters=true", run="tuned")
    assert project.rows("train", "tuned")[-1]["accuracy"] > 90
    assert project.rows("valid", "tuned")[-1]["accuracy"] == pytest.approx(200 / 3)


def test_a_limit_that_nobody_set_drops_next_to_nothing(project, caplog):
    long = [("red " * 600, "rot")]
    keys = "training={batch_size: 1024, train_steps: 1}", "data.valid="
    project.write_pairs("train", sentence_pairs(10, seed=1) + long * 90)
    with pytest.raises(
        UserError, match=r"90\.0% of .* longer than 512 tokens: 600 in the median.*context_length"
    ):
        project.train(*keys)
    caplog.set_level("INFO", "trainkit")
    project.train(*keys, "training.overlong=drop")
    assert "90.0% of its first 100 examples are dropped" in caplog.text
    project.write_pairs("train", sentence_pairs(99, seed=1) + long)
    assert project.train(*keys, run="few").step == 1


def test_clean_keeps_good_pairs_and_counts_by_rule(project):
    good = [
        ("Speed limit", "Geschwindigkeitsbegrenzung"),
        ("the angle α", "der Winkel α"),
        ("I am", "Ich bin"),
        ("Notice of the receipt of goods", "Wareneingangsmeldung"),
        ("A dog is running through the garden.", "一只狗在花园里跑。"),
    ]
    project.write_pairs(
        "train",
        [
            *good,
            ("same", "same"),
            ("no no no", "nein"),
            ("Yes", "Das ist " + "viel zu lang, " * 2 + "und noch viel länger"),
        ],
    )
    counts = trainkit.preview("recipe.yaml", ["transforms=[clean]"])["dropped"]["main"]
    assert counts == {"clean.src_eq_tgt": 1, "clean.same_word": 1, "clean.src_tgt_ratio": 1}


def test_a_vocabulary_of_whole_words_need_not_have_their_characters(tmp_path):
    write_model(tmp_path, "llama")
    tokenizer = Tokenizer(WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "dog": 3}, "<unk>"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(tmp_path)
    codec = open_model(str(tmp_path)).description.codec
    assert not codec.unreadable("dog dog", "src") and "z" in codec.unreadable("dog z", "src")
