"""TRL's layouts of preferences and prompts, as `preview` shows them."""

import pytest

import trainkit
from tests.support import write_lines
from tests.tuning import write_rows
from trainkit.cli.rendering import preview_lines

ASK = {"role": "user", "content": "red dog"}
GOOD, BAD = ({"role": "assistant", "content": each} for each in ("rot Hund", "Katze"))
PLAIN = {"prompt": "red dog", "chosen": "rot Hund", "rejected": "Katze"}
GRPO = "objective={type: grpo, rewards: exact_match}"


@pytest.fixture
def examples(make_tuning):
    tuning = make_tuning()

    def preview(rows, *keys):
        write_rows(tuning.folder / "train.jsonl", rows)
        return trainkit.preview(tuning.recipe_file, ["data.valid=", "training.epochs=1", *keys])

    return preview


def trained(example, key="segments"):
    return "".join(each["text"] for each in example[key] if each["trained"]).strip()


def test_every_layout_of_a_pair_gives_the_same_tokens(examples):
    shown = examples([PLAIN], "objective.type=dpo")
    (expected,) = shown["examples"]
    assert trained(expected).startswith("rot Hund") and trained(expected, "rejected_segments").startswith(
        "Katze"
    )
    assert "  The rejected reply" in preview_lines(shown)
    for row in (
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "red dog", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "score_chosen": 8},
        {"prompt": "red dog", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASK], "chosen": "rot Hund", "rejected": "Katze"},
        {"Question": "red dog", "Chosen": "rot Hund", "Rejected": "Katze", "system": ""},
        {"input": "red dog", "chosen": "rot Hund", "rejected": "Katze"},
        {"messages": [ASK], "chosen": "rot Hund", "rejected": "Katze"},
        {"messages": [ASK, GOOD], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"conversations": [{"from": "human", "value": "red dog"}], "chosen": GOOD, "rejected": BAD},
        {"instruction": "red dog", "input": "", "chosen": "rot Hund", "rejected": "Katze"},
    ):
        assert examples([row], "objective.type=dpo")["examples"] == [expected], row
    fields = "data.main.fields={prompt: q, chosen: a, rejected: b}"
    assert examples([{"q": "red dog", "a": "rot Hund", "b": "Katze"}], "objective.type=dpo", fields)[
        "examples"
    ] == [expected]


def test_only_the_last_reply_of_a_pair_is_scored(examples):
    for row in (
        {**PLAIN, "history": [["cat", "Haus"]]},
        {"chosen": [ASK, BAD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]},
    ):
        (example,) = examples([row], "objective.type=orpo")["examples"]
        assert sum(each["trained"] for each in example["segments"]) == 1


def test_the_common_words_of_two_texts_are_their_prompt(examples):
    (example,) = examples([{"chosen": "the dog runs", "rejected": "the dog rests"}], "objective.type=dpo")[
        "examples"
    ]
    assert example["segments"][0]["text"].endswith("the dog") and trained(example).strip().startswith("runs")


def test_kto_reads_labels_and_pairs_and_equal_replies_are_dropped(examples):
    rows = [
        {"prompt": "red dog", "completion": "rot Hund", "label": "TRUE"},
        {"prompt": "red dog", "completion": "Katze", "label": 0},
    ]
    labelled, shown = (
        examples(rows, "objective.type=kto"),
        examples([PLAIN, {**PLAIN, "rejected": "rot Hund"}], "objective.type=kto"),
    )
    assert sorted(labelled["examples"], key=lambda each: not each["label"]) == shown["examples"]
    assert shown["dropped"] == {"main": {"equal_replies": 1}}


def test_a_prompt_has_the_tokens_that_prediction_gives_it(examples, tmp_path):
    (supervised,) = examples([{"prompt": "red dog", "response": "rot"}])["examples"]
    prompt = supervised["input_ids"][: supervised["loss_mask"].index(1) + 1]
    for row in (
        {"prompt": "red dog", "answer": "rot"},
        {"question": "red dog", "solution": "rot"},
        {"problem": "another wording", "messages": [ASK], "answer": "rot"},
        {"prompt": [ASK], "ground_truth": "rot"},
        {"messages": [ASK, {"role": "assistant", "content": "rot"}]},
    ):
        (example,) = examples([row], GRPO)["examples"]
        assert (example["input_ids"], example["reference"]) == (prompt, "rot"), row
    write_lines(tmp_path / "prompts.txt", ["red dog"])
    lines = "objective.rewards={regex: a}", "data.main={path: null, path_src: prompts.txt}"
    assert examples([], GRPO, *lines)["examples"][0]["input_ids"] == prompt
    (plain,) = examples([{"prompt": "red dog", "answer": "rot"}], GRPO, "chat_template=none")["examples"]
    assert plain["segments"][0]["text"].endswith("｟newline｠")


