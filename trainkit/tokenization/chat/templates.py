"""Renders chat templates in jinja2's sandbox as transformers does, and defines the built-in ones."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from trainkit.errors import UserError
from trainkit.readers.conversations import REASONING_KEYS

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None


def _turns(opening: str, turn: str, generation_prompt: str) -> str:
    """Each argument is a Jinja expression. `turn` may use `role` and `text`."""
    return (
        "{{ " + opening + " }}{% for message in messages %}"
        "{% set role, text = message['role'], message['content'] %}{{ " + turn + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + generation_prompt + " }}{% endif %}"
    )


_START, _END = "bos_token | default('', true)", "(eos_token | default('', true))"
NAMED_TEMPLATES = {
    "alpaca": _turns(
        _START,
        r"{'user': '### Instruction:\n', 'assistant': '### Response:\n'}.get(role, '') + text | trim"
        rf" + ({_END} if role == 'assistant' else '') + '\n\n'",
        r"'### Response:\n'",
    ),
    "chatml": _turns(
        "''", r"'<|im_start|>' + role + '\n' + text + '<|im_end|>\n'", r"'<|im_start|>assistant\n'"
    ),
    "exaone": _turns(
        r"'' if messages[0]['role'] == 'system' else '[|system|][|endofturn|]\n'",
        r"'[|' + role + '|]' + text + ('\n' if role == 'user' else '[|endofturn|]\n')",
        "'[|assistant|]'",
    ),
    "llama3": _turns(
        _START,
        r"'<|start_header_id|>' + role + '<|end_header_id|>\n\n' + text | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    ),
    "mistral": _turns(
        _START,
        rf"' ' + text + {_END} if role == 'assistant'"
        r" else ('' if loop.previtem and loop.previtem['role'] == 'system' else ' [INST] ')"
        r" + text + ('\n\n' if role == 'system' else ' [/INST]')",
        "''",
    ),
}


def markers_of(name: str) -> list[str]:
    """The tokens of a named template, which a tokenizer is given if it lacks them."""
    return list(dict.fromkeys(re.findall(r"<\|\w+\|>|\[\|\w+\|\]", NAMED_TEMPLATES.get(name, ""))))


def with_variables(template: str, variables: Mapping[str, Any]) -> str:
    """Makes `variables` the template's defaults, so that every tool that renders it gets the same text."""
    settings = (
        f"{{% if {name} is not defined %}}{{% set {name} = {_typed(value)!r} %}}{{% endif %}}"
        for name, value in variables.items()
    )
    prelude = "".join(settings) + "{{ '' }}" * bool(variables)
    return template if template.startswith(prelude) else prelude + template


def check_variables_are_read(templates: Mapping[str, str], variables: Mapping[str, Any]) -> None:
    for name in variables:
        if not (name.isidentifier() and any(re.search(rf"\b{name}\b", each) for each in templates.values())):
            raise UserError(f"chat_template_kwargs: the chat template has no variable `{name}`; leave it out")


def _typed(value: Any) -> Any:
    """A recipe's scalars are text until a schema types them, and these have none."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, str) and re.fullmatch(r"true|false|-?\d+(\.\d+)?", value, re.IGNORECASE):
        with suppress(ValueError):
            return json.loads(value.lower())
    return value


class ChatTemplate:
    """A compiled chat template, with the filters and globals that transformers provides."""

    def __init__(self, text: str, named_tokens: dict[str, str], today: datetime.date) -> None:
        import jinja2

        from trainkit.tokenization.chat.budget import metered

        self._named_tokens = named_tokens
        try:
            environment = _environment(today)
            self._template = environment.from_string(metered(environment.parse(text)))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
            ) from error

    def render(self, messages: Sequence[Message], tools: Tools, *, asks_for_reply: bool = False) -> str:
        from trainkit.tokenization.chat.budget import BUDGET, Budget

        try:
            return self._template.render(
                messages=[_normalized(message) for message in messages],
                tools=tools,
                documents=None,
                add_generation_prompt=asks_for_reply,
                **self._named_tokens,
                **{BUDGET: Budget()},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"the chat template refuses this conversation: {error}") from error


def _normalized(message: Message) -> Message:
    """Templates test whether a key is there, and differ in the key under which they look for reasoning."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if (reasoning := message.get(key)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _environment(today: datetime.date) -> Any:
    from jinja2 import ext, nodes, parser

    from trainkit.tokenization.chat.budget import MeteredEnvironment

    class GenerationTag(ext.Extension):
        """Renders its body. Templates disagree on what belongs inside, so masks do not follow it."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = MeteredEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: today.strftime(format)
    return environment


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
