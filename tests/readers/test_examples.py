import copy
import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainkit.errors import UserError
from trainkit.readers.examples import conversation, read_examples

USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"z": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def calling(arguments, **identity):
    call = {**identity, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def arrow_type(values):
    """With each struct's fields in the order of the keys, which an older pyarrow would sort."""
    values = [each for each in values if each is not None]
    if values and isinstance(values[0], dict):
        keys = {key: None for each in values for key in each}
        return pa.struct({key: arrow_type(each.get(key) for each in values) for key in keys})
    if values and isinstance(values[0], list):
        return pa.list_(arrow_type(item for each in values for item in each))
    return pa.array(values).type


def write(path, rows):
    names = list({name: None for row in rows for name in row})
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows, pa.schema(arrow_type(rows))), path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            for row in rows:
                writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})


@pytest.fixture
def read(tmp_path):
    def read(rows, fields=None, kind="jsonl", **options):
        write(tmp_path / f"a.{kind}", rows)
        return [example for _, example in read_examples(tmp_path / f"a.{kind}", fields or {}, **options)]

    return read


CHATS = [
    {
        "messages": [USER, calling({"z": 1, "a": "x"}, id="1"), {"role": "tool", "content": "2"}],
        "tools": TOOLS,
    },
    {"messages": [USER, {**REPLY, "weight": 0}, USER, calling({"other": True})]},
]
SHAREGPT = [("human", "Q"), ("function_call", '{"name": "f", "arguments": {"z": 1}}'), ("observation", "2")]
LAYOUTS = {
    "messages": (CHATS, CHATS),
    "sharegpt": (
        [
            {
                "conversations": [{"from": who, "value": text} for who, text in [*SHAREGPT, ("gpt", "A")]],
                "system": "S",
                "tools": json.dumps([FUNCTION]),
            }
        ],
        [
            {
                "messages": [SYSTEM, USER, calling({"z": 1}), {"role": "tool", "content": "2"}, REPLY],
                "tools": TOOLS,
            }
        ],
    ),
    "alpaca": (
        [
            {"instruction": "I", "output": "O", "text": "T", "history": []},
            {"instruction": "I", "input": "X", "output": "", "system": "S", "text": "T"},
        ],
        [{"prompt": "I", "response": "O"}, {"prompt": "I\n\nX", "response": "", "system": "S"}],
    ),
    "dolly": (
        [{"instruction": "I", "context": "X", "response": "O", "category": "qa"}],
        [{"prompt": "I\n\nX", "response": "O"}],
    ),
    "system_prompt": (
        [{"system_prompt": "S", "prompt": "Q: X", "input": "X", "response": "A"}],
        [{"prompt": "Q: X", "response": "A", "system": "S"}],
    ),
    "functions": (
        [{"messages": [USER, REPLY], "functions": [FUNCTION]}],
        [{"messages": [USER, REPLY], "tools": TOOLS}],
    ),
    "completion": ([{" Prompt": "Q", "COMPLETION": 42}], [{"prompt": "Q", "response": "42"}]),
    "trl": (
        [{"prompt": [USER, REPLY, USER], "completion": [REPLY]}],
        [{"messages": [USER, {**REPLY, "weight": 0}, USER, REPLY]}],
    ),
    "pairs": ([{"tgt": "T", "src": "S", "id": 1}], [{"src": "S", "tgt": "T"}]),
    "sources": ([{"src": "S"}], [{"src": "S"}]),
    "text": ([{"text": "a\n\nb\nc", "src": "web"}], [{"text": "a\n\nb\nc"}]),
}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_json_in_every_format(read, layout, kind):
    rows, expected = LAYOUTS[layout]
    assert json.dumps(read(rows, kind=kind)) == json.dumps(expected)


