"""The chat templates that a recipe can name, and the variables that it gives any template."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainkit.errors import UserError


def _turns(opening: str, turn: str, invitation: str) -> str:
    """Each argument is a Jinja expression. `turn` may use `role` and `text`."""
    return (
        "{{ " + opening + " }}{% for message in messages %}"
        "{% set role, text = message['role'], message['content'] %}{{ " + turn + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + invitation + " }}{% endif %}"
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
    """They become the template's own defaults, so that every tool which renders it gets the same text."""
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
