"""Data for post-training, and a plain loop in transformers that takes one sequence at a time."""

import copy

import numpy as np
import torch

import trainkit
from tests.hf_models import load_oracle
from tests.support import sentence_pairs
from tests.tuning import write_published, write_rows
from trainkit.records import IGNORED

RATE = 0.05
SGD = f"training={{optim: sgd, learning_rate: {RATE}, max_grad_norm: 0, train_steps: 2, epochs: null}}"
IN_FULL = "training.lora_layers=[]"
PAIRS = "data.main.path=pairs.jsonl", "data.valid.path=valid_pairs.jsonl"
LABELS = "data.main.path=labels.jsonl", "data.valid.path=valid_pairs.jsonl"

REWARDS = """
import json


def vowels(completions, completion_ids, **others):
    with open("calls.jsonl", "a") as file:
        file.write(json.dumps([others["prompts"], completion_ids]) + "\\n")
    return [sum(each) % 7 for each in completion_ids]


def graded(solution):
    return solution


async def short(completion_ids):
    return [None if each[0] % 3 == 0 else -len(each) / 4 for each in completion_ids]
"""
GRPO = "objective={type: grpo, rewards: [rewards.py:vowels], num_generations: 3, max_completion_length: 5}"
DISTILL = "objective={type: distill, teacher_model_name_or_path: teacher}"

METHODS = {
    "dpo": (*PAIRS, "objective={type: dpo, beta: 0.5, loss_type: [sigmoid, sft]}"),
    "cached dpo": (*PAIRS, "objective={type: dpo, precompute_ref_log_probs: true}"),
    "cpo": (*PAIRS, "objective.type=cpo"),
    "orpo": (*PAIRS, "objective.type=orpo"),
    "kto": (*LABELS, "objective.type=kto"),
    "reward": (*PAIRS, "objective.type=reward"),
    "grpo": (GRPO, "objective={beta: 0.1, num_iterations: 2, scale_rewards: batch}"),
    "distill": (DISTILL,),
    "mixed distill": (DISTILL, "objective={lmbda: 0.5, beta: 0.5, max_completion_length: 4}"),
    "on-policy distill": (DISTILL, "objective={lmbda: 1, beta: 1, max_completion_length: 4}"),
}


def with_data(tuning, family="llama", rows=48, **config):
    """Adds preferences, labelled replies, rewards and a teacher to a project."""
    for stem, count in (("pairs", rows), ("valid_pairs", 5)):
        others = sentence_pairs(count, seed=count + 1)
        pairs = zip(sentence_pairs(count, seed=count), others, strict=True)
        table = [
            {"prompt": ask, "chosen": say, "rejected": f"{wrong} Haus"} for (ask, say), (_, wrong) in pairs
        ]
        write_rows(tuning.folder / f"{stem}.jsonl", table)
    labelled = enumerate(sentence_pairs(rows, seed=3))
    table = ({"prompt": ask, "completion": say, "label": at % 3 > 0} for at, (ask, say) in labelled)
    write_rows(tuning.folder / "labels.jsonl", table)
    write_rows(
        tuning.folder / "train.jsonl",
        ({"prompt": ask, "response": say} for ask, say in sentence_pairs(rows, 4)),
    )
    (tuning.folder / "rewards.py").write_text(REWARDS)
    write_published(tuning.folder / "teacher", family, spare_rows=8, seed=5, **config)
    return tuning


def sequences_of(batch):
    """Each as its source, inputs and labels."""
    ends = np.cumsum(batch.target_lengths)[:-1]
    sources = [None] * len(batch.target_lengths)
    if batch.source is not None:
        sources = np.split(batch.source, np.cumsum(batch.source_lengths)[:-1])
    return list(zip(sources, np.split(batch.inputs, ends), np.split(batch.labels, ends), strict=True))


def reply_logits(model, source, inputs, labels):
    """[supervised tokens, vocabulary]"""
    ids = torch.tensor(inputs)[None].long()
    keys = {"input_ids": ids} if source is None else {"input_ids": torch.tensor(source)[None].long()}
    keys |= {} if source is None else {"decoder_input_ids": ids}
    return model(**keys).logits[0][torch.tensor(np.asarray(labels) != IGNORED)]


def reply_logprobs(model, source, inputs, labels, temperature=1.0):
    ids = torch.tensor([each for each in labels if each != IGNORED]).long()
    return (reply_logits(model, source, inputs, labels) / temperature).log_softmax(1)[range(len(ids)), ids]


def follow(tuning, keys, loss_of, updates=1):
    """Takes two steps in trainkit, and the same by `loss_of(model, reference, batch)`. Returns ours."""
    model, results = load_oracle(tuning.base), []
    reference, optimizer = (
        copy.deepcopy(model).requires_grad_(False),
        torch.optim.SGD(model.parameters(), RATE),
    )
    with trainkit.Trainer(tuning.recipe_file, [SGD, IN_FULL, *keys]) as trainer:
        for (batch,) in trainer.batches():
            results.append(trainer.step(batch))
            losses = []
            for _ in range(updates):
                optimizer.zero_grad()
                losses.append(loss := loss_of(model, reference, batch))
                loss.backward()
                optimizer.step()
            torch.testing.assert_close(
                results[-1].loss, torch.stack(losses).mean().item(), atol=1e-4, rtol=1e-4
            )
    ours = load_oracle(tuning.export("ours")).state_dict()
    torch.testing.assert_close(ours, model.state_dict(), atol=1e-4, rtol=0)
    assert max((ours[name] - each).abs().max() for name, each in reference.state_dict().items()) > 1e-3
    return results