def test_fields_name_columns(read):
    fields = {"src": "translation.en", "tgt": "Translation.DE"}
    row = {"translation": {"en": "E", "de": "D"}}
    assert read([row, {**row, "translation.en": "own"}], fields) == [
        {"src": "E", "tgt": "D"},
        {"src": "own", "tgt": "D"},
    ]
    assert read([{"Q": "wrong", "q": "right"}], {"text": "q"}) == [{"text": "right"}]
    turns = [{"from": "human", "value": "Q"}, {"from": "bot", "value": "A"}]
    rows = [{"chat": turns}, {"chat": turns, "rules": "S"}]
    expected = [{"messages": [USER, REPLY]}, {"messages": [SYSTEM, USER, REPLY]}]
    assert read(rows, {"messages": "chat", "system": "rules"}) == expected


@pytest.mark.parametrize(
    ("row", "fields", "expected"),
    [
        ({"instruction": "I", "context": "X"}, {}, {"prompt": "I\n\nX"}),
        ({"q": "Q"}, {"prompt": "q", "response": "a"}, {"prompt": "Q"}),
        ({"prompt": "Q", "response": "A"}, {}, {"prompt": "Q", "response": "A"}),
        ({"src": "S", "tgt": None}, {}, {"src": "S"}),
        ({"prompt": [USER]}, {}, {"messages": [USER]}),
        ({"messages": [USER]}, {}, {"messages": [USER]}),
    ],
)
def test_prediction_needs_no_reply(read, row, fields, expected):
    assert read([row], fields, needs_reply=False) == [expected]


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        ([{"question": "Q", "answer": "A"}], {}, ":1: .*`fields: {prompt: question, response: answer}`"),
        ([{"question": "Q"}], {"text": "qestion"}, ":1: .* among `question`; did you mean `question`"),
        ([{"messages": [USER, REPLY], "rules": ""}], {"messages": "messages", "system": "rule"}, "`rules`"),
        ([{"Q": "1", "q ": "2"}], {"text": "q"}, "could be"),
        (
            [{"q": "Q", "text": "T", "answer": "A", "src": "web"}],
            {},
            "`fields: {prompt: COLUMN, response: COLUMN}`",
        ),
        ([{"prompt": "Q", "input": "X", "response": "A"}], {}, ":1: the text in `input` is not part"),
        ([{"q": "Q"}], {"promt": "q"}, "did you mean `prompt`"),
        ([{"q": "Q"}], {"prompt": "q"}, "make no example"),
        ([{"q": "Q"}], {"text": "q", "src": "q"}, "make no example"),
        ([{"data": [{"text": "T"}]}], {}, "save that list alone"),
        ([{"src": "S", "target": "T"}], {}, "fit no known layout"),
        *(([{"src": "S", "tgt": bad}], {}, ":1: `tgt` is .*not text") for bad in (None, [], {}, True, 1e999)),
        ([{"src": "S", "tgt": "T"}, {"src": "S"}], {}, ":2: this row has `src`, but line 1"),
        ([{"prompt": "Q", "response": "A"}, {"messages": [USER, REPLY]}], {}, ":2: this row has `messages`"),
        ([{"instruction": "I", "output": "O", "history": [["Q"]]}], {}, "`history`"),
        ([{"prompt": "Q", "response": "A", "tools": TOOLS}], {}, "cannot have tools"),
        ([{"prompt": [USER], "response": "A"}], {}, "`prompt` is a list"),
        ([{"prompt": str([USER]), "response": str([REPLY])}], {}, "not valid JSON"),
        ([{"messages": [USER, {**REPLY, "weight": 0}]}], {}, ":1: no assistant turn"),
        ([{"messages": [SYSTEM, USER, REPLY], "system": "other"}], {}, "differ"),
    ],
)
def test_faulty_rows(read, rows, fields, message):
    with pytest.raises(UserError, match=message):
        read(rows, fields)


@pytest.mark.parametrize("name", ["response", "completion", "output", "answer"])
def test_a_reply_beside_messages_is_never_half_ignored(read, name):
    row = {"messages": [USER, REPLY, USER], name: "new"}
    with pytest.raises(UserError, match=f"the reply in `{name}` is not among"):
        read([row])
    assert read([row], {"messages": "messages"}) == [{"messages": [USER, REPLY, USER]}]
    for repeated in ("A", "", None):
        assert read([{"messages": [USER, REPLY], name: repeated}]) == [{"messages": [USER, REPLY]}]


