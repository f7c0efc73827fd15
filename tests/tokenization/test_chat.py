import datetime
import json
import pickle
from functools import partial
from itertools import compress, groupby

import pytest
from transformers import AutoTokenizer

from tests.marks import slow
from tests.tokenizers import CHATML, INST, write_tokenizer
from trainkit.errors import UserError
from trainkit.tokenization.chat.format import ChatFormat
from trainkit.tokenization.hf import HFTokenizer

TODAY = datetime.date(2031, 2, 3)
END = "<|im_end|>"
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<é>", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"in": "north"}}}
CALL_TEXT = '{"name": "weather", "arguments": {"in": "north"}}'

HEADER = "{{ '<|im_start|>assistant\\n' }}"
PROMPT = "{% if add_generation_prompt %}" + HEADER + "{% endif %}"
TURNS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
)
THINKS_LAST = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ '<|im_end|>\\n' }}{% endfor %}"
)
MOVES_SYSTEM = (
    "{% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join %}"
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% set state = namespace(asked=false) %}{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set state.asked = true %}"
    "[INST] {{ system if m is sameas last }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function | tojson }}{{ eos_token }}"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% elif m.role == 'assistant' %}{{ raise_exception('must alternate') if not state.asked }}"
    "{% set state.asked = false %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "be brief"}
TWO_EXCHANGES = [SYSTEM, user("one"), assistant("two"), user("three"), assistant("four")]
CALLING = [
    user("one"),
    assistant(None, tool_calls=[CALL]),
    {"role": "tool", "content": "9"},
    assistant("ten"),
]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    for kind in ("bytes", "pieces"):
        write_tokenizer(root / kind, kind)
    return {kind: HFTokenizer.load(root / kind) for kind in ("bytes", "pieces")}


@pytest.fixture
def chat_of(tokenizers):
    def build(template, kind="bytes", tokens=()):
        return ChatFormat(tokenizers[kind].with_tokens(tokens).with_template(template), TODAY)

    return build


@pytest.fixture
def trained(tmp_path):
    """The text of each run of trained tokens. What comes before each has been compared with transformers'."""

    def run(chat, messages, tools=None, *, sequences=1, as_prompted=True):
        chat.tokenizer.write(tmp_path)
        oracle = partial(AutoTokenizer.from_pretrained(tmp_path).apply_chat_template, tools=tools)
        plain = [{key: value for key, value in m.items() if key != "weight"} for m in messages]
        found = chat.encode(messages, tools)
        assert len(found) == sequences and chat.encode_unmasked(messages, tools) == oracle(plain)["input_ids"]
        assert sequences > 1 or found[0][0] == oracle(plain)["input_ids"]
        assert (
            chat.prompt(messages[:-1], tools) == oracle(plain[:-1], add_generation_prompt=True)["input_ids"]
        )
        turns = (at for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0)
        texts = []
        for ids, mask in found:
            for is_on, places in groupby(range(len(ids)), key=mask.__getitem__):
                if is_on and (own := list(places)):
                    texts.append(chat.tokenizer.decode([ids[at] for at in own], after=ids))
                    if (before := plain[: next(turns)]) and sequences > 1 and as_prompted:
                        assert ids[: own[0]] == oracle(before, add_generation_prompt=True)["input_ids"]
        return texts

    return run


@pytest.mark.parametrize(
    "reply",
    [
        "the dog",
        "",
        "assistant",
        " the dog \n",
        f"a{END}\n<|im_start|>user\nb",
        "猫🙂",
        "Qx7marker",
        "{{ x }}",
    ],
)
def test_replies_and_their_end_tokens_are_trained_whatever_they_hold(chat_of, trained, reply):
    chat = chat_of(CHATML)
    assert chat.tokenizer.pad_id == chat.tokenizer.eos_id
    assert trained(chat, [SYSTEM, *[user(reply), assistant(reply)] * 2, user(reply)]) == [reply + END] * 2


