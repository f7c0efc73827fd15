from collections import Counter

import pytest

import trainkit
from tests.support import SUBWORDS, sentence_pairs
from trainkit.data.codec import building
from trainkit.data.corpus.corpora import Corpora
from trainkit.errors import UserError
from trainkit.tokenization.sentencepiece import SubwordModel
from trainkit.tokenization.vocabulary import read_counts

FILES = "src_vocab=src.counts", "tgt_vocab=tgt.counts"
OPTIONS = "transforms_configs.sentencepiece"


def test_build_vocab_counts_every_line_and_overwrites_only_when_told(project):
    trainkit.build_vocab(project.recipe_file, [*FILES, "training.num_workers=2"])
    assert read_counts(project.folder / "tgt.counts") == Counter(" ".join(project.lines("train.tgt")).split())
    with pytest.raises(UserError, match=r"src\.counts already exists"):
        trainkit.build_vocab(project.recipe_file, FILES)
    trainkit.build_vocab(project.recipe_file, [*FILES, "n_sample=1"], force=True)
    assert sum(read_counts(project.folder / "src.counts").values()) <= 7


def test_a_shared_vocabulary_holds_both_sides_within_its_limits(project):
    with project.stream("share_vocab=true", "src_vocab_size=20", "vocab_size_multiple=7") as (_, codec):
        tokens = codec.vocabularies["src"].tokens
    assert tokens == codec.vocabularies["tgt"].tokens
    assert tokens[:4] == ["<unk>", "<blank>", "<s>", "</s>"]
    assert (len(tokens), codec.output_vocabulary.filler_ids()) == (21, [20])
    assert tokens[4] in {word for pair in sentence_pairs(300, seed=1) for word in " ".join(pair).split()}


def test_the_recipe_sets_how_the_model_is_trained(project):
    options = (
        "{src_subword_model: pieces.model, model_type: bpe, byte_fallback: true, character_coverage: 0.99}"
    )
    overrides = (
        "transforms=[sentencepiece]",
        f"{OPTIONS}={options}",
        f"{OPTIONS}.user_defined_symbols=[<2de>]",
    )
    with project.stream(*overrides, "share_vocab=true", "src_vocab_size=320", "src_vocab=counts") as (
        _,
        codec,
    ):
        ids = codec.encode_input("<2de> red 猫", codec.pipeline())
    assert SubwordModel.load(project.folder / "pieces.model").training_options() == {
        "model_type": "bpe",
        "character_coverage": 0.99,
        "byte_fallback": True,
        "user_defined_symbols": ["<2de>"],
    }
    assert codec.output_vocabulary["<2de>"] in ids
    assert codec.decode_output(ids, codec.pipeline()) == "<2de> red 猫"


def test_an_option_that_an_existing_model_ignores_gets_a_notice(project, caplog):
    named = (*SUBWORDS, f"{OPTIONS}.src_subword_model=pieces.model")
    trainkit.build_vocab(project.recipe_file, named)
    trainkit.check(project.recipe_file, [*named, f"{OPTIONS}.model_type=bpe"])
    assert "model_type has no effect" in caplog.text


def test_a_size_that_cannot_work_names_its_key(project):
    with pytest.raises(UserError, match=r"check src_vocab_size.* need \d\d pieces, not 8$"):
        trainkit.build_vocab(project.recipe_file, [*SUBWORDS, "src_vocab_size=8"])


def test_the_run_folder_s_own_tokenizer_follows_the_recipe_until_a_checkpoint_uses_it(project):
    trainkit.build_vocab(project.recipe_file, SUBWORDS)
    project.train(*SUBWORDS, f"{OPTIONS}.model_type=char")
    assert SubwordModel.load(project.run / "step_6/model/sentencepiece.src.model").kind == "char"


@pytest.mark.parametrize(("bound", "limit"), [("MAX_RECORDS", 2000), ("MAX_CHARACTERS", 4000)])
def test_the_sample_is_bounded_and_shared_among_the_corpora(project, monkeypatch, bound, limit):
    monkeypatch.setattr(building, bound, limit)
    for name in ("b", "c"):
        project.write_pairs(name, [("x", "y")] * 10000)
    project.write_pairs("train", [("x", "y")] * 10)
    more = "data.b={path_src: b.src, path_tgt: b.tgt}", "data.c={path_src: c.src, path_tgt: c.tgt, weight: 3}"
    taken = Counter()
    for span in building.sample_spans(Corpora.open(project.recipe(*more)).training, None):
        taken[span.corpus] += len(span.rows)
    assert taken["main"] == 10
    assert taken["b"] == pytest.approx(500, abs=256)
    assert taken.total() == pytest.approx(2000, abs=256)
