"""GRPO and distillation, beside their formulas on transformers' logits, and GRPO's rewards."""

import copy
import json
from fractions import Fraction

import pytest
import torch
import transformers

import trainkit
from tests.hf_models import load_oracle
from tests.marks import slow
from tests.objectives.support import (
    DISTILL,
    GRPO,
    METHODS,
    SGD,
    follow,
    reply_logits,
    reply_logprobs,
    sequences_of,
    with_data,
)
from tests.tuning import write_published, write_rows
from trainkit.records import IGNORED
from trainkit.rewards import Sample, load_rewards
from trainkit.scores import final_number

BOTH = "rewards: [rewards.py:vowels, rewards.py:short], reward_weights: [0.5, 2]"


def last_call(tuning):
    return json.loads(tuning.lines("calls.jsonl")[-1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7, "scale_rewards": "batch"},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.5, "use_bias_correction_kl": False},
        {"num_iterations": 3, "epsilon": 0.02, "epsilon_high": 0.03, "mask_truncated_completions": True},
        {
            "num_iterations": 3,
            "epsilon": 0.02,
            "beta": 0.5,
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
        },
    ],
    ids=str,
)
def test_grpo_follows_its_formula(make_tuning, options):
    tuning, samplers = with_data(make_tuning()), {}
    tokenizer, get = transformers.AutoTokenizer.from_pretrained(tuning.base), options.get
    # A third of all tokens end a reply, so that samples differ in length.
    ends = list(range(5, tuning.tokens, 3))
    (tuning.base / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "top_k": 1}))
    ends += tokenizer.convert_tokens_to_ids([tokenizer.eos_token, "<|im_end|>"])

    def loss_of(model, reference, batch):
        prompts, replies = last_call(tuning)
        sampler = samplers.setdefault(id(batch), (batch, copy.deepcopy(model)))[1]
        rewards = torch.tensor(
            [0.5 * (sum(each) % 7) - (each[0] % 3 > 0) * len(each) / 2 for each in replies]
        )
        rewards, scale = rewards.view(-1, 3), get("scale_rewards", "group")
        spread = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}[
            scale
        ]
        terms = []
        for prompt, reply, advantage in zip(
            prompts, replies, ((rewards - rewards.mean(1, keepdim=True)) / spread).ravel(), strict=True
        ):
            ids = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True
            )["input_ids"]
            sequence = None, ids + reply[:-1], [IGNORED] * (len(ids) - 1) + reply, get("temperature", 1)
            now, old, first = (reply_logprobs(each, *sequence) for each in (model, sampler, reference))
            change = now - old.detach()
            ratio = (change.mean() if "importance_sampling_level" in options else change).exp().expand_as(now)
            clipped = ratio.clamp(1 - get("epsilon", 0.2), 1 + get("epsilon_high", get("epsilon", 0.2)))
            kl = ((first - now).exp() - (first - now) - 1) * (
                change.exp() if get("use_bias_correction_kl", True) else 1
            )
            if reply[-1] in ends or not get("mask_truncated_completions"):
                terms.append(get("beta", 0) * kl - torch.min(ratio * advantage, clipped * advantage))
        if get("loss_type") == "grpo":
            return sum(each.mean() for each in terms) / len(replies)
        return torch.cat(terms).sum() / (len(replies) * 5 if get("loss_type") else sum(map(len, terms)))

    keys = [GRPO, f"objective={{{BOTH}}}", f"objective={json.dumps(options)}", "data.valid="]
    metrics = follow(tuning, keys, loss_of, get("num_iterations", 1))[-1].metrics
    _, replies = last_call(tuning)
    assert len({tuple(each) for each in replies}) > 6
    assert metrics["completions/mean_length"] == pytest.approx(sum(map(len, replies)) / 12)
    assert metrics["rewards/vowels/mean"] == pytest.approx(sum(sum(each) % 7 for each in replies) / 12)
    assert metrics.get("clip_ratio/region_mean", 1) > 0


