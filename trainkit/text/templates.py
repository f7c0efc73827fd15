"""Renders chat templates in jinja2's sandbox, with all that transformers offers them."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from trainkit.errors import UserError

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    def __init__(self, text: str, named_tokens: dict[str, str], today: datetime.date) -> None:
        import jinja2

        from trainkit.text.template_budget import metered

        self._named_tokens = named_tokens
        try:
            environment = _environment(today)
            self._template = environment.from_string(metered(environment.parse(text)))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
            ) from error

    def render(self, messages: Sequence[Message], tools: Tools, *, asks_for_reply: bool = False) -> str:
        from trainkit.text.template_budget import BUDGET, Budget

        try:
            return self._template.render(
                messages=[_as_templates_expect(message) for message in messages],
                tools=tools,
                documents=None,
                add_generation_prompt=asks_for_reply,
                **self._named_tokens,
                **{BUDGET: Budget()},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"the chat template refuses this conversation: {error}") from error


def _as_templates_expect(message: Message) -> Message:
    """Templates test whether a key is there, and differ in the key under which they look for reasoning."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if (reasoning := message.get(key)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _environment(today: datetime.date) -> Any:
    from jinja2 import ext, nodes, parser

    from trainkit.text.template_budget import MeteredEnvironment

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
