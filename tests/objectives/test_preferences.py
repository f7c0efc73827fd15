"""The preference losses and their gradients, beside their formulas on transformers' logits."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import trainkit
from tests.marks import slow
from tests.objectives.support import (
    IN_FULL,
    LABELS,
    METHODS,
    PAIRS,
    RATE,
    SGD,
    follow,
    reply_logprobs,
    sequences_of,
    with_data,
)
from tests.tuning import write_rows
from trainkit.records import IGNORED
from trainkit.seeds import derive_seed


def odds(mean):
    return mean - torch.log(1 - mean.exp())


# w and lost are the replies' log-probabilities, rw and rl their log ratios, and nw and nl their lengths.
FORMULAS = {
    "type: dpo, beta: 0.3": lambda rw, rl, **_: -logsigmoid(0.3 * (rw - rl)).mean(),
    "type: dpo, loss_type: ipo, beta: 2": lambda rw, rl, nw, nl, **_: (
        (rw / nw - rl / nl - 0.25) ** 2
    ).mean(),
    "type: dpo, loss_type: [sigmoid_norm, sft], loss_weights: [2, 0.5]": lambda w, rw, rl, nw, nl, **_: (
        -2 * logsigmoid(0.1 * (rw / nw - rl / nl)).mean() - 0.5 * w.sum() / nw.sum()
    ),
    "type: dpo, precompute_ref_log_probs: true": lambda rw, rl, **_: -logsigmoid(0.1 * (rw - rl)).mean(),
    "type: cpo": lambda w, lost, nw, **_: -logsigmoid(0.1 * (w - lost)).mean() - w.sum() / nw.sum(),
    "type: cpo, loss_type: simpo, cpo_alpha: 0, beta: 2": lambda w, lost, nw, nl, **_: (
        -logsigmoid(2 * (w / nw - lost / nl) - 0.5).mean()
    ),
    "type: orpo, beta: 0.5": lambda w, lost, nw, nl, **_: (
        -w.sum() / nw.sum() - 0.5 * logsigmoid(odds(w / nw) - odds(lost / nl)).mean()
    ),
}


def summed(model, sequences):
    return torch.stack([reply_logprobs(model, *each).sum() for each in sequences])


@pytest.mark.parametrize(
    ("family", "objective"),
    [*(("llama", each) for each in FORMULAS), ("bart", "type: dpo, beta: 0.3"), slow("mixtral", "type: cpo")],
)
def test_a_pair_s_loss_follows_its_formula(make_tuning, family, objective):
    def loss_of(model, reference, batch):
        pairs = sequences_of(batch)
        sums, lengths = summed(model, pairs), torch.tensor([(each[2] != IGNORED).sum() for each in pairs])
        ratios = sums - summed(reference, pairs)
        values = {"w": sums[::2], "lost": sums[1::2], "rw": ratios[::2], "rl": ratios[1::2]}
        return FORMULAS[objective](**values, nw=lengths[::2], nl=lengths[1::2])

    keys = [
        *PAIRS,
        f"objective={{{objective}}}",
        *["training.router_aux_loss_coef=0"] * (family == "mixtral"),
    ]
    first, second = follow(with_data(make_tuning(family), family), keys, loss_of)
    if objective.endswith("beta: 0.3"):
        assert first.loss == pytest.approx(math.log(2)) and first.metrics["rewards/accuracies"] == 0
    margin = second.metrics["rewards/chosen"] - second.metrics["rewards/rejected"]
    assert second.metrics["rewards/margins"] == pytest.approx(margin, abs=1e-5)


def test_kto_takes_its_baseline_from_the_whole_step(make_tuning):
    def parts(sequence):
        _, inputs, labels = sequence
        first = int(np.argmax(labels != IGNORED))
        return inputs[: first + 1].tolist(), labels[labels != IGNORED].tolist()

    def loss_of(model, reference, batch):
        sequences, good = (
            sequences_of(batch),
            torch.tensor([each["label"] for each in batch.by_sequence["extra"]]),
        )
        ranked = sorted(map(parts, sequences), key=lambda each: derive_seed("|", *each[0], "|", *each[1]))
        crossed = [
            (None, [*prompt, *reply[:-1]], [IGNORED] * (len(prompt) - 1) + reply)
            for (prompt, _), (_, reply) in zip(ranked, ranked[1:] + ranked[:1], strict=True)
        ]
        baseline = (summed(model, crossed) - summed(reference, crossed)).mean().clamp(min=0).detach()
        gains = 0.4 * (summed(model, sequences) - summed(reference, sequences) - baseline)
        return torch.where(good, 1 - gains.sigmoid(), 0.2 * gains.sigmoid()).mean()

    keys = [*LABELS, "objective={type: kto, beta: 0.4, undesirable_weight: 0.2}", "training.batch_size=8"]
    assert follow(with_data(make_tuning()), keys, loss_of)[1].metrics["kl"] > 0.01


@pytest.mark.parametrize("keys", [(IN_FULL,), slow(("training.backend=transformers", IN_FULL))])
def test_a_reward_model_follows_transformers_classifier(make_tuning, keys):
    tuning = with_data(make_tuning())
    rows = [{"prompt": "red dog", "chosen": "rot Hund", "rejected": "Katze", "margin": 0.7}]
    rows += [{"prompt": "a cat runs", "chosen": "Katze rennt", "rejected": "Katze schläft", "margin": None}]
    write_rows(tuning.folder / "pairs.jsonl", rows)
    objective = "objective={type: reward, center_rewards_coefficient: 0.3}"
    tuning.train(
        *PAIRS, SGD, objective, *keys, "training.batch_size=2", "training.bucket_size=2", "report_every=1"
    )
    classifier = transformers.AutoModelForSequenceClassification
    model, tokenizer = (
        classifier.from_pretrained(tuning.base, num_labels=1),
        transformers.AutoTokenizer.from_pretrained(tuning.base),
    )
    model.config.pad_token_id, optimizer = None, torch.optim.SGD(model.parameters(), RATE)
    model.score.weight.detach().zero_()

    def reward(model, row, key):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[key]}]
        return model(torch.tensor([tokenizer.apply_chat_template(turns)["input_ids"]])).logits[0, 0]

    for logged in tuning.rows("train"):
        pairs = [
            (reward(model, row, "chosen"), reward(model, row, "rejected"), row["margin"] or 0) for row in rows
        ]
        loss = (
            sum(0.3 * (won + lost) ** 2 - logsigmoid(won - lost - margin) for won, lost, margin in pairs) / 2
        )
        assert logged["loss"] == pytest.approx(loss.item(), abs=1e-5) and "perplexity" not in logged
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    exported, report = classifier.from_pretrained(tuning.export("ours"), output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    with pytest.raises(trainkit.UserError, match="is a reward model, which cannot write text"):
        list(trainkit.predict(tuning.run, ["red"]))


def test_the_reference_of_an_adapter_that_goes_on_is_its_first_state(make_tuning):
    tuning = with_data(make_tuning())
    tuning.train(run="sft")
    tuning.train(*PAIRS, "objective.type=dpo", "training.train_from=sft", "report_every=1")
    losses = [each["loss"] for each in tuning.rows("train")]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6) and losses[-1] != pytest.approx(
        losses[0], abs=1e-3
    )
    assert tuning.rows("valid")[-1].keys() >= {"loss", "rewards/accuracies", "rewards/margins"}


def test_a_pair_s_prompt_goes_through_the_layers_once(make_tuning):
    with trainkit.Trainer(with_data(make_tuning()).recipe_file, METHODS["cpo"]) as trainer:
        (batch,), rows = next(trainer.batches()), []
        trainer.model.decoder.layers[0].register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
        trainer.step(batch)
    prompts = sum(int(np.argmax(labels != IGNORED)) + 1 for _, _, labels in sequences_of(batch)[1::2])
    assert rows[0] <= len(batch.inputs) - prompts