@pytest.mark.parametrize(
    ("family", "beta", "temperature", "sft_weight"),
    [("llama", 0, 2, 0.3), ("llama", 1, 1, 0), ("gemma2", 0.3, 0.8, 0), slow("bart", 0, 1, 0)],
)
def test_distillation_follows_its_formula(make_tuning, family, beta, temperature, sft_weight):
    tuning = with_data(make_tuning(family), family)
    teacher = load_oracle(tuning.folder / "teacher").requires_grad_(False)

    def loss_of(model, _, batch):
        ours, theirs = (
            torch.cat([reply_logits(each, *one) for one in sequences_of(batch)]) for each in (model, teacher)
        )
        p, q = ((each[:, : ours.shape[1]] / temperature).softmax(1) for each in (ours, theirs))
        m = beta * q + (1 - beta) * p

        def kl(first, second):
            return (first * (first / second).log()).sum(1).mean()

        divergence = {0: kl(q, p), 1: kl(p, q)}.get(beta, beta * kl(q, m) + (1 - beta) * kl(p, m))
        labels = torch.tensor(batch.labels[batch.labels != IGNORED]).long()
        return divergence + sft_weight * torch.nn.functional.cross_entropy(ours, labels)

    options = f"objective={{beta: {beta}, temperature: {temperature}, sft_weight: {sft_weight}}}"
    follow(
        tuning,
        [DISTILL, options, "training={dropout: 0, attention_dropout: 0, activation_dropout: 0}"],
        loss_of,
    )
    row = tuning.rows("valid")[-1]
    assert row["perplexity"] == pytest.approx(
        trainkit.evaluate(tuning.run, "valid.jsonl", metrics=[])["perplexity"], rel=1e-4
    )
    assert row["loss"] != pytest.approx(row["nll"], abs=1e-3)


def test_a_teacher_with_another_tokenizer_is_refused(make_tuning):
    tuning = make_tuning()
    write_published(tuning.folder / "teacher", tokenizer="bytes")
    with pytest.raises(trainkit.UserError, match=r"teacher_model_name_or_path: .* different vocabulary"):
        trainkit.check(tuning.recipe_file, [DISTILL])


def test_grpo_learns_what_is_rewarded_and_the_report_shows_its_samples(make_tuning):
    tuning = with_data(make_tuning())
    objective = "objective={type: grpo, rewards: {regex: '^\\s*[a-h]'}, max_completion_length: 2}"
    tuning.train(objective, "training.train_steps=12", "training.learning_rate=0.03")
    rewards = [each["reward"] for each in tuning.rows("train")]
    assert rewards[-1] > rewards[0] + 0.3 and tuning.rows("valid")[-1]["reward"] > rewards[0] + 0.3
    assert len(tuning.rows("completions")[-1]["samples"]) == 8
    page = trainkit.report(tuning.run, tuning.folder / "report.html").read_text()
    assert "Samples of one prompt, at step 12" in page and "Validation reward" in page
    assert "Validation perplexity" not in page


@pytest.mark.parametrize(
    "keys", [(), slow(("training.backend=transformers",)), slow(("training.use_dora=true",))]
)
def test_a_16_bit_base_samples_and_learns_as_its_copy_in_fp32_does(make_tuning, keys):
    tuning, keys = with_data(make_tuning(dtype=torch.bfloat16)), (*METHODS["grpo"], SGD, *keys)
    tuning.train(*keys, run="narrow")
    load_oracle(tuning.base).save_pretrained(tuning.base)
    tuning.train(*keys)
    tuning.assert_same_curve("run", "narrow", 1e-4)


def test_a_translation_model_is_rewarded_by_chrf(project):
    project.train(run="first")
    keys = "training={train_from: first, reset_optim: all, train_steps: 2}", "valid_metrics=chrf"
    project.train(
        *keys, "objective={type: grpo, rewards: [chrf, bleu], num_generations: 2, max_completion_length: 6}"
    )
    assert 0 < project.rows("train")[-1]["rewards/chrf/mean"] < 1
    assert project.rows("valid")[-1].keys() >= {"reward", "chrf"}


