"""`check`, `preview`, `train` and `Trainer` share one set-up, so they refuse the same recipes."""

import logging
import os

import pytest

import trainkit
from tests.support import SUBWORDS, write_lines
from tests.tuning import IN_FULL, write_rows
from trainkit.errors import UserError


def empty_validation_set(project):
    project.write_pairs("valid", [("red dog", ""), ("", "Hund")])
    return [], "holds only empty examples"


def validation_set_of_another_kind(project):
    write_rows(project.folder / "valid.jsonl", [{"text": "red dog"}])
    return ["data.valid=", "data.valid={path: valid.jsonl}"], "a translation model needs pairs"


def finished_train_from(project):
    project.train(run="first")
    return ["training.train_from=first"], "train_from is at step 6, and train_steps is 6"


def train_from_at_the_end_of_its_data(project):
    keys = "training={train_steps: null, epochs: 1, batch_size: 900}"
    project.train(keys, run="first")
    return [keys, "training.train_from=first"], "the data has been read 1 time"


def damaged_state_of_train_from(project):
    project.train("training.train_steps=1", run="first")
    os.truncate(next(project.folder.glob("first/step_1/state/*")), 50)
    return ["training.train_from=first"], "is damaged.*reset_optim: all"


def filter_that_leaves_nothing(project):
    limit = "transforms_configs.filtertooshort.src_seq_length=99"
    return ["transforms=[filtertooshort]", limit], "no example of .* is left"


def vocabulary_without_a_token(project):
    return ["src_words_min_frequency=9999"], "no token is left"


def sampling_that_the_subword_model_lacks(project):
    options = "transforms_configs.sentencepiece={model_type: char, src_subword_nbest: 4}"
    return [*SUBWORDS, options], "splits text in only one way"


def other_vocabulary_for_a_checkpoint(project):
    project.train("training.train_steps=1")
    return ["src_vocab=other", "src_vocab_size=8"], "the vocabulary does not fit the weights"


def overlong_examples(project):
    return ["training.batch_size=4"], "are longer than 4 tokens"


def missing_word_vectors(project):
    return ["training.pre_word_vecs_enc=vectors.txt"], "no such file"


def vocabulary_that_shares_nothing(project):
    project.train("training.train_steps=1", run="first")
    project.write_pairs("train", [("uno dos", "un deux")] * 9)
    return ["training={train_from: first, update_vocab: true, reset_optim: all}"], "shares no token"


def sample_in_the_way(project):
    write_lines(project.folder / "samples/main.src", ["precious"])
    return ["n_sample=2", "save_data=samples"], r"samples/main\.src already exists"


def run_folder_under_a_file(project):
    return ["training.model_path=train.src/run"], "cannot write"


def log_under_a_file(project):
    return ["log_file=train.src/log"], "cannot write"


RECIPE_FAULTS = [
    empty_validation_set,
    validation_set_of_another_kind,
    finished_train_from,
    train_from_at_the_end_of_its_data,
    filter_that_leaves_nothing,
    vocabulary_without_a_token,
    sampling_that_the_subword_model_lacks,
    other_vocabulary_for_a_checkpoint,
]
# `preview` is how one looks into lost examples, and it needs neither weights nor a place to write.
START_FAULTS = [
    overlong_examples,
    damaged_state_of_train_from,
    missing_word_vectors,
    vocabulary_that_shares_nothing,
    sample_in_the_way,
    run_folder_under_a_file,
    log_under_a_file,
]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def open_trainer(recipe, keys):
    with trainkit.Trainer(recipe, keys):
        pass


@pytest.mark.parametrize("fault", [*RECIPE_FAULTS, *START_FAULTS])
def test_check_refuses_what_train_refuses_and_writes_nothing(project, fault):
    keys, message = fault(project)
    before = contents(project.folder)
    for command in (trainkit.check, trainkit.preview)[: 1 + (fault in RECIPE_FAULTS)]:
        with pytest.raises(UserError, match=message):
            command(project.recipe_file, keys)
    if fault in START_FAULTS:
        assert trainkit.preview(project.recipe_file, keys)["examples"]
    assert contents(project.folder) == before
    for command in (trainkit.train, open_trainer):
        with pytest.raises(UserError, match=message):
            command(project.recipe_file, keys)


