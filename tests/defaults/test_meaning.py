"""Data means what it says."""

import json
from pathlib import Path

import pytest

import trainkit
from tests.merging.support import edit_tensors, json_of, tensors_of
from tests.support import write_lines
from tests.tokenizers import CHATML
from tests.tuning import write_rows
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE

END = "<|im_end|>"


@pytest.fixture
def chats(make_tuning):
    return make_tuning("qwen2")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shown(rows, *keys):
    """Each example's text, with what is trained in brackets."""
    write_rows(Path("train.jsonl"), rows)
    examples = trainkit.preview("recipe.yaml", ["data.valid=", *keys], count=9)["examples"]
    texts = (
        "".join(f"[{s['text']}]" if s["trained"] else s["text"] for s in each["segments"])
        for each in examples
    )
    return sorted(each.replace(NEWLINE, "\n").replace("<|im_start|>", "") for each in texts)


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"masked": True},
        {"loss_mask": 0},
        {"trainable": False},
        {"loss_weight": 0},
        {"label": False},
    ],
)
def test_a_turn_that_is_marked_is_not_trained(chats, mark):
    messages = [turn("user", "a"), turn("assistant", "b", **mark), turn("user", "c"), turn("assistant", "d")]
    (text,) = shown([{"messages": messages}])
    assert "[b" not in text and f"[d{END}]" in text


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "`label`"),
        ({"prompt": "a", "completion": "b", "images": ["a.png"]}, "`images`"),
        ({"prompt": "a", "completion": "b", "reasoning": "so"}, "leaves out the reasoning"),
        ({"messages": [turn("user", "a", loss=True), turn("assistant", "b")]}, "`loss`"),
        ({"messages": [turn("user", "a"), turn("assistant", "b", loss_mask=[0, 1])]}, "`loss_mask`"),
    ],
)
def test_meaning_that_cannot_act_is_refused_by_name(chats, row, name):
    with pytest.raises(UserError, match=name):
        shown([row])


def test_history_reasoning_and_a_question_are_read_and_other_columns_listed(chats, caplog):
    caplog.set_level("INFO", "trainkit")
    Path("t.jinja").write_text(
        CHATML.replace("(message.content or '')", "(message.reasoning_content or '') + message.content")
    )
    row = {
        "id": "7",
        "system_prompt": "s",
        "history": [["a", "b"]],
        "question": "c",
        "reasoning": "so ",
        "response": "d",
    }
    turns = f"system\ns{END}\nuser\na{END}\nassistant\n[b{END}]\nuser\nc{END}\nassistant\n[so d{END}]\n"
    assert shown([row], "chat_template=t.jinja") == [turns]
    assert caplog.text.count("these columns are not read: id\n") == 1


def test_a_suggestion_drops_no_column_of_text(chats):
    with pytest.raises(UserError, match=r"fields: \{system: system_text, prompt: q, response: output\}"):
        shown([{"output": "c", "system_text": "a", "q": "b"}])
    with pytest.raises(UserError, match="3 of them hold text"):
        shown([{"passage": "a", "q": "b", "output": "c"}])


def test_a_templates_variables_are_typed_saved_and_checked(chats):
    Path("t.jinja").write_text("{{ 'plain' if thinks is defined and not thinks }}" + CHATML)
    keys = "chat_template=t.jinja", "chat_template_kwargs={thinks: false}"
    assert shown([{"prompt": "a", "response": "b"}], *keys)[0].startswith("plainuser")
    chats.train(*keys, "training.train_steps=1")
    chats.train(*keys, "training.train_steps=2")
    from transformers import AutoTokenizer

    exported = AutoTokenizer.from_pretrained(chats.export("out"))
    assert exported.apply_chat_template([turn("user", "a")], tokenize=False).startswith("plain<")
    with pytest.raises(UserError, match="has no variable `thinsk`"):
        trainkit.preview("recipe.yaml", ["chat_template_kwargs.thinsk=1"])


