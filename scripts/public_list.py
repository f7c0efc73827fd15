"""Adds what is newly public to tests/public.txt. It removes nothing: what stands there must keep working."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints, is_typeddict

import typer
from pydantic import BaseModel

import trainkit
from trainkit.api.init import templates
from trainkit.cli.commands import app
from trainkit.config.loading.compose import shipped_fragments
from trainkit.config.merge import MergeRecipe
from trainkit.config.sections.inference import PredictConfig
from trainkit.config.sections.objective import objective_class, objective_names
from trainkit.merging.methods import METHODS

LIST = Path(__file__).resolve().parents[1] / "tests" / "public.txt"
COMMAND = "python scripts/public_list.py"
# Parts of public classes that only trainkit uses, and that the manual does not show.
PRIVATE = re.compile(
    r"Batch(\(|\.(filler|scores|supervised_tokens|group|shares_prefixes|by_sequence|by_token|select|twinned)\b)"
    r"|(Text|Token)Transform\.(overrides|acts_outside_training|takes_text)\b"
    r"|Objective(\(|\.(?!(Options|loss|terms|is_per_token)\b))"
)


def public() -> set[str]:
    """One line for each thing on which a user may rely."""
    python = (each for name in trainkit.__all__ for each in _python(name, getattr(trainkit, name)))
    return {
        *(f"python {each}" for each in python if not PRIVATE.match(each)),
        *(f"command {each}" for each in _commands("trainkit", typer.main.get_command(app))),
        *(f"recipe {each}" for each in _keys(trainkit.schema())),
        *(f"objective {name}" for name in objective_names()),
        *(
            f"objective {name}.{key}"
            for name in objective_names()
            for key in objective_class(name).Options.model_fields
        ),
        *(f"predict-file {each}" for each in _keys(PredictConfig.model_json_schema())),
        *(f"merge-file {each}" for each in _keys(MergeRecipe.model_json_schema())),
        *(f"merge-method {name}" for name in METHODS),
        *(f"fragment {name}" for name in shipped_fragments()),
        *(f"template {name}" for name in templates()),
    }


def listed() -> set[str]:
    return set(LIST.read_text("utf-8").splitlines())


def _python(name: str, thing: Any) -> Iterator[str]:
    yield name
    if is_typeddict(thing):
        yield from _result_keys(name, thing)
    elif inspect.isclass(thing) and issubclass(thing, BaseModel):
        # The recipe's own keys cover these two.
        if thing not in (trainkit.Recipe, trainkit.TrainingConfig):
            yield from (f"{name}.{key}" for key in thing.model_fields)
    elif inspect.isclass(thing):
        if inspect.isfunction(thing.__init__):
            yield from _parameters(name, thing.__init__)
        own = (each for each in thing.__mro__ if each.__module__.startswith("trainkit"))
        for member in {key for each in own for key in vars(each) if not key.startswith("_")}:
            value = getattr(thing, member)
            yield f"{name}.{member}"
            yield from _parameters(f"{name}.{member}", value) if inspect.isroutine(value) else ()
    else:
        yield from _parameters(name, thing)


def _parameters(name: str, function: Any) -> Iterator[str]:
    """`f(2: x=)` is an optional x in the second place, and `f(x)` a required one that is passed by name."""
    parameters = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for place, each in enumerate(parameters, start=1):
        opening = {each.KEYWORD_ONLY: "", each.VAR_KEYWORD: "**"}.get(each.kind, f"{place}: ")
        yield f"{name}({opening}{each.name}{'=' * (each.default is not each.empty)})"


def _result_keys(path: str, kind: Any) -> Iterator[str]:
    if is_typeddict(kind):
        for key, own in get_type_hints(kind).items():
            yield f"{path}.{key}"
            yield from _result_keys(f"{path}.{key}", own)
    for part in get_args(kind):
        yield from _result_keys(path, part)


def _commands(name: str, command: Any) -> Iterator[str]:
    """Hidden commands and flags too."""
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{name} ARGUMENT {place}" for place in range(1, len(arguments) + 1))
    for option in (each for each in command.params if each not in arguments):
        yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for word, own in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", own)


def _keys(schema: dict[str, Any]) -> Iterator[str]:
    """Dotted, with `*` for a name of the user's, and `key=value` for each of a key's choices."""

    def below(path: str, node: Any) -> Iterator[str]:
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from below(path, schema["$defs"][node["$ref"].rpartition("/")[2]])
        yield from (
            f"{path}={value}" for value in node.get("enum", [node["const"]] if "const" in node else [])
        )
        for each in (*node.get("anyOf", ()), node.get("items")):
            yield from below(path, each)
        yield from below(f"{path}.*", node.get("additionalProperties"))
        for key, own in node.get("properties", {}).items():
            yield (inner := f"{path}.{key}".removeprefix("."))
            yield from below(inner, own)

    return below("", schema)


if __name__ == "__main__":
    new = public() - listed()
    LIST.write_text("".join(f"{line}\n" for line in sorted(listed() | new)), "utf-8")
    print("\n".join(sorted(new)) or "Nothing is new.")