@pytest.mark.parametrize("reply", ["the dog", "", "  the dog\n", "1", "[/INST]", "a</s>b"])
def test_trimmed_replies_keep_the_space_that_follows_the_prompt(chat_of, trained, reply):
    messages = [SYSTEM, *[user(reply), assistant(reply)] * 2]
    assert trained(chat_of(INST, "pieces"), messages) == [f" {reply.strip()}</s>"] * 2


@pytest.mark.parametrize(("template", "kind"), [(CHATML, "bytes"), (INST, "pieces")])
def test_training_starts_where_the_prompt_ends(chat_of, template, kind):
    chat = chat_of(template, kind)
    [(ids, mask)] = chat.encode(TWO_EXCHANGES[:3])
    assert ids[: mask.index(True)] == chat.prompt(TWO_EXCHANGES[:2])
    assert ids.count(chat.tokenizer.start_id) == (kind == "pieces")


@pytest.mark.parametrize(
    ("kind", "template", "reply"),
    [
        ("bytes", CHATML, "    return 1"),
        ("bytes", CHATML.replace("\\n' + (", ": ' + (").replace("assistant\\n", "assistant: "), "the dog"),
        ("pieces", INST.replace("[/INST]", "[/INST] ").replace("' ' + message", "message"), "the dog"),
    ],
    ids=["indented", "prompt ends in a space", "sentencepiece"],
)
def test_a_reply_that_would_merge_with_its_prompt_leaves_the_prompts_ids(tmp_path, kind, template, reply):
    count = write_tokenizer(tmp_path, kind, template)
    if kind == "bytes":  # A line break and a space become one token, as in real vocabularies.
        pipeline = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
        model = pipeline["model"]
        model["vocab"]["ĊĠ"] = model["vocab"].pop("".join(model["merges"].pop()))
        model["merges"].insert(0, ["Ċ", "Ġ"])
        (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    chat, oracle = ChatFormat(HFTokenizer.load(tmp_path), TODAY), AutoTokenizer.from_pretrained(tmp_path)
    messages = [user("one"), assistant(reply), user("two"), assistant(reply)]
    sequences = chat.encode(messages)
    assert len(oracle) == count and len(sequences) == 2
    for turn, (ids, mask) in zip((1, 3), sequences, strict=True):
        prompt = oracle.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
        assert ids[: mask.index(True)] == prompt and all(mask[len(prompt) :])
        assert oracle.decode(ids) == oracle.decode(prompt) + reply + oracle.eos_token


def test_a_space_put_after_every_special_token_falls_on_the_right_side(tmp_path):
    write_tokenizer(tmp_path, "pieces")
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"legacy": True}))
    template = INST.replace("' ' + message", "message")
    chat = ChatFormat(HFTokenizer.load(tmp_path).with_tokens(["[/INST]"]).with_template(template), TODAY)
    [(ids, mask)] = chat.encode([user("one"), assistant("1")] * 2)
    assert [chat.tokenizer.tokens[i] for i in compress(ids, mask)] == ["▁", "<0x31>", "</s>"] * 2


def test_a_header_that_strips_the_replys_first_spaces_is_not_trained(tmp_path):
    write_tokenizer(
        tmp_path, "bytes", "{% for m in messages %}<|im_start|>{{ m.content + eos_token }}{% endfor %}"
    )
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text(encoding="utf-8").replace('"rstrip": false', '"rstrip": true'), "utf-8")
    chat = ChatFormat(HFTokenizer.load(tmp_path), TODAY)
    assert (
        chat.tokenizer.decode(list(compress(*chat.encode([user("one"), assistant(" two")])[0])))
        == f"two{END}"
    )


def test_assistant_turns_may_come_first_and_in_a_row(chat_of, trained):
    messages = [assistant("one"), assistant("one"), user("two"), assistant("three")]
    assert trained(chat_of(CHATML), messages) == [f"one{END}", f"one{END}", f"three{END}"]


def test_a_turn_of_weight_zero_is_not_trained_and_templates_see_no_weight(chat_of, trained):
    chat = chat_of(CHATML.replace("{{ '<|im_end|>\\n' }}", "{{ message.weight }}{{ '<|im_end|>\\n' }}"))
    messages = [user("one"), assistant("two", weight=0), user("three"), assistant("four", weight=1)]
    assert trained(chat, messages) == [f"four{END}"]
    with pytest.raises(UserError, match=r"message 2 .*weight"):
        chat.encode([user("one"), assistant("two", weight=0.5)])


