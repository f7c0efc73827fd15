import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainkit
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, SUBWORDS, write_lines
from trainkit.config.loading.resolved import resolved_values
from trainkit.config.sections.transforms import TransformsConfig
from trainkit.data.transforms.base import TransformContext
from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE, SPACE, TAB
from trainkit.tokenization.vocabulary import read_counts

CHARACTERS = "transforms=[characters]"
PARTS = st.sampled_from([" ", "\t", "▁", SPACE, TAB, NEWLINE, "<unk>", "</s>", "｟"]) | st.characters(
    codec="utf-8", exclude_characters="\r\n"
)


def pipeline(*names, **options):
    return TransformPipeline(names or ["characters"], TransformContext(TransformsConfig(**options), {}))


def split(text):
    return pipeline().apply({"src": text})[0]["src"]


def test_each_character_is_a_token_and_a_line_break_stays_one():
    assert split(f" aß\t▁  c{NEWLINE}d\n") == [
        SPACE,
        *"aß",
        TAB,
        "▁",
        SPACE,
        SPACE,
        "c",
        NEWLINE,
        "d",
        NEWLINE,
    ]
    assert split(f"{SPACE}</s>") == list(f"{SPACE}</s>")
    assert split(" \t ") == []


@given(st.lists(PARTS).map("".join).filter(lambda text: text.strip(" \t")))
def test_restoring_gives_the_very_text_back(text):
    assert pipeline().restore(split(text), "src") == text


def test_a_filter_counts_words_before_it_and_characters_after_it():
    limit, text = {"filtertoolong": {"src_seq_length": 2}}, {"src": "  red   dog "}
    assert pipeline("filtertoolong", "characters", **limit).apply(text)[1] is None
    assert pipeline("characters", "filtertoolong", **limit).apply(text)[1] == "filtertoolong"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["transforms=[characters, characters]"], "lists characters twice"),
        (["transforms=[characters, sentencepiece]"], "lists both sentencepiece and characters"),
        (["data.main.transforms=[sentencepiece, characters]"], "lists both"),
        ([CHARACTERS, "data.main.transforms=[sentencepiece]"], "main uses sentencepiece, but corpus valid"),
        (["transforms_configs.characters.lower=true"], "characters.lower"),
    ],
)
def test_a_wrong_use_is_one_clear_problem(project, overrides, message):
    with pytest.raises(UserError, match=message) as raised:
        project.recipe(*overrides)
    assert len(raised.value.problems) == 1


def test_its_empty_options_load_and_other_recipes_record_none(project):
    for overrides in ([], [CHARACTERS], [CHARACTERS, *LANGUAGE_MODEL]):
        project.recipe(*overrides, "transforms_configs={characters: {}}")
    assert "characters" not in resolved_values(project.recipe())["transforms_configs"]


def test_a_corpus_that_leaves_it_out_gets_a_notice(project, caplog):
    assert project.recipe("data.main.transforms=[characters]").tokenizer == "characters"
    assert "leaves out characters" in caplog.text


def test_odd_characters_survive_the_vocabulary_file(project):
    text = "\x0b\x0c\x1c\x85\xa0\u2028\u3000\ufeff\ufeff1 -\t▁"
    write_lines(project.folder / "train.src", [text])
    trainkit.build_vocab(project.recipe_file, [*LANGUAGE_MODEL, CHARACTERS, "src_vocab=counts"])
    assert set(read_counts(project.folder / "counts")) == set(split(text))


def test_running_text_keeps_its_indentation(project):
    write_lines(project.folder / "train.src", ["a:", "  b"])
    [example] = trainkit.preview(project.recipe_file, [*RUNNING_TEXT, CHARACTERS])["examples"]
    assert sorted(example["target"]) == sorted(["a", ":", NEWLINE, SPACE, SPACE, "b", "</s>"])


def test_a_moved_model_translates_and_scores_as_its_validation_did(project):
    pairs = [("ab c", "x y▁z"), ("c ab", "▁z  x y x")]
    project.write_pairs("train", pairs * 8)
    project.write_pairs("valid", pairs)
    own_lists = "data.main.transforms=[characters]", "data.valid.transforms=[characters]"
    learning = "training={train_steps: 80, dropout: 0, learning_rate: 0.01}"
    project.train(*own_lists, learning, "valid_metrics=[BLEU]", "transforms_configs={characters: {}}")
    model = shutil.move(project.run / "step_80" / "model", project.folder / "moved")
    assert list(trainkit.predict(model, project.lines("valid.src"))) == project.lines("valid.tgt")
    scores, row = trainkit.evaluate(model, "valid.src", "valid.tgt"), project.rows("valid")[-1]
    assert scores["bleu"] == row["bleu"] == pytest.approx(100)
    assert scores["tokens"] == row["tokens"] == sum(len(target) + 1 for _, target in pairs)


@pytest.mark.parametrize("between", [(), SUBWORDS])
def test_switching_it_before_a_checkpoint_counts_the_vocabulary_anew(project, between):
    def tokens(*overrides):
        trainkit.build_vocab(project.recipe_file, [*overrides, *SUBWORDS[1:]], force=True)
        return read_counts(project.run / "tokenizer" / "src.vocab")

    assert "dog" in tokens()
    assert trainkit.check(project.recipe_file, [CHARACTERS, *SUBWORDS[1:]])["files_to_build"]
    assert "dog" not in tokens(CHARACTERS)
    if between:
        trainkit.build_vocab(project.recipe_file, between)
    assert trainkit.check(project.recipe_file, SUBWORDS[1:])["files_to_build"]


@pytest.mark.parametrize(("first", "second"), [([], [CHARACTERS]), ([CHARACTERS], [])])
def test_switching_it_after_a_checkpoint_is_refused(project, first, second):
    project.train(*first, "training.train_steps=1")
    with pytest.raises(UserError, match=r"(?s)vocabulary does not fit.*transforms: "):
        project.train(*second)


def test_switching_it_for_the_validation_set_ranks_anew(project, caplog):
    project.train(CHARACTERS, "training.train_steps=1")
    project.train(CHARACTERS, "data.valid.transforms=[]", "training.train_steps=2")
    assert "the best score is reset" in caplog.text


def test_a_run_without_it_records_what_older_runs_did(project):
    project.train("training.train_steps=1")
    stamp = json.loads((project.run / "tokenizer" / "built-from.json").read_text())
    assert list(stamp) == ["corpora", "options", "sizes"]


def test_a_named_vocabulary_of_words_is_warned_of(project, caplog):
    trainkit.build_vocab(project.recipe_file, ["src_vocab=words"])
    trainkit.preview(project.recipe_file, ["src_vocab=words", CHARACTERS])
    assert "words holds words or pieces, but this recipe uses characters" in caplog.text
