import math
import os
from dataclasses import replace

import pytest
import torch

import trainkit
from tests.padded import padded_loss
from tests.ranks import on_ranks
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT
from trainkit import Batch, Trainer, UserError
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model

STILL = "training={dropout: 0, attention_dropout: 0}"
OWN = [
    Batch.of([[2, 5, 6], [2]], [[5, 6, 3], [3]], sources=[[4, 5], [6]]),
    Batch.of([[2, 7, 8, 9]], [[-100, 8, 9, 3]], sources=[[7, 7, 7]]),
]


def drive(recipe, overrides):
    with Trainer(recipe, overrides) as trainer:
        return [trainer.step(batches) for batches in trainer.batches()]


def test_driven_by_its_own_batches_it_is_the_run_of_train(project):
    keys = ["report_every=1", "training={valid_steps: 2, micro_batches_per_step: 2, num_workers: 1}"]
    project.train(*keys, run="whole")
    results = drive(project.recipe_file, keys)
    project.assert_same_run("run", "whole")
    for result, row in zip(results, project.rows("train"), strict=True):
        shared = {key: value for key, value in vars(result).items() if key != "tokens_per_second"}
        assert shared.pop("metrics") == {}
        assert shared == {key: row[key] for key in shared} and result.tokens_per_second > 0
    assert drive(project.recipe_file, keys) == []


def test_it_takes_packed_windows_and_counts_them_as_rows(project):
    keys = [*RUNNING_TEXT, "training={train_steps: 2, normalization: sents}"]
    project.train(*keys, run="whole")
    drive(project.recipe_file, keys)
    project.assert_same_run("run", "whole")


def test_it_trains_an_adapter_on_conversations(tuning):
    tuning.train(run="whole")
    drive(tuning.recipe_file, [])
    tuning.assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_rank_that_is_left_short_takes_its_filler(project):
    keys = ["training={micro_batches_per_step: 3, train_steps: 2, adam_eps: 0.01}"]
    project.train(*keys, run="whole")
    on_ranks(2, drive, project.recipe_file, keys)
    project.assert_same_curve("run", "whole")


def test_leaving_early_saves_and_train_goes_on_from_there(project):
    project.train(run="whole")
    with Trainer(project.recipe_file) as trainer:
        for batches in trainer.batches():
            if trainer.step_number == 3:
                break
            trainer.step(batches)
            trainer.validate()
    assert project.steps() == [3]
    project.train()
    project.assert_same_run("run", "whole")


def test_an_error_in_the_block_saves_nothing_and_frees_the_run(project):
    with pytest.raises(ZeroDivisionError), Trainer(project.recipe_file) as trainer:
        trainer.step(next(trainer.batches()))
        raise ZeroDivisionError
    assert project.steps() == []
    assert project.train().step == 6


def test_your_own_batches_give_the_padded_models_perplexity(project):
    with Trainer(project.recipe_file, [STILL]) as trainer:
        trainer.step(OWN[0])
        folder, (scores,) = trainer.save(), trainer.validate()
        assert trainer.save() == folder
        model = read_model(open_model(str(folder)), torch.device("cpu"))
        assert scores["nll"] == pytest.approx(trainkit.evaluate(folder, "valid.src", "valid.tgt")["nll"])
        result = trainer.step(OWN)
    nll = sum(padded_loss(model, each)[1].item() for each in OWN) / 7
    assert (result.step, result.tokens) == (2, 7) and result.perplexity == pytest.approx(math.exp(nll), 1e-5)


def own_steps(recipe, overrides, shares):
    with Trainer(recipe, overrides) as trainer:
        own = [OWN[each] for each in shares[int(os.environ.get("RANK", 0))]]
        return [trainer.step(own).loss for _ in range(2)]


@pytest.mark.parametrize(
    ("layout", "shares"),
    [
        ("zero_stage: 1", [[0], [1]]),
        pytest.param("tensor_parallel_size: 2", [[0, 1], [0, 1]], marks=pytest.mark.slow),
    ],
)
def test_ranks_with_their_own_batches_make_the_update_of_one_process(project, layout, shares):
    keys = [STILL, "training.adam_eps=0.01"]
    alone = own_steps(project.recipe_file, [*keys, "training.model_path=alone"], [[0, 1]])
    for losses in on_ranks(2, own_steps, project.recipe_file, [*keys, f"training={{{layout}}}"], shares):
        assert losses == pytest.approx(alone, abs=1e-5)
    project.assert_same_curve("run", "alone")


def test_wrong_batches_are_refused_and_cost_no_step(project):
    wrong = {
        "token ids from 0": Batch.of([[2]], [[10**6]], [[4]]),
        "must be token ids": Batch.of([[2.5]], [[3]], [[4]]),
        "need sources": Batch.of([[2]], [[3]]),
        "at least one token, as": Batch.of([[2]], [[3]], [[]]),
        "carries a loss": Batch.of([[2]], [[-100]], [[4]]),
        "context_length is 20": Batch.of([[2] * 21], [[3] * 21], [[4]]),
        "not dict": {"input_ids": [2]},
        "numpy arrays": replace(OWN[0], labels=torch.from_numpy(OWN[0].labels)),
        "one entry for each sequence": replace(OWN[0], source_lengths=OWN[1].source_lengths),
        "rows count its examples": replace(OWN[0], rows=0),
    }
    with Trainer(project.recipe_file, ["training={context_length: 20, train_steps: 1}"]) as trainer:
        for message, batch in wrong.items():
            with pytest.raises(UserError, match=message):
                trainer.step(batch)
        assert trainer.step(OWN).step == 1 and trainer.is_finished
        with pytest.raises(UserError, match="finished at step 1"):
            trainer.step(OWN)
    with pytest.raises(UserError, match="one label for each input"):
        Batch.of([[2, 3]], [[3]])


def refusal_and_next_step(recipe):
    with Trainer(recipe) as trainer:
        with pytest.raises(UserError) as refusal:
            trainer.step([OWN[0], Batch.of([[2]], [[10**6]], [[4]])][int(os.environ["RANK"])])
        return str(refusal.value), trainer.step(OWN).step


def test_one_ranks_wrong_batch_is_refused_on_all_and_they_stay_in_step(project):
    for message, step in on_ranks(2, refusal_and_next_step, project.recipe_file):
        assert message.startswith("rank 1: a batch's labels") and step == 1


def test_tensors_and_generators_do_for_lists(project):
    ids = torch.tensor([[2, 5, 6, 3], [2, 7, 8, 3]])
    sides = ids[:, :-1], ids[:, 1:], ids[:, 1:3]
    with Trainer(project.recipe_file) as one, Trainer(project.recipe_file, ["training.model_path=2"]) as two:
        given = one.step(Batch.of(*sides) for _ in range(2))
        assert given.loss == two.step([Batch.of(*(each.tolist() for each in sides))] * 2).loss


def test_a_recipe_or_overrides_of_the_wrong_kind_get_a_mend(project):
    with pytest.raises(UserError, match="pass a list"):
        Trainer(project.recipe_file, "seed=1")
    with pytest.raises(UserError, match="not list"):
        Trainer(["seed=1"])


def test_it_needs_a_block_and_starts_no_ranks(project):
    with pytest.raises(UserError, match="in a block"):
        Trainer(project.recipe_file, LANGUAGE_MODEL).step(OWN)
    with pytest.raises(UserError, match="torchrun"), Trainer(project.recipe_file, ["training.world_size=2"]):
        pass
