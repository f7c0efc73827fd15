from collections import Counter

import numpy as np
import pytest

import trainkit
from tests.ranks import on_ranks
from tests.support import write_lines
from trainkit.comm import DataRank
from trainkit.data.batching import BatchRule
from trainkit.data.corpus.corpora import Corpora
from trainkit.data.eval_set import EvalSet
from trainkit.data.stream import DataStream
from trainkit.errors import UserError
from trainkit.readers.examples import read_score
from trainkit.records import Cursor
from trainkit.training.run.fingerprints import fingerprints

ONCE, SCORED = "training.single_pass=true", "data.main.path_sco=train.sco"
SCORES = [number % 101 / 100 for number in range(600)]


@pytest.fixture
def scored(project):
    """Each source is one word, which tells its line."""
    project.write_pairs("train", [(f"w{line}", "x " * (1 + line % 5)) for line in range(len(SCORES))])
    write_lines(project.folder / "train.sco", SCORES)
    return project


def steps_of(project, *overrides, data_rank=DataRank(0, 1)):  # noqa: B008
    with project.stream(ONCE, "training.bucket_size=200", *overrides) as (stream, codec):
        stream.check_corpora()
        return list(stream.steps(Cursor(), 1, lambda _: 3, data_rank)), codec


def by_word(batches, codec):
    found = {}
    for batch in batches:
        words = codec.vocabularies["src"].tokens_of(batch.source.tolist())
        scores = [np.nan] * len(words) if batch.scores is None else batch.scores.tolist()
        found |= dict(zip(words, scores, strict=True))
    return found


def expected(threshold):
    return {f"w{line}": float(np.float32(each)) for line, each in enumerate(SCORES) if each >= threshold}


@pytest.mark.parametrize("workers", [0, 1])
def test_each_kept_example_carries_its_own_score(scored, workers, caplog):
    steps, codec = steps_of(scored, SCORED, f"training.num_workers={workers}")
    assert by_word([batch for step in steps for batch in step.batches], codec) == expected(0.68)
    assert steps[-1].dropped == {"main": {"score_threshold": len(SCORES) - len(expected(0.68))}}
    assert "is dropped for a score below 0.68 (training.score_threshold)" in caplog.text


def test_a_step_counts_the_scored_sequences_of_all_ranks(scored):
    scored.write_pairs("other", [("plain", "x x")] * 90)
    keys = SCORED, "data.other={path_src: other.src, path_tgt: other.tgt}", "training.score_threshold=0.5"
    (first, codec), (second, _) = (steps_of(scored, *keys, data_rank=DataRank(rank, 2)) for rank in range(2))
    for one, other in zip(first, second, strict=True):
        arrays = [batch.scores for batch in one.batches + other.batches if batch.scores is not None]
        assert one.scored == other.scored == sum(np.isfinite(each).sum() for each in arrays)
    assert sum(step.scored for step in first) == len(expected(0.5))
    assert np.isnan(by_word([batch for step in first for batch in step.batches], codec)["plain"])


def scores_seen_by_a_rank(recipe, keys):
    seen, steps = [], DataStream.steps

    def spy(self, *arguments):
        for step in steps(self, *arguments):
            seen.append(by_word([each for each in step.batches if each.rows], self._codec))
            yield step

    DataStream.steps = spy
    trainkit.train(recipe, keys)
    return seen


@pytest.mark.slow
def test_ranks_pool_the_scores_with_the_tokens(scored):
    ranks = on_ranks(2, scores_seen_by_a_rank, scored.recipe_file, [SCORED, ONCE, "training.train_steps=0"])
    assert {word: score for own in ranks for step in own for word, score in step.items()} == expected(0.68)


def test_a_tables_score_column(scored):
    rows = [f"w{line};x;{score}".replace(".", ",") for line, score in enumerate(SCORES)]
    write_lines(scored.folder / "rows.csv", ["src;tgt;Quality", *rows])
    for fields in ("{score: quality}", "{src: src, tgt: tgt, score: quality}"):
        steps, codec = steps_of(scored, "data=", f"data={{main: {{path: rows.csv, fields: {fields}}}}}")
        assert by_word([batch for step in steps for batch in step.batches], codec) == expected(0.68)
    write_lines(scored.folder / "rows.csv", ["src;tgt;Quality", *rows[:5], "w;x;"])
    with pytest.raises(UserError, match=r"rows\.csv:7: the score is missing"):
        steps_of(scored, "data=", f"data={{main: {{path: rows.csv, fields: {fields}}}}}")


def test_validation_keeps_low_scores(scored):
    keys = "data.valid={path_src: train.src, path_tgt: train.tgt, path_sco: train.sco}"
    with scored.stream(keys) as (_, codec):
        scoring = EvalSet(Corpora.open(scored.recipe(keys)).primary_valid, codec, 16, BatchRule(50, "sents"))
        assert by_word(scoring.batches(), codec) == expected(0)


@pytest.mark.parametrize("bad", ["", "high", "nan", "-inf", "1e39", "0.5 0.7", "1_0", "1,250"])
def test_a_bad_score_is_named_before_anything_is_read(scored, bad):
    write_lines(scored.folder / "train.sco", [*SCORES[:499], bad, *SCORES[500:]])
    for _ in range(2):
        with pytest.raises(UserError, match=r"train\.sco:500: "):
            Corpora.open(scored.recipe(SCORED))


def test_numbers_as_people_write_them():
    texts = [" 0.5\t", "0,5", ".5", "+5e-1", "0,500", 0.5]
    assert Counter(read_score(text, "") for text in texts) == {0.5: 6}
    assert read_score("\N{MINUS SIGN}0,5", "") == -0.5


def test_unequal_lengths_name_both_counts(scored):
    write_lines(scored.folder / "train.sco", SCORES[1:])
    with pytest.raises(UserError, match=r"train\.src has 600 lines, but .*train\.sco has 599"):
        Corpora.open(scored.recipe(SCORED))


def test_blank_lines_at_the_end_are_no_scores(scored):
    write_lines(scored.folder / "train.sco", [*SCORES, "", ""])
    steps, codec = steps_of(scored, SCORED)
    assert by_word([batch for step in steps for batch in step.batches], codec) == expected(0.68)


def test_a_threshold_that_leaves_nothing_is_an_error(scored):
    with pytest.raises(UserError, match="is left: 600 dropped for a score below 2"):
        steps_of(scored, SCORED, "training.score_threshold=2")


def test_the_threshold_counts_in_the_fingerprint_only_with_scores(scored):
    def stream(*keys):
        recipe = scored.recipe(*keys)
        with scored.stream(*keys) as (_, codec):
            return fingerprints(recipe, Corpora.open(recipe), codec, 3)["stream"]

    low, high = "training.score_threshold=0.1", "training.score_threshold=0.2"
    assert stream(low) == stream(high)
    assert stream(SCORED, low) != stream(SCORED, high)


def test_idle_and_conflicting_keys(scored, caplog):
    scored.recipe(
        "training={score_threshold: 0.1, estim_loss_lambda: 2}", "data.valid=", "scoring_debug=true"
    )
    for key in ("score_threshold", "estim_loss_lambda", "scoring_debug"):
        assert f"{key}: has no effect" in caplog.text
    with pytest.raises(UserError, match="add_estimator: has no scores to learn from"):
        scored.recipe("model.add_estimator=true")
    with pytest.raises(UserError, match="path_sco: scores examples, and running text has none"):
        scored.recipe("data.main={path_src: null, path_tgt: null, path_txt: train.src, path_sco: train.sco}")
