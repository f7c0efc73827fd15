"""However little memory there is, a run makes the same updates, or is refused before it starts."""

import json
import logging
import re

import pytest
import torch

import trainkit
from tests.allocations import Allocations
from tests.marks import slow
from tests.ranks import on_ranks
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, write_lines
from tests.tight_memory import advised, limit_for, machine_with, train_within
from tests.tuning import IN_FULL
from trainkit.cli.rendering import plan_lines
from trainkit.kernels import padded_groups
from trainkit.models.lm_head import LMHead
from trainkit.options import parse_size
from trainkit.parallel import step_runner
from trainkit.records import Cursor, Step
from trainkit.training.engine import Engine
from trainkit.training.model_setup import FrozenBase

# SGD, because Adam hides a wrongly scaled gradient, and GELU, because a ReLU may switch on rounding.
SGD = (
    "training={optim: sgd, learning_rate: 0.1, train_steps: 3, batch_size: 400, valid_batch_size: 400}",
    "training={dropout: 0.2, attention_dropout: 0.2, label_smoothing: 0.1}",
    "model={layers: 2, mlp_activation_fn: gelu}",
    "inference={max_length: 3, beam_size: 1}",
)
LONG = (
    "model={architecture: transformer_lm, layers: 4}",
    "data=",
    "data={main: {path_txt: long.txt}}",
    "training={context_length: 256, batch_type: sents, batch_size: 2, train_steps: 1}",
)


def train_both(project, keys, share=0.4):
    """With and without a limit. Returns the passes of each step under it."""
    limit = limit_for(project.recipe_file, keys, share)
    project.train(*keys, run="unlimited")
    return train_within(limit, project.recipe_file, keys)


@pytest.mark.parametrize(
    "keys",
    [
        (),
        RUNNING_TEXT,
        slow((*LANGUAGE_MODEL, "training={normalization: sents, micro_batches_per_step: 2}")),
        slow(("model.add_estimator=true", "data.main.path_sco=scores", "training.score_threshold=0")),
    ],
    ids=["translation", "packed windows", "by sentences", "estimator"],
)
def test_passes_make_the_updates_of_the_whole_micro_batch(project, monkeypatch, keys):
    monkeypatch.setattr(padded_groups, "_GROUP_COST", 10)  # A pass then has other rectangles than the whole.
    write_lines(project.folder / "scores", [number % 7 / 7 for number in range(300)])
    assert max(train_both(project, [*SGD, *keys])) > 2
    project.assert_same_curve("run", "unlimited", 2e-6)


@pytest.mark.parametrize("family", ["llama", "m2m_100"])
def test_an_adapter_s_passes_drop_what_the_whole_would(make_tuning, family):
    tuning = make_tuning(family, tie_word_embeddings=family != "llama")
    layers = "training.lora_layers=[all-linear, lm_head]" if family == "llama" else "training.lora_rank=4"
    keys = [*SGD[:2], layers, "training={lora_dropout: 0.2, batch_size: 16, learning_rate: 1}"]
    assert max(train_both(tuning, keys, 0.5)) > 1
    tuning.assert_same_curve("run", "unlimited", 2e-6)


@pytest.mark.parametrize(
    "layout",
    [
        "zero_stage: 3",
        slow("zero_stage: 0"),
        slow("zero_stage: 1"),
        slow("tensor_parallel_size: 2"),
        slow("pipeline_parallel_size: 2"),
        slow("sequence_parallel_size: 2, dropout: 0, attention_dropout: 0"),
    ],
)
def test_ranks_make_the_same_updates_in_passes(project, layout):
    keys = [*SGD, f"training={{world_size: 2, micro_batches_per_step: 3, {layout}}}"]
    # A pipeline's buffers hold the whole step, in any number of passes.
    limit = limit_for(project.recipe_file, keys, 0.7 if "pipeline" in layout else 0.4)
    whole = on_ranks(2, train_within, 2**40, project.recipe_file, [*keys, "training.model_path=unlimited"])
    divided = on_ranks(2, train_within, limit, project.recipe_file, keys)
    assert sum(divided[0]) > sum(whole[0])
    project.assert_same_curve("run", "unlimited", 2e-6)


