import json

import pytest

from trainkit.serving.tool_calls import ToolCallParser

SCHEMA = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"function": {"name": "weather", "parameters": SCHEMA}}]
ARGUMENTS = '{"zip": "10115", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
XML = (
    "<function=weather>\n<parameter=zip>\n10115\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
)


def parsed(reply, size):
    parser = ToolCallParser(TOOLS)
    sent = "".join(parser.add(reply[start : start + size]) for start in range(0, len(reply), size))
    rest, calls = parser.finish()
    return sent + rest, [
        (each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls
    ]


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(
    ("reply", "text", "count"),
    [
        (
            f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
            "Let me look.",
            2,
        ),
        (f"<tool_call>{CALL}</tool_call>\nDone.", "Done.", 1),
        (f"<tool_call>\n{XML}\n</tool_call>", "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather[ARGS]{ARGUMENTS}", "", 2),
        (f"<|tool_call|>[{CALL}]<|/tool_call|>", "", 1),
        (f"<|python_tag|>{CALL.replace('arguments', 'parameters')}", "", 1),
        (f" {CALL}", "", 1),
    ],
)
def test_each_form_is_found_however_it_is_streamed(reply, text, count, size):
    assert parsed(reply, size) == (text, [("weather", json.loads(ARGUMENTS))] * count)


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    "reply",
    [
        "a < b [1] \n",
        '{"answer": 4}',
        f"So <tool_call>{CALL[:-9]}",
        CALL.replace("weather", "other"),
        f"See {CALL}",
        "<tool_call>5",
    ],
)
def test_what_is_no_call_stays_text(reply, size):
    assert parsed(reply, size) == (reply, [])
