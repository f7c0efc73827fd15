"""What a run writes beside its metrics: TensorBoard's events, translations and the log file."""

import shutil
import sys

import pytest
import sacrebleu
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import trainkit
from tests.ranks import train_on
from tests.support import LANGUAGE_MODEL, sentence_pairs
from trainkit.errors import UserError

KEYS = (
    "training={train_steps: 4, valid_steps: 2, save_checkpoint_steps: 2}",
    "inference={max_length: 4, beam_size: 1}",
    "report_every=1",
)
BOARD = (*KEYS, "tensorboard=true")


def steps_in_files(folder, tag):
    """Of all events, without the purging that TensorBoard would do."""
    events = (each for path in folder.glob("events.*") for each in LegacyEventFileLoader(str(path)).Load())
    return sorted(event.step for event in events for value in event.summary.value if value.tag == tag)


def test_tensorboard_shows_each_row_once_after_steps_are_taken_again(project):
    project.train(*BOARD)
    shutil.rmtree(project.run / "step_4")
    (first,) = (project.run / "tensorboard").iterdir()
    first.write_bytes(first.read_bytes()[:-3])
    project.train(*BOARD, "training.learning_rate=0.01")
    board = EventAccumulator(str(first.parent)).Reload()
    for event in ("train", "valid"):
        rows = project.rows(event)
        for key in rows[0].keys() - {"event", "step", "corpus"}:
            shown = [(each.step, each.value) for each in board.Scalars(f"{event}/{key}")]
            assert shown == [(row["step"], pytest.approx(row[key])) for row in rows]
    assert [each.step for each in board.Tensors("samples/valid/text_summary")] == [2, 4]


def test_runs_that_name_one_folder_leave_each_other_s_events_alone(project):
    keys = (*BOARD, "tensorboard_log_dir=boards", "data.valid=")
    for run, steps in (("run", 2), ("other", 1), ("run", 3), ("other", 2)):
        project.train(*keys, f"training.train_steps={steps}", run=run)
    (other,) = (project.folder / "boards").glob("other-*")
    assert steps_in_files(project.folder / "boards", "train/loss") == [1, 2, 3]
    assert steps_in_files(other, "train/loss") == [1, 2]


def test_a_missing_package_or_an_unusable_folder_is_answered_with_the_mend(project, monkeypatch):
    with pytest.raises(UserError, match="choose another tensorboard_log_dir"):
        project.train(*BOARD, "tensorboard_log_dir=train.src")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    for command in (trainkit.check, trainkit.train):
        with pytest.raises(UserError, match="pip install tensorboard"):
            command(project.recipe_file, BOARD)


def test_scoring_debug_saves_what_was_scored(project):
    project.train(*KEYS, "scoring_debug=true", "valid_metrics=[CHRF]")
    for row in project.rows("valid"):
        sources, references, predictions = (
            project.lines(f"run/validation/step_{row['step']}/valid.{end}") for end in ("src", "ref", "pred")
        )
        assert (sources, references) == (project.lines("valid.src"), project.lines("valid.tgt"))
        assert sacrebleu.corpus_chrf(predictions, [references]).score == row["chrf"]
    assert predictions == list(trainkit.predict(project.run, sources))
    shutil.rmtree(project.run / "step_4")
    project.train(*KEYS, "training.train_steps=3")
    assert [each.name for each in (project.run / "validation").iterdir()] == ["step_2"]


def test_scoring_debug_is_idle_where_nothing_is_translated(project, caplog):
    for keys in (LANGUAGE_MODEL, ["data.valid="]):
        project.recipe(*keys, "scoring_debug=true")
    assert caplog.text.count("scoring_debug: has no effect") == 2


def test_the_log_file_is_appended_to_by_each_start(project):
    for steps in (1, 2):
        project.train("log_file=train.log", "data.valid=", f"training.train_steps={steps}")
    log = "\n".join(project.lines("train.log"))
    assert log.index("Step 1/1") < log.index("Resuming from") < log.index("Step 2/2")


def test_each_restart_leaves_one_row_and_each_step_still_stands_once(project):
    def restarts():
        return [(row["step"], row["reached"]) for row in project.rows("resume")]

    for _ in range(2):  # The second start has nothing to do.
        project.train(*KEYS)
    assert restarts() == []
    for _ in range(2):
        shutil.rmtree(project.run / "step_4")
        project.train(*KEYS)
    project.train(*KEYS, "training.train_steps=5")
    assert restarts() == [(2, 4), (2, 4), (4, 4)]
    assert [row["step"] for row in project.rows("train")] == [1, 2, 3, 4, 5]
    for step in project.steps():
        shutil.rmtree(project.run / f"step_{step}")
    project.train(*KEYS)
    assert restarts() == [(0, 5)]


def test_of_two_ranks_the_first_alone_writes(project):
    project.write_pairs("valid", sentence_pairs(7, seed=3))
    train_on(2, project, *BOARD, "scoring_debug=true", "log_file=train.log")
    assert steps_in_files(project.run / "tensorboard", "train/loss") == [1, 2, 3, 4]
    assert sum("Step 4/4" in line for line in project.lines("train.log")) == 1
    predictions = list(trainkit.predict(project.run, project.lines("valid.src")))
    assert project.lines("run/validation/step_4/valid.pred") == predictions