@pytest.mark.parametrize("dtype", ["fp32", slow("bf16")])
def test_checkpointing_takes_as_few_blocks_as_it_needs_and_changes_no_bit(project, monkeypatch, dtype):
    keys, peaks, forward_backward = [*SGD, f"training.compute_dtype={dtype}"], [], Engine.forward_backward

    def counted(engine, *arguments):
        with Allocations() as allocations:
            allocations.leave_out(engine.state.model.parameters())
            totals = forward_backward(engine, *arguments)
        peaks.append(allocations.peak)
        return totals

    monkeypatch.setattr(Engine, "forward_backward", counted)
    project.train(*keys, run="unlimited")
    limits, fits, unlimited = (
        [limit_for(project.recipe_file, keys, each) for each in (9, 1.7, 1.3)],
        [],
        max(peaks),
    )
    for limit in limits:
        with machine_with(limit):
            fits.append(trainkit.check(project.recipe_file, keys)["fit"])
    assert (
        0
        == fits[0]["checkpointed_blocks"]
        < fits[1]["checkpointed_blocks"]
        <= fits[2]["checkpointed_blocks"]
        < 4
    )
    peaks.clear()
    assert train_within(limits[-1], project.recipe_file, keys) == [1, 1, 1]
    project.assert_same_run("run", "unlimited")
    assert max(peaks) < limits[-1] < unlimited


def test_a_resume_keeps_its_passes_when_other_memory_is_free(project):
    limit = limit_for(project.recipe_file, SGD, 0.4)
    whole = train_within(limit, project.recipe_file, [*SGD, "training.model_path=whole", "data.valid="])
    keys = [*SGD, "data.valid="]
    first = train_within(limit, project.recipe_file, [*keys, "training.train_steps=2"])
    assert first + train_within(50 * limit, project.recipe_file, keys) == whole and whole[-1] > 1
    project.assert_same_run("run", "whole")
    with machine_with(50 * limit, capacity=2**41) as counts:
        project.train(*keys, "training.train_steps=4")
    assert counts == [1], "another machine is planned for anew"


def run_out_of_memory(recipe, keys, most_tokens):
    """As a device would that holds no more tokens, after some gradients exist."""
    cross_entropy = LMHead.cross_entropy

    def failing(head, hidden, *others):
        if len(hidden) > most_tokens:
            loss, _ = cross_entropy(head, hidden.detach(), *others)
            if not trainkit.config.launcher.rank_env():
                loss.backward()
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return cross_entropy(head, hidden, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LMHead, "cross_entropy", failing)
        return train_within(2**40, recipe, keys)


def test_a_step_that_runs_out_is_computed_again_in_smaller_passes(project, caplog):
    keys = [*SGD, "data.valid="]
    project.train(*keys, run="unlimited")
    run_out_of_memory(project.recipe_file, [*keys, "training.model_path=whole"], 150)
    project.assert_same_curve("whole", "unlimited", 2e-6)
    assert "ran out of memory" in caplog.text
    run_out_of_memory(project.recipe_file, [*keys, "training.train_steps=2"], 150)
    run_out_of_memory(project.recipe_file, keys, 150)
    project.assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_step_that_runs_out_on_one_sequence_ends_the_run(project):
    with pytest.raises(torch.OutOfMemoryError):
        run_out_of_memory(project.recipe_file, SGD, 1)


def run_out_on_the_second_rank(recipe, keys):
    return run_out_of_memory(recipe, keys, 150 if trainkit.config.launcher.rank_env().rank else 999)


@pytest.mark.slow
def test_a_data_parallel_rank_computes_its_step_again_alone(project):
    keys = [*SGD, "training.micro_batches_per_step=4"]
    project.train(*keys, run="unlimited")
    first, second = on_ranks(2, run_out_on_the_second_rank, project.recipe_file, keys)
    assert len(first) == 3 < len(second)
    project.assert_same_curve("run", "unlimited", 2e-6)