def trained_rows(run="run"):
    return json_of(next(Path(run).glob("step_*/model/config.json")))["adapter"]["adaptation"]["rows"]


def test_chatml_by_name_brings_its_markers_and_trains_their_rows(tuning):
    assert shown([{"prompt": "a", "response": "b"}], "chat_template=chatml") == [
        f"user\na{END}\nassistant\n[b{END}]\n"
    ]
    tuning.train("chat_template=chatml", "training.train_steps=1")
    assert trained_rows()["generator"] == [tuning.tokens, tuning.tokens + 1]
    assert tuning.train("training.train_steps=2").step == 2


@pytest.mark.parametrize("state", ["zero", "twins", "trained"])
def test_the_rows_of_markers_are_trained_if_the_base_never_did(chats, state):
    table = tensors_of("base")["model.embed_tokens.weight"]
    table[-2:] = {"zero": 0, "twins": table[-3], "trained": table[-2:].clone()}[state]
    edit_tensors("base", **{"model.embed_tokens.weight": table})
    chats.train("training.train_steps=1")
    expected = [] if state == "trained" else [chats.tokens - 2, chats.tokens - 1]
    assert trained_rows().get("generator", []) == expected


@pytest.mark.parametrize(
    ("reply", "expected"), [("3", f"add\n\n1 2\n[3{END}]"), (" 3", f"add\n\n1 2[ 3{END}]")]
)
def test_without_a_template_a_prompt_and_its_reply_stay_apart(chats, reply, expected):
    assert shown([{"instruction": "add", "input": "1 2", "output": reply}], "chat_template=none") == [
        expected
    ]


def test_prediction_adds_the_separator_too(chats):
    chats.train("chat_template=none", "training={train_steps: 1, learning_rate: 0}")
    options = {"max_length": 5, "with_score": True}
    expected = list(trainkit.predict("base", [f"red dog{NEWLINE}"], chat=False, **options))
    assert list(trainkit.predict("run", ["red dog"], **options)) == expected


def test_bad_rows_are_all_named_or_else_counted(chats):
    good = json.dumps({"prompt": "a", "response": "b"})
    write_lines(Path("train.jsonl"), ['{"prompt": "cut', good, '{"prompt": "a"}', good, "text", good])
    with pytest.raises(UserError, match=r"(?s)3 bad rows.*jsonl:1:.*jsonl:3:.*jsonl:5:"):
        trainkit.preview("recipe.yaml")
    found = trainkit.preview("recipe.yaml", ["data.main.on_bad_row=skip"])
    assert (len(found["examples"]), found["dropped"]) == (3, {"main": {"bad_row": 3}})
    refused = json.dumps({"prompt": "a", "response": "b", "reasoning": "so"})
    write_lines(Path("train.jsonl"), [good, refused, refused])
    with pytest.raises(UserError, match="2 bad rows"):
        trainkit.preview("recipe.yaml")
    assert trainkit.preview("recipe.yaml", ["data.main.on_bad_row=skip"])["dropped"] == {
        "main": {"bad_row": 2}
    }


def test_the_user_is_asked_which_tag(project):
    tagged = "data.back={path_src: train.src, path_tgt: train.tgt, src_prefix: <BT>}"
    keys = (
        "transforms=[prefix]",
        "data=",
        tagged,
        "data.main={path_src: valid.src, path_tgt: valid.tgt}",
        "training.train_steps=1",
    )
    project.train(*keys)
    with pytest.raises(UserError, match="choose '' or '<BT>' with --src-prefix"):
        trainkit.predict("run", ["red"])
    plain, back = (
        trainkit.evaluate("run", "valid.src", "valid.tgt", metrics=[], src_prefix=each)
        for each in ("", "<BT>")
    )
    assert plain["nll"] != back["nll"]
    with pytest.raises(UserError, match=r"data\.main: train_from's model tells its tasks apart by a tag"):
        project.recipe("model=", "training={train_from: run, reset_optim: all, model_path: new}")
