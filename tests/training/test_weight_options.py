"""Freezing, the prior, the estimator, pretrained rows and `update_vocab`, on any layout and bad input."""

import gzip

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import trainkit
from tests.marks import slow
from tests.padded import make_batch
from tests.ranks import train_on
from tests.support import LANGUAGE_MODEL, SUBWORDS, write_lines
from tests.textbook import PLAIN, SCORED, Textbook, estimates, train_prior, write_scores
from trainkit.errors import UserError
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model

STILL = (*PLAIN, "training={train_steps: 1, learning_rate: 1e-30}")
FROM_FIRST = "training={train_from: first, reset_optim: all}"
TABLE = "decoder.embeddings.weight"
FROZEN_ENCODER = ("training.freeze_encoder=true", "model.embeddings.freeze_word_vecs_enc=true")
FROZEN_STACKS = (
    *FROZEN_ENCODER,
    "training.freeze_decoder=true",
    "model.embeddings.freeze_word_vecs_dec=true",
)
ESTIMATOR = (*SCORED, "model.add_estimator=true", "training.learning_rate=0.02")


def all_at_once(project):
    """One corpus has no scores, so some micro-batches have none."""
    write_scores(project)
    return (
        *PLAIN,
        *train_prior(project),
        *ESTIMATOR,
        *FROZEN_ENCODER,
        "data.other={path_src: valid.src, path_tgt: valid.tgt}",
        "training={lm_prior_lambda: 0.5, lm_prior_tau: 2, micro_batches_per_step: 3, max_grad_norm: 1}",
        "training={average_decay: 0.1, batch_size: 23}",
    )


@pytest.mark.parametrize(
    "layout",
    [
        slow("tensor_parallel_size: 2, sequence_parallel_size: 2, world_size: 4"),
        "pipeline_parallel_size: 2, pipeline_schedule: gpipe, world_size: 2",
        pytest.param("world_size: 2", marks=pytest.mark.slow),
        pytest.param("zero_stage: 1, world_size: 2", marks=pytest.mark.slow),
        pytest.param("zero_stage: 3, world_size: 2", marks=pytest.mark.slow),
        pytest.param("sequence_parallel_size: 3, world_size: 3", marks=pytest.mark.slow),
        pytest.param("pipeline_parallel_size: 2, zero_stage: 2, world_size: 4", marks=pytest.mark.slow),
    ],
)
def test_every_layout_gives_the_model_of_one_process(project, layout):
    keys = all_at_once(project)
    project.train(*keys, run="alone")
    train_on(int(layout[-1]), project, *keys, f"training={{{layout}}}")
    project.assert_same_curve("run", "alone")


def test_such_a_run_resumes_bit_for_bit(project):
    keys = (*all_at_once(project), "training={optim: adam, learning_rate: 0.001, valid_steps: 1}")
    project.train(*keys, run="whole")
    project.train(*keys, "training.train_steps=1")
    project.train(*keys)
    project.assert_same_run("run", "whole")
    assert not [name for name in project.tensors() if name.startswith("optimizer.encoder.")]


def test_a_resume_can_freeze_and_thaw(project):
    for steps, keys in ((2, ()), (4, FROZEN_ENCODER), (6, ())):
        project.train(
            f"training.train_steps={steps}", "training.optim=adamw", "training.weight_decay=0.1", *keys
        )
    two, four, six = (project.tensors(step, part="model") for step in (2, 4, 6))
    assert all(two[name].equal(four[name]) == name.startswith("encoder.") for name in two)
    assert not any(four[name].equal(six[name]) for name in four)


def test_a_tied_weight_is_frozen_in_all_its_uses_with_a_notice(project, caplog):
    keys = ("model.share_decoder_embeddings=true", "model.embeddings.freeze_word_vecs_dec=true")
    Textbook(frozen=lambda name: name == TABLE).assert_matches(project, *keys)
    assert "also freezes the weight of generator" in caplog.text
    plan = trainkit.check(project.recipe_file, [*PLAIN, *keys])
    assert plan["parameters"] - plan["trained_parameters"] == project.tensors(part="model")[TABLE].numel()