@pytest.mark.parametrize("keys", [[], [IN_FULL]], ids=["lora", "full"])
def test_check_refuses_local_weights_that_are_cut_short(tuning, keys):
    os.truncate(tuning.base / "model.safetensors", 50)
    for command in (trainkit.check, trainkit.train):
        with pytest.raises(UserError, match=r"model\.safetensors"):
            command(tuning.recipe_file, keys)


def test_a_sample_that_train_would_write_again_is_not_in_the_way(project):
    keys = ["n_sample=2", "save_data=samples"]
    project.train(*keys, "training.train_steps=1", run="first")
    trainkit.check(project.recipe_file, keys)


def test_the_plan_is_the_same_before_and_after_the_tokenizer_is_built(project):
    keys = [*SUBWORDS, "src_vocab=counts", "training.memory_limit=9GB"]
    before = trainkit.check(project.recipe_file, keys)
    project.train(*keys, "training.train_steps=1")
    after = trainkit.check(project.recipe_file, keys)
    assert before["files_to_build"] and not after["files_to_build"]
    for key in ("vocabulary_sizes", "parameters", "batches"):
        assert before[key] == after[key]


def test_an_error_names_the_tokenizer_s_real_place(project):
    with pytest.raises(UserError) as error:
        trainkit.check(project.recipe_file, ["src_words_min_frequency=9999"])
    assert str(error.value).startswith(str(project.run / "tokenizer"))


def test_a_subword_model_that_exists_is_not_built_again_for_a_missing_vocabulary(project):
    trainkit.build_vocab(project.recipe_file, [*SUBWORDS, "n_sample=20"])
    keys = [*SUBWORDS, "src_vocab=counts"]
    before = trainkit.preview(project.recipe_file, keys)
    project.train(*keys, "training.train_steps=1")
    assert trainkit.preview(project.recipe_file, keys) == before


LINEAR = "training={decay_method: linear, warmup_ratio: 0.3, batch_size: 400, epochs: 2}", "report_every=1"


def test_the_schedule_spans_the_epochs_when_they_end_before_train_steps(project, caplog):
    last = project.train(*LINEAR, "training.train_steps=", run="epochs").step
    trainkit.check(project.recipe_file, [*LINEAR, "training.train_steps=99"])
    assert f"after about {last} steps, before train_steps (99)" in caplog.text
    project.train(*LINEAR, "training.train_steps=99")
    assert f"end at step {last}, before train_steps (99)" in caplog.text
    project.assert_same_run("run", "epochs")


def test_epochs_that_outlast_train_steps_change_nothing_and_are_counted_once(project, caplog):
    project.train(*LINEAR, "training.epochs=", run="steps")
    keys = [*LINEAR, "training.epochs=1000000"]
    with caplog.at_level(logging.INFO):
        with trainkit.Trainer(project.recipe_file, keys) as trainer:
            trainer.step(next(trainer.batches()))
        project.train(*keys)
    assert caplog.text.count("Counting the steps") == 1 and "before train_steps" not in caplog.text
    project.assert_same_run("run", "steps")


def test_a_memory_limit_without_a_unit_is_refused_in_one_sentence(project):
    with pytest.raises(UserError) as error:
        project.recipe("training.memory_limit=8")
    assert str(error.value).endswith("limit: must be a size with its unit, such as 16GiB or 500MB, not `8`")


def test_far_more_ranks_than_cores_or_micro_batches_get_the_advice_to_use_fewer(project, monkeypatch, caplog):
    monkeypatch.setattr("trainkit.training.rank.usable_cores", lambda: 2)
    monkeypatch.setattr("trainkit.launch.agent.launch", lambda _: None)
    keys = ["training={world_size: 64, micro_batches_per_step: 4}"]
    for command in (trainkit.train, trainkit.check):
        caplog.clear()
        command(project.recipe_file, keys)
        assert "64 processes on this machine's 2 core(s). To train here, set world_size to 2" in caplog.text
    assert "A world_size of 4 trains the same model" in caplog.text
