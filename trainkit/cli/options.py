"""The options that several commands share."""

import re
from typing import Annotated, Any

import typer

from trainkit.errors import UserError

MODEL_HELP = "A run (its latest step), step or model folder, also eole's or Hugging Face's, or a hub name."

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace existing files.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="auto (the default), cpu, cuda, xpu or mps.")
]
Base = Annotated[
    str | None, typer.Option(metavar="MODEL", help="An adapter's base, if it is not where the adapter says.")
]
ComputeType = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="auto (the default: fp32 on the CPU, else the model's own), fp32, bf16, fp16, or int8, which"
        " quantizes the weights.",
    ),
]
Fields = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="A table's columns by role, as in prompt=question,response=answer."),
]
_FIELDS_KEY = re.compile(r"`fields: \{(.*?)\}`")
_ROLE_AND_COLUMN = re.compile(r'(\w+): ("(?:[^"\\]|\\.)*"|[^,]+)')


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def columns(fields: str | None) -> dict[str, str] | None:
    if fields is None:
        return None
    pairs = [each.partition("=") for each in fields.split(",")]
    by_role = {role.strip(): column.strip() for role, _, column in pairs}
    if len(by_role) < len(pairs) or not all(by_role.values()):
        raise UserError(f"--fields is `{fields}`; name each role once, as in prompt=question,response=answer")
    return by_role


def with_fields_flag(message: str) -> str:
    """Respells a recipe's `fields: {text: body}` as `--fields text=body`."""

    def as_flag(key: re.Match[str]) -> str:
        return f"`--fields {','.join(map('='.join, _ROLE_AND_COLUMN.findall(key[1])))}`"

    return _FIELDS_KEY.sub(as_flag, message)
