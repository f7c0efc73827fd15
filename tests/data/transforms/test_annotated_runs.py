"""Marker tokens and lists of pairs in vocabularies, runs and saved models."""

import json
import shutil
import subprocess
import sys
from random import Random

import pytest

import trainkit
from tests.data.transforms.support import BPE, ONMT, write_codes
from tests.eole_folders import edit_json, write_eole_run
from tests.ranks import train_on
from tests.support import LANGUAGE_MODEL, SUBWORDS, WORDS, sentence_pairs, write_lines
from tests.tuning import write_published
from trainkit.errors import UserError
from trainkit.formats.opening import open_model
from trainkit.readers.words import NEWLINE

FILES = (
    "transforms_configs={terminology: {termbase_path: terms.tsv}, fuzzymatch: {tm_path: memory.tsv},"
    " inlinetags: {tags_dictionary_path: terms.tsv, max_tags: 2}}"
)
ALL = (
    FILES,
    "transforms=[fuzzymatch, terminology, inlinetags, docify, bart]",
    "transforms_configs.bart.mask_ratio=0.1",
    "share_vocab=true",
)
TERM = ["｟src_term_start｠", "｟tgt_term_start｠", "｟tgt_term_end｠"]
HF = ("transforms=[huggingface_tokenize]", "transforms_configs.huggingface_tokenize.path=base")


@pytest.fixture
def listed(project):
    write_lines(project.folder / "terms.tsv", [f"{word}\t{WORDS[word]}" for word in ("dog", "cat", "house")])
    write_lines(project.folder / "memory.tsv", map("\t".join, sentence_pairs(50, seed=1)))
    return project


def with_all(tokenizer):
    return tokenizer.replace("[", "[fuzzymatch, terminology, inlinetags, ").replace("]", ", docify]")


@pytest.mark.parametrize(
    "keys",
    [
        (
            "transforms=[sentencepiece]",
            "src_vocab_size=300",
            "transforms_configs.sentencepiece.byte_fallback=true",
        ),
        BPE,
        ONMT,
        ("transforms=[characters]",),
        pytest.param(HF, marks=pytest.mark.slow),
    ],
    ids=lambda keys: keys[0],
)
def test_each_marker_is_one_known_token_and_tags_come_back_as_they_were(listed, keys):
    write_codes(listed)
    if keys == HF:
        write_published(listed.folder / "base")
    with listed.stream(FILES, *keys, with_all(keys[0]), "share_vocab=true") as (_, codec):
        own = codec.pipeline(listed.recipe(FILES, *keys, with_all(keys[0])).transforms)
    text = f"｟ph_3_std｠ red ｟ph_1_beg｠ dog ｟ph_1_end｠{NEWLINE}"
    text += "cat ｟ph_2_beg｠ dog ｟ph_2_end｠" if keys == BPE else "cat｟ph_2_beg｠dog｟ph_2_end｠ cat"
    tokens = own.apply({"src": f"small dog{NEWLINE}red", "tgt": text}).tokens
    vocabulary = codec.output_vocabulary
    assert [each for each in tokens["src"] if each in (*TERM, "｟fuzzy｠")][:4] == [*TERM, "｟fuzzy｠"]
    assert all(each in vocabulary for side in tokens.values() for each in side)
    assert sum(each.startswith("｟ph_") for each in tokens["tgt"]) == 5
    assert codec.decode_output(vocabulary.ids_of(tokens["tgt"]), own) == text
    barred = set(vocabulary.tokens_of(codec.unwritable_ids()))
    assert barred >= {*TERM, "｟fuzzy｠"} and not any("ph_" in each for each in barred)
    assert codec.unreadable(f"dog {TERM[0]}", "src") == []


def test_a_preview_shows_the_markers_and_the_vocabulary_has_the_translations(listed):
    keys = FILES, "transforms=[terminology]", "transforms_configs.terminology.term_corpus_ratio=1"
    listed.write_pairs("train", [("red dog", "rot Hund")])
    (example,) = trainkit.preview(listed.recipe_file, keys)["examples"]
    assert example["source"] == ["red", TERM[0], "dog", TERM[1], "Hund", TERM[2]]


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_and_knows_its_files_by_their_content(listed, caplog):
    keys = *ALL, "training.valid_steps=2"
    listed.train(*keys)
    listed.train(*keys, "training.train_steps=2", run="resumed")
    shutil.copy(listed.folder / "memory.tsv", listed.folder / "moved.tsv")
    listed.train(*keys, "transforms_configs.fuzzymatch.tm_path=moved.tsv", run="resumed")
    listed.assert_same_run("run", "resumed")
    assert "batches changed" not in caplog.text
    write_lines(listed.folder / "memory.tsv", ["red dog\trot Hund"])
    listed.train(*keys, "training.train_steps=7")
    assert "batches changed" in caplog.text and "best score is reset" in caplog.text