@pytest.mark.parametrize("number", ["1.10", "1e3", "2.50E-3", "0.1234567890123456789", "7"])
def test_a_number_is_trained_as_it_is_written(tmp_path, number):
    turns = json.dumps([USER, REPLY]).replace('"A"', number)
    rows = {
        f'{{"prompt": "Q", "response": {number}}}': {"prompt": "Q", "response": number},
        f'{{"messages": {turns}}}': {"messages": [USER, {**REPLY, "content": number}]},
    }
    for row, expected in rows.items():
        (tmp_path / "a.jsonl").write_text(row)
        assert list(read_examples(tmp_path / "a.jsonl", {})) == [(1, expected)]


def test_parts_may_repeat_their_turns_flag_and_a_label_may_be_an_annotation():
    parts = [{"type": "text", "text": "A", "weight": 0}]
    turns = [{**USER, "content": parts}, {**REPLY, "content": parts, "weight": 0}, {**REPLY, "label": "good"}]
    assert [turn.get("weight") for turn in conversation(turns, "here")] == [None, 0, None]


@pytest.mark.parametrize("key", ["train", "training", "label", "loss_weight"])
def test_a_turn_marked_as_untrained_has_no_weight(key):
    turns = conversation([{**REPLY, key: False}, {**REPLY, key: True}], "here")
    assert [turn.get("weight") for turn in turns] == [0, None]


def test_messages_are_normalised_and_the_callers_are_untouched():
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    turns = [
        {"content": parts, "role": "Human", "name": "N", "tool_calls": None},
        {**calling('{"z": null, "a": 1}', id="7"), "content": None, "weight": 1},
        {**REPLY, "weight": 0.0, "reasoning_content": "R", "tool_calls": []},
    ]
    before = copy.deepcopy(turns)
    expected = [
        {"role": "user", "content": "a b", "name": "N"},
        calling({"z": None, "a": 1}, id="7"),
        {**REPLY, "reasoning_content": "R", "weight": 0},
    ]
    assert json.dumps(conversation(turns, "here")) == json.dumps(expected)
    assert conversation(expected, "here") == expected
    assert turns == before


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "is empty"),
        (USER, "is an object"),
        (["Q"], "message 1 is text"),
        ([USER, {"role": "narrator", "content": ""}], "message 2 has the unknown role 'narrator'"),
        ([{"content": "Q"}], "no `role`"),
        ([{"role": "assistant"}], "has no `content`"),
        ([{**REPLY, "weight": 0.5}], "weight 0.5"),
        ([{**REPLY, "loss_weight": 0.5}], "cannot follow its `loss_weight`"),
        ([{**REPLY, "mask": True}], "cannot follow its `mask`"),
        ([{**REPLY, "label": 0}], "cannot follow its `label`"),
        ([{**REPLY, "content": ["a", {"text": "b", "weight": 0}]}], "part 2: its `weight`"),
        ([{**REPLY, "content": [{"text": "b", "train": True}], "weight": 0}], "part 1: its `train`"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
        ([calling("{oops")], "not valid JSON"),
        ([calling("[1]")], "is a list"),
        ([{**calling({}), "role": "user"}], "a user turn has tool calls"),
        ([{"from": "function_call", "value": '{"name": "f", "args": {"a": 1}}'}], "rename `args`"),
    ],
)
def test_faulty_conversations(value, message):
    with pytest.raises(UserError, match=f"^here: .*{message}"):
        conversation(value, "here")


def test_a_row_with_half_an_emoji_can_be_skipped(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in ("a", "b \ud83d", "c")))
    first, bad, last = (example for _, example in read_examples(path, {}, skips=True))
    assert (first, last) == ({"text": "a"}, {"text": "c"})
    assert "rows.jsonl:2: \\ud83d is half of a character" in bad["bad_row"]
