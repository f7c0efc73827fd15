"""Keeps `--help` from showing a switch as `--force <bool>`, as if it took a value."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


def _with_bare_switches(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


class Commands(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))