@pytest.mark.slow
def test_a_reward_model_scores_samples_as_its_export_does(make_tuning):
    tuning = with_data(make_tuning("qwen2"), "qwen2")
    # It was trained on shorter texts than it now scores, and on none with a system turn.
    tuning.train(*METHODS["reward"], "training.context_length=96", run="judge")
    system = {"role": "system", "content": " ".join(["red dog"] * 8)}
    plan = trainkit.check(tuning.recipe_file, [GRPO, "objective.rewards={model: judge}"])
    held = sum(each.nbytes for each in load_oracle(tuning.base).parameters())
    assert plan["memory_bytes"]["reward_models"] == pytest.approx(held, rel=0.01)
    tuning.train(
        GRPO,
        "objective.rewards={model: judge}",
        "training.train_steps=1",
        f"inference.system_prompt={system['content']}",
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tuning.export("hf", "judge"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.folder / "hf")
    for each in tuning.rows("completions")[0]["samples"]:
        turns = [
            system,
            {"role": "user", "content": each["prompt"]},
            {"role": "assistant", "content": each["completion"]},
        ]
        expected = model(torch.tensor([tokenizer.apply_chat_template(turns)["input_ids"]])).logits.item()
        assert each["reward"] == pytest.approx(expected, abs=1e-3) and abs(expected) > 1e-3


FAULTY = """
def picky(completions, number, trainer_state, log_metric):
    log_metric("seen", len(completions))
    return [{} if each == 3 and trainer_state.global_step else 1 for each in number]
"""


@pytest.mark.parametrize(
    ("value", "message"),
    [("1 / 0", r"raised ZeroDivisionError: division by zero \(line 4\)"), ("float('nan')", "returned nan")],
)
def test_a_reward_that_fails_is_named_with_its_sample_and_no_step_is_lost(make_tuning, value, message):
    tuning = make_tuning()
    write_rows(tuning.folder / "train.jsonl", ({"prompt": "red " * at, "number": at} for at in range(1, 5)))
    (tuning.folder / "faulty.py").write_text(FAULTY.format(value))
    keys = GRPO, "objective.rewards=faulty.py:picky", SGD, "data.valid=", "training.bucket_size=4"
    with pytest.raises(
        trainkit.RunError, match=rf"the reward picky {message}.*train.jsonl:3 and the completion"
    ):
        tuning.train(*keys)
    assert tuning.steps() == [1]
    (tuning.folder / "faulty.py").write_text(FAULTY.format(0))
    tuning.train(*keys)
    assert tuning.rows("train")[-1]["seen"] == 12


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It is 48/2 = <<48/2=24>>24.\n#### 1,200", 1200),
        ("10-3", 3),
        ("so x = -3.50.", -3.5),
        ("\\boxed{7} of 9", 7),
        ("1,2,34", 34),
        ("none", None),
        ("\\boxed{\\frac{1}{4}} and 7", 0.25),
        ("3/2", 1.5),
        ("\\boxed{2\\sqrt{3}}", None),
        ("2\\sqrt{3}", None),
        ("x^2", None),
        ("The answer is .5", 0.5),
        ("It is -$5", -5),
        ("\\boxed{1{,}000}", 1000),
        ("\\boxed{\\$1\\,000 \\text{ a year}}", 1000),
        ("#### Step 1\n#### 2. Add\nSo it is 18", 18),
        ("#### 18\nCheck: 9 + 9", 18),
        ("1e-05", Fraction(1, 100000)),
        ("2.5E3", 2500),
        ("2e3x or 4 eggs", 4),
        ("1 1/2", None),
        ("1\\frac{1}{2}", None),
        ("#### 1 000", None),
        ("1 000", None),
        ("1\N{NO-BREAK SPACE}000", 1000),
        ("1 000 or 7", 7),
        ("#### 3 + 4 = 7", 7),
        ("#### 18 eggs, as 9 = 18 / 2", 18),
        ("\\boxed{\\dfrac12}", 0.5),
        ("\\boxed{x = -5}", -5),
        ("\\boxed{90^\\circ}", 90),
        ("<answer>about -4 cats</answer> of 9", -4),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize("name", ["exact_match", "final_number"])
def test_a_truncated_sample_has_given_no_answer(name):
    (reward,) = load_rewards([name], torch.device("cpu"))
    samples = [
        Sample(text, [], is_truncated, {"reference": "42"})
        for text, is_truncated in [("42", False), ("42", True), ("41", False)]
    ]
    assert reward(samples, {}).tolist() == [1, 0, 0]


def test_a_trainer_generates_from_its_current_weights(make_tuning):
    tuning = make_tuning()
    with trainkit.Trainer(tuning.recipe_file, ["training.use_dora=true"]) as trainer:
        before = trainer.generate(["red dog"])
        for batches in trainer.batches():
            trainer.step(batches)
        after = trainer.generate(["red dog", [{"role": "user", "content": "red dog"}]])
    assert (
        after == [next(trainkit.predict(tuning.run, ["red dog"])).replace("｟newline｠", "\n")] * 2
        and before != after[:1]
    )
