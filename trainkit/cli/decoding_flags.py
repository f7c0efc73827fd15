"""Gives a command one flag for each key of `inference:`, so that the two cannot drift apart."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from trainkit.config.inference import InferenceConfig

Command = TypeVar("Command", bound=Callable[..., None])

_SPELLINGS = {"chat": ["--chat/--raw"]}
_METAVARS = {"max_length": "N", "max_length_ratio": "X"}


def with_decoding_flags(command: Command) -> Command:
    """The flags arrive in the command's `**` parameter, as text for the schema to type, or as None."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flag(name, field))
        for name, field in InferenceConfig.model_fields.items()
    ]
    command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in [*own, *flags]}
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
    option = typer.Option(
        *_SPELLINGS.get(name, ()),
        help=field.description + default,
        metavar=metavar,
        rich_help_panel="Decoding",
        show_default=False,
    )
    if field.default == []:
        return Annotated[list[str] | None, option]
    return Annotated[bool | None, option] if is_switch else Annotated[str | None, option]


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