def test_calls_are_trained_and_their_results_are_not(chat_of, trained):
    assert trained(chat_of(CHATML), CALLING, TOOLS) == [f"<call>{CALL_TEXT}</call>{END}", f"ten{END}"]


@pytest.mark.parametrize(
    "template",
    [
        TURNS,
        TURNS + HEADER,
        TURNS + "{% if add_generation_prompt %}" + HEADER + "{% else %}<|endoftext|>{% endif %}",
        TURNS.replace("{{", "{% generation %}{{").replace("}}", "}}{% endgeneration %}") + PROMPT,
        "{{ raise_exception('no system') if messages[0].role != 'system' }}" + TURNS + PROMPT,
    ],
    ids=["never prompts", "always prompts", "ends the whole", "marks generation", "needs a system"],
)
def test_headers_are_never_trained(chat_of, trained, template):
    assert trained(chat_of(template), TWO_EXCHANGES) == [f"two{END}", f"four{END}"]


STRIPS_THOUGHTS = TURNS.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THOUGHT = PROMPT.replace("\\n", "\\n<think>")


@pytest.mark.parametrize(
    ("template", "last", "expected"),
    [
        (THINKS_LAST + PROMPT, "four", ["<think>well</think>two", "<think></think>four"]),
        (THINKS_LAST + HEADER, "four", ["<think>well</think>two", "<think></think>four"]),
        (THINKS_LAST + OPENS_THOUGHT, "<think>so</think>four", ["well</think>two", "so</think>four"]),
        (
            STRIPS_THOUGHTS + PROMPT,
            "<think>so</think>four",
            ["<think>well</think>two", "<think>so</think>four"],
        ),
        (STRIPS_THOUGHTS + OPENS_THOUGHT, "four", ["well</think>two", "</think>\n\nfour"]),
    ],
)
def test_each_reply_is_trained_with_its_reasoning_after_its_own_prompt(
    chat_of, trained, template, last, expected
):
    messages = [user("one"), assistant("<think>well</think>two"), user("three"), assistant(last)]
    assert trained(chat_of(template), messages, sequences=2) == [each + END for each in expected]


def test_a_reply_ends_as_a_last_one_does_whatever_follows_its_header(chat_of, trained):
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role }}"
        "{% if m.thinking and loop.last %}"
        "{{ ' analysis:' + m.thinking + '<|im_end|><|im_start|>assistant' }}{% endif %}"
        "{{ ' final:' + m.content }}"
        "{{ ('<|endoftext|>' if loop.last and m.role == 'assistant' else '<|im_end|>') }}"
        "{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}"
    )
    messages = [user("one"), assistant("two", thinking="so"), user("three"), assistant("four")]
    assert trained(chat_of(template), messages, sequences=2) == [
        f" analysis:so{END}<|im_start|>assistant final:two<|endoftext|>",
        " final:four<|endoftext|>",
    ]