@pytest.mark.slow
def test_two_ranks_train_as_one_does(listed):
    keys = *ALL, "training.micro_batches_per_step=2", "training.bucket_size=70"
    listed.train(*keys)
    train_on(2, listed, *keys, run="two")
    listed.assert_same_curve("run", "two")


@pytest.mark.slow
def test_a_moved_model_brings_its_files_to_prediction_and_to_a_new_run(listed):
    keys = (
        FILES,
        "transforms=[fuzzymatch, terminology, inlinetags, sentencepiece]",
        SUBWORDS[1],
        "share_vocab=true",
    )
    listed.train(*keys)
    assert trainkit.check(listed.recipe_file, keys)["resumes_from"] == 6
    model = shutil.move(listed.run / "step_6" / "model", listed.folder / "moved")
    for name in ("terms.tsv", "memory.tsv"):
        (listed.folder / name).unlink()
    assert str(listed.folder) not in (model / "config.json").read_text()
    nll = listed.rows("valid")[-1]["nll"]
    assert trainkit.evaluate(model, "valid.src", "valid.tgt", metrics=[])["nll"] == pytest.approx(
        nll, abs=1e-6
    )
    codec = open_model(model).description.codec
    assert codec.transforms == ["fuzzymatch", "terminology", "sentencepiece"]
    assert {"｟ph_1_std｠", *TERM} <= set(codec.pipeline().apply({"src": "｟ph_1_std｠ dog"}).tokens["src"])
    again = f"training={{train_from: {model}, train_steps: 1, learning_rate: 1e-9}}"
    listed.train(again, run="next")
    assert listed.rows("valid", run="next")[-1]["nll"] == pytest.approx(nll, abs=1e-5)
    (model / "terminology.json").write_text("[1]")
    with pytest.raises(UserError, match=r"terminology\.json: must list pairs of texts"):
        open_model(model)


@pytest.mark.slow
def test_a_vocabulary_without_the_markers_must_be_updated(listed):
    listed.train("training.train_steps=1")
    keys = FILES, "transforms=[terminology]", "training={train_from: run, reset_optim: all}"
    with pytest.raises(UserError, match=f"brings in the token {TERM[0]}.*update_vocab"):
        listed.train(*keys, run="next")
    listed.train(*keys, "training.update_vocab=true", run="next")
    assert TERM[0] in open_model(listed.folder / "next").description.codec.vocabularies["src"]


@pytest.mark.slow
def test_a_published_model_gets_the_markers_in_its_tokenizer(listed):
    write_published(listed.folder / "base", "m2m_100")
    keys = FILES, "transforms=[terminology, huggingface_tokenize, docify]", "model=", "data.valid="
    keys = *keys, "data.main={src_lang: eng_Latn, tgt_lang: deu_Latn}"
    listed.train(*keys, "training={train_from: base, train_steps: 1, allow_unknown_characters: true}")
    codec = open_model(listed.run).description.codec
    ids = codec.encode_input(f"dog{NEWLINE}red", codec.pipeline())
    assert {*TERM, NEWLINE} <= set(codec.vocabularies["src"].tokens_of(ids))


@pytest.mark.slow
def test_an_eole_folder_predicts_with_its_termbase(listed):
    model = {"architecture": "transformer", "layers": 1, "hidden_size": 32, "heads": 2, "transformer_ff": 48}
    listed.train(*ALL, f"model={json.dumps(model)}", "training.train_steps=2")
    configs = {
        "terminology": {"termbase_path": "/elsewhere/terms.tsv", "term_corpus_ratio": 0.3},
        "fuzzymatch": {"tm_path": str(listed.folder / "memory.tsv")},
        "inlinetags": {"tags_dictionary_path": "/elsewhere/tags.tsv", "max_tags": 2},
        "bart": {"mask_ratio": 0.1},
    }
    data = {"main": {"transforms": ["inlinetags", "docify", "bart"]}}
    folder = write_eole_run(listed, model, transforms_configs=configs, data=data)
    edit_json(folder / "config.json", lambda config: config.update(transforms=["fuzzymatch", "terminology"]))
    with pytest.raises(UserError, match=r"terms\.tsv, which does not exist; copy it into this folder"):
        open_model(folder)
    shutil.copy(listed.folder / "terms.tsv", folder / "step_2")
    (converted := listed.folder / "converted").mkdir()
    open_model(folder).description.write(converted)
    assert json.loads((converted / "terminology.json").read_text())[0] == ["dog", "Hund"]
    lines = ["red dog runs", f"｟ph_1_std｠cat{NEWLINE}house"]
    ours, theirs = (
        list(trainkit.predict(each, lines, with_score=True, max_length=6)) for each in (listed.run, folder)
    )
    assert ours == theirs
    assert open_model(folder).description.codec.transforms == ["fuzzymatch", "terminology", "docify"]


