"""The flags that several commands share, and the parsing of flags that hold lists or recipe keys."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, TypeVar

import typer

from trainkit.config.sections.inference import InferenceConfig
from trainkit.errors import UserError

Command = TypeVar("Command", bound=Callable[..., None])

_SPELLINGS = {"chat": ["--chat/--raw"]}
_METAVARS = {"max_length": "N", "max_length_ratio": "X"}
_FIELDS_KEY = re.compile(r"`fields: \{(.*?)\}`")
_ROLE_AND_COLUMN = re.compile(r'(\w+): ("(?:[^"\\]|\\.)*"|[^,]+)')

MODEL_HELP = "A run (its latest step), step or model folder, also eole's or Hugging Face's, or a hub name."


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace existing files.")]
Device = Annotated[str | None, option("NAME", "auto (the default), cpu, cuda, xpu, mps or webgpu.")]
Base = Annotated[str | None, option("MODEL", "An adapter's base model, if not the one that it names.")]
BackendName = Annotated[
    str | None,
    option("NAME", "auto (the default: native where that can run the model), native or transformers."),
]
ComputeType = Annotated[
    str | None,
    option(
        "NAME",
        "auto (the default: fp32 on the CPU, else the model's dtype), fp32, bf16, fp16, int8, which"
        " quantizes the weights, or dynamic-int8, which on the CPU quantizes the activations too.",
    ),
]
Fields = Annotated[
    str | None, option("LIST", "A table's columns by role, as in prompt=question,response=answer.")
]


def with_decoding_flags(
    command: Command, keys: Collection[str] = tuple(InferenceConfig.model_fields)
) -> Command:
    """Give a command one flag for each key of `inference:`, so that the two cannot drift apart.

    The flags arrive in the command's `**` parameter, as text for the schema to validate, or as None.
    """
    signature = inspect.signature(command)
    declared = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flag(name, field))
        for name, field in InferenceConfig.model_fields.items()
        if name in keys
    ]
    command.__signature__ = signature.replace(parameters=[*declared, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in [*declared, *flags]}
    return command


def _flag(name: str, field: Any) -> Any:
    is_switch = field.annotation in (bool, bool | None)
    word = "TEXT" if name.endswith(("_prompt", "_prefix", "_suffix", "_strings")) else "NAME"
    metavar = None if is_switch else _METAVARS.get(name) or {int: "N", float: "X"}.get(field.annotation, word)
    default = (
        ""
        if is_switch or field.default in (None, [])
        else f" Unless the model says otherwise: {field.default}."
    )
    flag = typer.Option(
        *_SPELLINGS.get(name, ()),
        help=field.description + default,
        metavar=metavar,
        rich_help_panel="Decoding",
        show_default=False,
    )
    if field.default == []:
        return Annotated[list[str] | None, flag]
    return Annotated[bool | None, flag] if is_switch else Annotated[str | None, flag]


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def listed(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]


def columns(fields: str | None) -> dict[str, str] | None:
    if fields is None:
        return None
    pairs = [each.partition("=") for each in fields.split(",")]
    by_role = {role.strip(): column.strip() for role, _, column in pairs}
    if len(by_role) < len(pairs) or not all(by_role.values()):
        raise UserError(f"--fields is `{fields}`; name each role once, as in prompt=question,response=answer")
    return by_role


def with_fields_flag(message: str) -> str:
    """Rewrite a recipe's `fields: {text: body}` in a message as `--fields text=body`."""

    def as_flag(key: re.Match[str]) -> str:
        return f"`--fields {','.join(map('='.join, _ROLE_AND_COLUMN.findall(key[1])))}`"

    return _FIELDS_KEY.sub(as_flag, message)


def merge_parameters(pairs: list[str]) -> dict[str, list[str]]:
    parameters: dict[str, list[str]] = {}
    for pair in pairs:
        name, equals, text = (each.strip() for each in pair.partition("="))
        if not (name and equals) or name in parameters:
            raise UserError(f"`{pair}`: give each parameter once, as in --parameter lambda=0.8")
        parameters[name] = [each.strip() for each in text.split(",")]
    return parameters


def as_overrides(arguments: Sequence[str] | None) -> list[str]:
    """`--seed 3` becomes `seed=3`, a flag with several values a list, and one with none `true`."""
    overrides: list[str] = []
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for argument in arguments or ():
        if argument.startswith("--"):
            key, _, value = argument.removeprefix("--").partition("=")
            values = flags[key.replace("-", "_")] = [value] if value else []
        elif values is None or "=" in argument:
            overrides.append(argument)
            values = None
        else:
            values.append(argument)
    for key, values in flags.items():
        text = f"[{', '.join(values)}]" if len(values) > 1 else values[0] if values else "true"
        overrides.append(f"{key}={text}")
    return overrides