def test_a_frozen_stack_gets_no_adapter(project):
    project.train(run="first")
    project.train(FROM_FIRST, "training={lora_layers: all-linear, freeze_encoder: true}")
    assert {name.partition(".")[0] for name in project.tensors(part="model")} == {"decoder"}


def test_an_estimator_is_added_to_a_frozen_model_and_predicts(project):
    write_scores(project)
    project.train(run="first")
    project.train(*PLAIN[:2], FROM_FIRST, *ESTIMATOR, *FROZEN_STACKS)
    before, now = project.tensors(run="first", part="model"), project.tensors(part="model")
    assert all(now[name].equal(before[name]) for name in before) and len(now) == len(before) + 6
    stored = open_model(project.run)
    (line,) = trainkit.predict(project.run, ["red dog"], with_score=True, max_length=3)
    text, _, estimate = line.split("\t")
    source, target = stored.description.codec.vocabularies.values()
    batch = make_batch([source.ids_of(["red", "dog"])], [target.ids_of([*text.split(), "</s>"])])
    expected = estimates(read_model(stored, torch.device("cpu")), batch)
    assert float(estimate) == pytest.approx(expected.item(), abs=1e-4)


def test_the_prior_reads_its_own_start_token(project):
    keys = (*STILL, *train_prior(project), "decoder_start_token=</s>", "training.batch_type=sents")
    project.write_pairs("train", [("dog", "Hund")])
    project.train(*keys, "training.lm_prior_lambda=1")
    ours, teacher = (read_model(open_model(each), torch.device("cpu")) for each in ("run", "prior"))
    words = open_model("run").description.codec.output_vocabulary
    own, theirs = (
        make_batch(source, [words.ids_of(["Hund", "</s>"])]) for source in ([[words["dog"]]], None)
    )
    own.inputs[0] = words["</s>"]
    found, wanted = ours.generator(ours(own)).softmax(1), teacher.generator(teacher(theirs)).softmax(1)
    (row,) = project.rows("train")
    assert row["loss"] - row["nll"] == pytest.approx(
        (wanted * (wanted / found).log()).sum().item() / 2, rel=1e-4
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (FROZEN_STACKS, "leaves no weight to train"),
        (("training={lm_prior_model: first, lm_prior_lambda: 1}",), "is a translation model"),
        (("training={lm_prior_model: ./absent, lm_prior_lambda: 1}",), "lm_prior_model: .*absent"),
        ((*ESTIMATOR, "training.train_from=first"), "set training.reset_optim: all"),
        ((*ESTIMATOR, FROM_FIRST, "training.lora_layers=mlp"), "add_estimator: cannot be combined"),
        ((FROM_FIRST, "training={update_vocab: true, lora_layers: mlp}"), "update_vocab: works for"),
        (("training.pre_word_vecs_dec=absent.txt",), "pre_word_vecs_dec: no such file"),
    ],
)
def test_what_cannot_work_is_refused(project, keys, message):
    write_scores(project)
    project.train("training.train_steps=1", run="first")
    with pytest.raises(UserError, match=message):
        project.train(*keys)
    assert not project.steps()


def test_a_prior_with_another_vocabulary_is_refused(project):
    project.train(*LANGUAGE_MODEL, run="first")
    with pytest.raises(UserError, match=r"a different vocabulary .* its token 4 is"):
        project.train("training={lm_prior_model: first, lm_prior_lambda: 1}")


def vector(word, width=32, value="0.25"):
    return " ".join([word, *[value] * width])


