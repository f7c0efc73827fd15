"""Typed options: the base class of recipe sections, their diagnostics, and spelling hints."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

# Amounts of memory, as users write and read them, and the sizes that no real model passes.


MAX_LAYERS = 1000
MAX_VOCABULARY = 2**21

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *([kmgt])(i?)b?", re.IGNORECASE)


def parse_size(text: str) -> int | None:
    """In bytes: `16GiB` counts in 1,024s, and `16GB` in 1,000s. None if it is no size with a unit."""
    match = _SIZE.fullmatch(text.strip())
    return match and int(
        float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)
    )


def format_size(size: float, space: str = " ") -> str:
    return f"{size / 2**30:.2f}{space}GiB" if size >= 2**30 else f"{size / 2**20:.0f}{space}MiB"


# Guesses at what a misspelt name was meant to be.


def closest(word: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    by_folded = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower().replace("-", "_"), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    guess = closest(word, known)
    return f"did you mean `{guess}`?" if guess else None


def guess_or_choices(word: str, choices: Collection[str]) -> str:
    return did_you_mean(word, choices) or f"choose from {', '.join(choices)}"


KeyPath: TypeAlias = tuple[str | int, ...]

COLLECTING = {"collecting": True}
"""The validation context of a caller that gathers conflicts itself, to report them all at once."""


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


@dataclass(frozen=True)
class Diagnostic:
    """Something to say about a key. `rests_on` lists the other keys that the verdict depends on.

    Keys are dotted and relative to the section that reports them, or given as a path.
    """

    key: str | KeyPath
    message: str
    rests_on: tuple[str, ...] = ()

    @property
    def paths(self) -> list[KeyPath]:
        return [tuple(key.split(".")) if isinstance(key, str) else key for key in (self.key, *self.rests_on)]


def under(section: str, diagnostics: Iterable[Diagnostic]) -> Iterator[Diagnostic]:
    """The warnings of a nested section, as those of the one that holds it."""
    return (Diagnostic(f"{section}.{each.key}", each.message) for each in diagnostics)


class Section(BaseModel):
    """A mapping in a recipe."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        populate_by_name=True,
        defer_build=True,
    )

    def conflicts(self) -> Iterator[Diagnostic]:
        """Values that are each valid, but cannot hold together."""
        return iter(())

    def warnings(self) -> Iterator[Diagnostic]:
        """Valid values that do nothing in this recipe, or less than one would expect."""
        return iter(())

    def given(self, name: str) -> bool:
        """Whether the recipe sets this key itself."""
        return name in self.model_fields_set

    def idle(self, reason: str, *names: str) -> Iterator[Diagnostic]:
        """A warning for each of `names` that was moved off its default to no effect."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                yield Diagnostic(name, f"has no effect {reason}")

    @model_validator(mode="after")
    def _check_conflicts(self, info: ValidationInfo) -> Self:
        if info.context != COLLECTING and (found := list(self.conflicts())):
            raise ValueError("; ".join(f"{dotted(each.paths[0])}: {each.message}" for each in found))
        return self


def sections_of(section: Section, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Section]]:
    """`section` and every section nested in it, each with its path."""
    yield path, section
    for name, value in section:
        if isinstance(value, Section):
            yield from sections_of(value, (*path, name))
        elif isinstance(value, dict):
            for key, item in value.items():
                if isinstance(item, Section):
                    yield from sections_of(item, (*path, name, key))


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _whole(value: Any) -> Any:
    """Lets `1e5` stand for a whole number, as it would in Python."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], BeforeValidator(_listed)]
Whole = Annotated[int, BeforeValidator(_whole)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