@pytest.mark.slow
def test_a_trained_model_uses_the_term_that_it_is_given_and_carries_tags_over(project):
    """`pet` has three translations, each as frequent, so only the termbase can choose among them."""
    random, pets, colours = Random(0), ["Katze", "Hund", "Maus"], {"red": "rot", "green": "grün"}
    choices = [(random.choice(list(colours)), random.choice(pets)) for _ in range(400)]
    project.write_pairs("train", [(f"{each} pet", f"{colours[each]} {pet}") for each, pet in choices])
    write_lines(project.folder / "terms.tsv", [f"pet\t{each}" for each in pets])
    write_lines(project.folder / "tags.tsv", map("\t".join, colours.items()))
    keys = (
        "transforms=[terminology, inlinetags]",
        "transforms_configs.terminology={termbase_path: terms.tsv, term_corpus_ratio: 0.7}",
        "transforms_configs.inlinetags={tags_dictionary_path: tags.tsv, tags_corpus_ratio: 0.5, max_tags: 1}",
        "training={train_steps: 120, batch_size: 256, learning_rate: 0.005}",
        "training={dropout: 0, attention_dropout: 0}",
        "share_vocab=true",
        "data.valid=",
    )
    with project.start(*keys) as process:
        assert process.communicate()[1] and process.returncode == 0
    lines = ["red pet", f"green {TERM[0]} pet {TERM[1]} Maus {TERM[2]}", "｟ph_1_beg｠ red ｟ph_1_end｠ pet"]
    command = sys.executable, "-m", "trainkit", "predict", project.run
    output = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    assert output.splitlines() == ["rot Katze", "grün Maus", "｟ph_1_beg｠ rot ｟ph_1_end｠ Katze"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["transforms=[terminology]"], "termbase_path: is missing"),
        ([FILES, "transforms=[terminology]", *LANGUAGE_MODEL], "this is a language model"),
        ([FILES, "transforms=[inlinetags]", "objective.type=dpo"], "inlinetags needs one target"),
        ([FILES, "transforms=[terminology, fuzzymatch]"], "list it before terminology"),
        ([FILES, "transforms=[docify, terminology]"], "list it before docify"),
        (["transforms=[docify, characters]"], "list it after characters"),
        (["transforms=[docify, docify]"], "lists docify twice"),
        (["transforms_configs.inlinetags.paired_stag=<b>"], "must hold one #"),
        (["transforms_configs.fuzzymatch.fuzzy_token='a b'"], "must be one token"),
        (["transforms_configs.fuzzymatch.fuzzymatch_min_length=80"], "is more than fuzzymatch_max_length"),
        (["transforms_configs.terminology={tgt_term_stoken: x, tgt_term_etoken: x}"], "must differ"),
        (["transforms_configs.terminology.src_spacy_language_model=models/mine"], "runs no spaCy"),
        ([FILES, "transforms=[fuzzymatch]", "transforms_configs.fuzzymatch.tm_path=none.tsv"], "cannot read"),
        (
            [FILES, "transforms=[fuzzymatch]", "transforms_configs.fuzzymatch.fuzzymatch_min_length=69"],
            "no source",
        ),
        ([FILES, "transforms=[fuzzymatch]", "log_file=memory.tsv"], "also a transform's file"),
    ],
)
def test_a_wrong_recipe_is_refused(listed, keys, message):
    with pytest.raises(UserError, match=message):
        trainkit.preview(listed.recipe_file, keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([FILES, "transforms=[fuzzymatch]"], "set share_vocab: true"),
        (["transforms=[bart]"], "bart has no effect: all its ratios are 0"),
        (
            ["transforms=[bart]", "transforms_configs.bart={mask_ratio: 0.1, poisson_lambda: 2}"],
            "span-poisson",
        ),
        (
            [
                FILES,
                "transforms=[terminology]",
                "transforms_configs.terminology.tgt_spacy_language_model=de_core_news_sm",
            ],
            "only gives the language",
        ),
    ],
)
def test_an_option_that_does_less_than_it_says_gets_a_notice(listed, caplog, keys, message):
    listed.recipe(*keys)
    assert message in caplog.text