@pytest.mark.parametrize(
    "content",
    [
        f"3 32\n{vector('other')} \n{vector('grün')} \n{vector('grün', value='9')} \n".encode(),
        f"{vector('other')}\r\n\r\n{vector('grün . .', value='9')}\r\n{vector('grün')}".encode("utf-16"),
        gzip.compress(vector("grün", value="2.5e-1").replace(" ", "\t").encode()),
    ],
    ids=["word2vec", "GloVe from Windows", "tabs, compressed"],
)
def test_word_vectors_are_read_as_people_save_them(project, content):
    (project.folder / "vectors").write_bytes(content)
    project.train(*STILL, "training.pre_word_vecs_dec=vectors")
    rows = (project.tensors(part="model")[TABLE] == 0.25).all(1).nonzero().flatten().tolist()
    assert rows == [open_model("run").description.codec.output_vocabulary["grün"]]


@pytest.mark.parametrize("suffix", ["pt", "npy", "safetensors"])
def test_a_matrix_gives_the_rows_in_order(project, suffix):
    matrix, path = torch.arange(16 * 32.0).view(16, 32) / 512, project.folder / f"rows.{suffix}"
    {
        "pt": torch.save,
        "npy": lambda m, to: np.save(to, m.numpy()),
        "safetensors": lambda m, to: save_file({"m": m}, to),
    }[suffix](matrix, path)
    project.train(*STILL, f"training.pre_word_vecs_dec={path}")
    torch.testing.assert_close(project.tensors(part="model")[TABLE], matrix)


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("v.txt", [vector("other", 50)], "v.txt:1: this vector has 50 numbers, but .* is 32"),
        ("v.txt", [vector("other"), vector("Hund", 31)], "v.txt:2: this vector has 31"),
        ("v.txt", [vector("Hund", value="nan")], "'nan' is not a finite number"),
        ("v.txt", [vector("Hund", value="0,25")], "'0,25' is not a finite number"),
        ("v.txt", [vector("other")], "for none of"),
        ("v.txt", ["2 32", vector("Hund")], "promises 2 vectors, but it has 1"),
        ("v.pt", ["text"], "is damaged"),
        ("v.npy", ["text"], "is damaged"),
    ],
)
def test_bad_vectors_are_refused(project, name, lines, message):
    write_lines(project.folder / name, lines)
    with pytest.raises(UserError, match=message):
        project.train(f"training.pre_word_vecs_dec={name}")


def test_update_vocab_carries_every_row_by_its_token_and_resumes(project):
    project.train(run="first")
    pairs = [("bird sleeps dog dog", "Vogel Hund Hund schläft")] * 9
    project.write_pairs("new", pairs)
    keys = (
        "data=",
        "data={new: {path_src: new.src, path_tgt: new.tgt}}",
        "eos_token=<end>",
        "training={train_from: first, reset_optim: states, update_vocab: true}",
    )
    project.train(*keys, "training={reset_optim: all, train_steps: 1, learning_rate: 1e-30}", run="still")
    old, new = (open_model(each).description.codec.vocabularies for each in ("first", "still"))
    before, now = (project.tensors(run=each, part="model") for each in ("first", "still"))
    for name in ("encoder.embeddings.weight", TABLE, "generator.weight", "generator.bias"):
        side, words = ("src", ["dog", "sleeps"]) if name.startswith("enc") else ("tgt", ["Hund", "schläft"])
        expected = before.pop(name)[old[side].ids_of([*words, "</s>"])]
        torch.testing.assert_close(now.pop(name)[new[side].ids_of([*words, "<end>"])], expected)
    torch.testing.assert_close(now, before)
    project.train(*keys, "training.train_steps=10", run="whole")
    project.train(*keys, "training.train_steps=8")
    project.train(*keys, "training.train_steps=10")
    project.assert_same_run("run", "whole")
    assert [row["step"] for row in project.rows("train")] == [8, 10]


def test_update_vocab_asks_which_subword_model(project):
    project.train(*SUBWORDS, run="first")
    keys = (FROM_FIRST, "training.update_vocab=true", *SUBWORDS)
    with pytest.raises(UserError, match=r"needs transforms_configs\.sentencepiece\.src_subword_model"):
        project.train(*keys)
    project.train(*keys, "transforms_configs.sentencepiece.src_subword_model=new.model")
    assert (project.folder / "new.model").is_file() and project.steps() == [6]
