"""What trainkit's commands do otherwise than typer's."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from trainkit.errors import UserError


def _with_bare_switches(parameters: list[Any]) -> list[Any]:
    """`--help` would show a switch as `--force <bool>`, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of two models or files, the first would be dropped without a word."""
        flags = [each.partition("=")[0] for each in args]
        for parameter in self.params:
            names_file = (
                parameter.name in ("model_path", "base", "config", "output") or parameter.metavar == "FILE"
            )
            if names_file and not parameter.multiple and sum(map(flags.count, parameter.opts)) > 1:
                raise UserError(f"{parameter.opts[0]} is given more than once, but takes one; keep one")
        return super().parse_args(ctx, args)

    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


class Commands(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))