def test_where_nothing_closes_a_turn_the_next_ones_token_ends_a_reply(chat_of, trained):
    template = (
        "{% for m in messages %}{{ '<' + m.role + '>' + (m.content or '') }}"
        "{{ m.tool_calls[0].function | tojson if m.tool_calls }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    chat = chat_of(template, tokens=["<user>", "<assistant>", "<tool>"])
    assert [chat.tokenizer.tokens[i] for i in chat.end_ids] == ["<user>", "<tool>"]
    assert trained(chat, [*CALLING, user("on")]) == [f"{CALL_TEXT}<tool>", "ten<user>"]
    [(ids, mask)] = chat.encode(CALLING[:2])
    assert chat.tokenizer.decode(list(compress(ids, mask))) == f"{CALL_TEXT}<tool>"


@pytest.mark.parametrize(
    ("writing", "expected"), [("m.content | tojson", '{"a": 1}'), ("'' + m.content", '{"a": 1}')]
)
def test_a_result_may_be_an_object(chat_of, writing, expected):
    chat = chat_of(TURNS.replace("m.content", f"({writing} if m.role == 'tool' else m.content)") + PROMPT)
    ids = chat.encode_unmasked([user("one"), {"role": "tool", "content": {"a": 1}}, assistant("two")])
    assert f"tool\n{expected}{END}" in chat.tokenizer.decode(ids)


def test_reasoning_reaches_the_template_under_any_of_its_keys(chat_of, trained):
    chat = chat_of(TURNS.replace("m.content", "m.get('reasoning_content', '') + m.content") + PROMPT)
    assert trained(chat, [user("one"), assistant("two", reasoning="so ")]) == [f"so two{END}"]


def test_the_system_text_may_move_to_the_last_question(chat_of, trained):
    chat = chat_of(MOVES_SYSTEM, "pieces")
    assert trained(chat, [*TWO_EXCHANGES, *CALLING], sequences=3, as_prompted=False) == [
        " two</s>",
        " four</s>",
        f"[CALL]{CALL_TEXT}</s>",
        " ten</s>",
    ]


def test_an_end_token_at_the_very_end_closes_each_reply(chat_of, trained):
    template = (
        "{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else eos_token }}"
    )
    assert trained(chat_of(template), TWO_EXCHANGES, sequences=2) == [f" two\n{END}", f" four\n{END}"]


def test_end_tokens_are_the_templates_own(chat_of, trained):
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{{ m.tool_calls[0].function | tojson + '<|endoftext|>' if m.tool_calls else m.content + '<stop>' }}"
        "{{ '\\n' }}{% endfor %}"
    )
    chat = chat_of(template + PROMPT, tokens=["<stop>"])
    assert [chat.tokenizer.tokens[i] for i in chat.end_ids] == ["<stop>", "<|endoftext|>"]
    assert trained(chat, CALLING) == [f"{CALL_TEXT}<|endoftext|>", "ten<stop>"]


def test_a_header_may_differ_after_a_result(chat_of, trained):
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ 'A:\\n' if loop.previtem.role == 'user' }}{{ m.content + eos_token }}"
        "{% else %}{{ m.role + ':' + m.content + '\\n' }}{% endif %}{% endfor %}"
        "{{ 'A:\\n' if add_generation_prompt and messages[-1].role == 'user' }}"
    )
    messages = [user("one"), assistant("two"), *CALLING[2:]]
    assert trained(chat_of(template), messages) == [f"two{END}", f"ten{END}"]


def test_tools_choose_the_template_of_that_name(tmp_path, trained):
    write_tokenizer(tmp_path / "named", "bytes", TURNS + PROMPT)
    (tmp_path / "named" / "additional_chat_templates").mkdir()
    (tmp_path / "named" / "additional_chat_templates" / "tool_use.jinja").write_text("tools\n" + CHATML)
    chat = ChatFormat(HFTokenizer.load(tmp_path / "named"), TODAY)
    assert len(trained(chat, CALLING, TOOLS)) == len(trained(chat, TWO_EXCHANGES)) == 2


def test_templates_get_what_transformers_offers(chat_of, trained):
    preamble = (
        "  {% for n in [1, 2, 3] %}\n{% if n == 2 %}{% break %}{% endif %}\n{{ n }}\n  {% endfor %}\n"
        "{{ {'b': '<é>', 'a': 1} | tojson(indent=1) }}"
        "{{ pad_token }}{{ bos_token is defined }}{{ documents }}"
    )
    assert trained(chat_of(preamble + CHATML), TWO_EXCHANGES) == [f"two{END}", f"four{END}"]


def test_the_date_is_fixed_and_survives_pickling(chat_of):
    chat = pickle.loads(pickle.dumps(chat_of("{{ strftime_now('%d %b %Y') }}" + CHATML)))
    assert chat.uses_date and not chat_of(CHATML).uses_date
    assert chat.tokenizer.decode(chat.prompt([user("one")])).startswith("03 Feb 2031")