def test_kto_reads_a_labelled_conversation(examples):
    rows = {"messages": [ASK, GOOD], "label": True}, {"prompt": [ASK], "completion": [GOOD], "label": 1}
    first, second = (examples([row], "objective.type=kto") for row in rows)
    assert first == second and trained(first["examples"][0]).startswith("rot Hund")


@pytest.mark.parametrize(
    ("row", "objective", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "dpo", "no column `rejected`"),
        ({"chosen": "one", "rejected": "two"}, "dpo", "there is no prompt"),
        (
            {"prompt": "other", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
            "dpo",
            "prompt is not among the turns",
        ),
        ({"chosen": [ASK, GOOD], "rejected": [{**ASK, "content": "x"}, BAD]}, "dpo", "must begin alike"),
        ({"q": "Why?", "chosen": "It is one", "rejected": "It is two"}, "dpo", "the prompt may be in `q`"),
        ({"prompt": None, "chosen": "It is one", "rejected": "It is two"}, "dpo", "its `prompt` is empty"),
        (
            {"question": "Who?", "context": "Tom", "answer": "Tom"},
            "grpo",
            "the text in `context` is not part",
        ),
        ({"problem": "Who?", "images": ["a.png"], "answer": "Tom"}, "grpo", "changes what this row means"),
        ({"prompt": [ASK, GOOD], "answer": "Tom"}, "grpo", "ends with an assistant's turn"),
        ({**PLAIN, "images": ["a.png"]}, "dpo", "changes what this row means"),
        ({"prompt": "a", "completion": "b", "label": "maybe"}, "kto", "must be true or false"),
    ],
)
def test_a_row_that_is_unclear_is_refused(examples, row, objective, message):
    with pytest.raises(trainkit.UserError, match=f"train.jsonl:1: .*{message}"):
        examples([row], GRPO if objective == "grpo" else f"objective.type={objective}")


@pytest.mark.parametrize("objective", ["objective.type=dpo", GRPO, "objective.type=sft"])
def test_a_prompt_that_is_in_the_template_already_is_refused(examples, objective):
    prompt = "<|im_start|>user\nred dog<|im_end|>\n<|im_start|>assistant\n"
    replies = PLAIN if "dpo" in objective else {"response": "rot Hund"}
    with pytest.raises(
        trainkit.UserError, match=r"train.jsonl:1: this prompt is in the chat template already"
    ):
        examples([replies | {"prompt": prompt}], objective, "chat_template=chatml")
    assert examples([replies | {"prompt": f"What is {prompt}?"}], objective, "chat_template=chatml")[
        "examples"
    ]


def test_a_reply_that_has_its_end_token_gets_no_second(examples):
    keys = "objective.type=dpo", "chat_template=none"
    (plain,) = examples([PLAIN], *keys)["examples"]
    (ended,) = examples([PLAIN | {"chosen": PLAIN["chosen"] + plain["target"][-1]}], *keys)["examples"]
    assert ended["labels"] == plain["labels"]


@pytest.mark.parametrize(("objective", "column"), [("dpo", "chosen"), ("sft", "response")])
def test_white_space_after_a_reply_s_own_end_token_is_dropped(examples, objective, column):
    keys, row = (f"objective.type={objective}", "chat_template=none"), PLAIN if objective == "dpo" else {}
    (plain,) = examples([row | {"prompt": "red dog", column: "rot Hund"}], *keys)["examples"]
    reply = f"rot Hund{plain['target'][-1]}\n"
    (ended,) = examples([row | {"prompt": "red dog", column: reply}], *keys)["examples"]
    assert ended["labels"] == plain["labels"]