def test_what_cannot_fit_is_refused_with_options_that_do(project):
    write_lines(project.folder / "long.txt", ["a b c d " * 64] * 9)
    limit = limit_for(project.recipe_file, LONG, 0.25)
    keys = [*LONG, f"training.memory_limit={limit / 1000}kB"]
    with machine_with(0):
        with pytest.raises(trainkit.UserError, match=r"needs .* but training.memory_limit is") as by_check:
            trainkit.check(project.recipe_file, keys)
        with pytest.raises(trainkit.UserError) as by_train:
            project.train(*keys)
        assert str(by_train.value) == str(by_check.value) and not (project.run / "recipe.yaml").exists()
        options = advised(by_check.value)
        named = {each.partition("=")[0].removeprefix("training.") for option in options for each in option}
        assert named >= {"context_length", "attention_dropout", "memory_limit"}
        for number, option in enumerate(options):
            assert project.train(*keys, *option, run=f"option{number}").step == 1


def test_a_model_too_large_is_refused_before_its_weights_are_read(make_tuning, monkeypatch):
    tuning = make_tuning(num_hidden_layers=8, intermediate_size=2048)
    keys = [IN_FULL, "training.batch_size=1"]
    with machine_with(2**40):
        weights = trainkit.check(tuning.recipe_file, keys)["memory_bytes"]["weights"]
    with machine_with(3 * weights), monkeypatch.context() as patch:
        patch.setattr("trainkit.training.build.parallelize_model", None)
        patch.setattr(FrozenBase, "open", None)
        with pytest.raises(trainkit.UserError, match=r"(?s)free on cpu.*extends: lora.*zero_stage=3"):
            tuning.train(*keys)
    with machine_with(3 * weights):
        assert tuning.train("training={batch_size: 1, train_steps: 1}").step == 1


def test_check_prints_the_choice_and_the_context_length(project):
    limit = limit_for(project.recipe_file, SGD, 0.4)
    with machine_with(limit):
        plan = trainkit.check(project.recipe_file, SGD)
    assert plan["fit"]["passes"] == max(train_within(limit, project.recipe_file, SGD))
    assert sum(plan["memory_bytes"].values()) < plan["fit"]["limit_bytes"] == limit
    shown = "\n".join(plan_lines(json.loads(json.dumps(plan))))
    for row in (r"Context length +512 tokens", r"Checkpointing +.* \d of 4 blocks", r"Passes +\d for"):
        assert re.search(row, shown)


def test_the_limit_is_what_this_machine_has_unless_the_ranks_need_others(project):
    psutil = pytest.importorskip("psutil")
    assert 2**28 < trainkit.check(project.recipe_file)["fit"]["limit_bytes"] < psutil.virtual_memory().total
    many = "training.world_size=4096"
    assert trainkit.check(project.recipe_file, [many])["fit"]["limit_bytes"] is None
    plan = trainkit.check(project.recipe_file, [many, "training.memory_limit=80 GB"])
    assert plan["fit"]["limit_bytes"] == 80e9


@pytest.mark.parametrize(
    ("text", "size"),
    [("3GiB", 3 * 2**30), ("1.5 gb", 1.5e9), ("512Mi", 2**29), ("16G", 16e9), ("16", None), ("1,5GB", None)],
)
def test_sizes_are_read_with_their_unit(project, text, size):
    assert parse_size(text) == size
    if size is None:
        with pytest.raises(trainkit.UserError, match=r"memory_limit: .*such as 16GiB"):
            project.recipe(f"training.memory_limit={text}")


def test_a_key_without_a_space_after_its_colon_is_refused(project):
    with pytest.raises(trainkit.UserError, match="as in `memory_limit: 3GiB`"):
        project.recipe("training={memory_limit:3GiB}")


def test_a_later_sequence_that_does_not_fit_is_named(project, caplog):
    write_lines(project.folder / "long.txt", ["a b c d " * 64] * 9)
    keys = [*LONG, "training.context_length=32"]
    limit = limit_for(project.recipe_file, keys, 1)
    with machine_with(limit), trainkit.Trainer(project.recipe_file, keys) as trainer:
        batch = trainkit.Batch.of([[5] * 999], [[5] * 999])
        step = Step(1, [batch], range(1), 999, 1, Cursor(), {}, ends_data=False)
        trainer._loop.engine.forward_backward(step, step_runner.Dropout(), None)
    assert [
        each for each in caplog.records if each.levelno == logging.WARNING and "999 tokens" in each.message
    ]