@pytest.mark.parametrize("ending", [PROMPT, HEADER])
def test_a_template_with_no_end_token_can_prompt_but_not_train(chat_of, ending):
    chat = chat_of((TURNS.replace(END, "") + ending).replace("<|im_start|>", "#"))
    assert chat.prompt([user("one")])
    assert chat.end_ids == []
    with pytest.raises(UserError, match=r"add \{\{ eos_token \}\}"):
        chat.encode(TWO_EXCHANGES)


@pytest.mark.parametrize(
    ("template", "messages", "tools", "part"),
    [
        (TURNS, TWO_EXCHANGES, TOOLS, "the tools"),
        (TURNS, [user("weather"), assistant("", tool_calls=[CALL])], None, "the tool_calls of message 2"),
        (
            CHATML.replace("message.tool_calls or []", "(message.tool_calls or [])[:1]"),
            [user("one"), assistant("", tool_calls=[CALL, CALL])],
            None,
            "the tool_calls of message 2",
        ),
        (
            TURNS.replace("in messages", "in messages if m.role != 'system'"),
            [SYSTEM, user("be brief"), assistant("yes")],
            None,
            r"the text of message 1 \(system\)",
        ),
        (CHATML, [user("one"), assistant("", function_call=CALL["function"])], None, "the function_call"),
        (
            TURNS.replace("m.content", "(m.content if m.content is string else '')"),
            [user("one"), assistant(2)],
            None,
            "the content of message 2, which is not a string",
        ),
        (CHATML, [user("one"), assistant("two", thinking="so")], None, "the thinking of message 2"),
        (MOVES_SYSTEM, [user("one"), assistant("so", tool_calls=[CALL])], None, "the text of message 2"),
    ],
)
def test_what_a_template_leaves_out_is_refused(chat_of, template, messages, tools, part):
    with pytest.raises(UserError, match=f"leaves out {part}"):
        chat_of(template).encode(messages, tools)


def test_a_reasoning_key_is_written_for_each_reply_in_turn(chat_of, trained):
    reasons = "(m.reasoning_content if loop.last and m.reasoning_content else '') + m.content"
    chat = chat_of(TURNS.replace("m.content", reasons) + PROMPT)
    given = [user("one"), assistant("two", reasoning="no "), user("ten"), assistant("six", reasoning="so ")]
    assert trained(chat, given, sequences=2) == [f"no two{END}", f"so six{END}"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | map(attribute='content') | join | length }}" + TURNS + PROMPT,
        TURNS + "{{ messages | map(attribute='content') | join }}" + PROMPT,
        TURNS + PROMPT.replace("assistant", "model"),
    ],
    ids=["depends on the reply", "repeats the reply", "prompts with another header"],
)
def test_an_uncertain_span_is_refused(chat_of, template):
    with pytest.raises(UserError, match=r"cannot determine .* message 3"):
        chat_of(template).encode(TWO_EXCHANGES)


def test_failures_of_a_template_are_the_users_to_mend(chat_of):
    with pytest.raises(UserError, match="line 2 of the chat template"):
        chat_of("\n{% if %}")
    with pytest.raises(UserError, match="has no chat template"):
        chat_of(None)
    with pytest.raises(UserError, match="there is no role human"):
        chat_of(INST).encode([{"role": "human", "content": "one"}])
    with pytest.raises(UserError, match="concatenate"):
        chat_of(TURNS).encode([user(1)])
    with pytest.raises(UserError, match="unsafe"):
        chat_of("{{ messages.pop() }}").prompt([user("one")])
    with pytest.raises(UserError, match="one or more messages"):
        chat_of(CHATML).encode([])


@pytest.mark.parametrize(
    "program",
    [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% set x = 'ab' * 10 ** 10 %}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set s = namespace(x='ab') %}{% for a in range(60) %}{% set s.x = s.x ~ s.x %}{% endfor %}",
        "{% set x = 'ab' * 10 ** 6 %}{% for a in range(9999) %}{{ x }}{% endfor %}",
        slow("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}"),
    ],
)
def test_a_template_cannot_run_or_grow_for_good(chat_of, program):
    with pytest.raises(UserError, match=r"it (takes|makes) over"):
        chat_of(program + CHATML).prompt([user("one")])
