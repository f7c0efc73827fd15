"""Typed options: the base class of recipe sections, their diagnostics, memory sizes and spelling hints."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

KeyPath: TypeAlias = tuple[str | int, ...]

# No real model is larger, so a file that claims more is damaged.
MAX_LAYERS = 1000
MAX_EXPERTS = 4096
MAX_VOCABULARY = 2**21

COLLECTING = {"collecting": True}
"""The validation context of a caller that collects conflicts itself, to report them all at once."""

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *([kmgt])(i?)b?", re.IGNORECASE)


def parse_size(text: str) -> int | None:
    """Parse `16GiB` (powers of 1,024) or `16GB` (of 1,000) into bytes. None if it has no valid unit."""
    match = _SIZE.fullmatch(text.strip())
    return match and int(
        float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)
    )


def format_size(size: float, space: str = " ") -> str:
    return f"{size / 2**30:.2f}{space}GiB" if size >= 2**30 else f"{size / 2**20:.0f}{space}MiB"


def closest(word: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    by_folded = {name.lower(): name for name in known}
    matches = get_close_matches(word := word.lower().replace("-", "_"), by_folded, cutoff=cutoff)
    # difflib takes two swapped letters for two slips.
    return by_folded[max(matches, key=lambda each: sorted(each) == sorted(word))] if matches else None


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    guess = closest(word, known)
    return f"did you mean `{guess}`?" if guess else None


def guess_or_choices(word: str, choices: Collection[str]) -> str:
    return did_you_mean(word, choices) or f"choose from {', '.join(choices)}"


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


@dataclass(frozen=True)
class Diagnostic:
    """An error or warning about a key.

    `related` lists the other keys that it depends on. Keys are dotted and relative to the section that
    reports them, or given as a path.
    """

    key: str | KeyPath
    message: str
    related: tuple[str | KeyPath, ...] = ()

    @property
    def paths(self) -> list[KeyPath]:
        return [_as_path(key) for key in (self.key, *self.related)]

    def __str__(self) -> str:
        return f"{dotted(self.paths[0])}: {self.message}"


def _as_path(key: str | KeyPath) -> KeyPath:
    return tuple(key.split(".")) if isinstance(key, str) else key


def under(section: str | KeyPath, diagnostics: Iterable[Diagnostic]) -> Iterator[Diagnostic]:
    """Prefix a nested section's diagnostics with its path."""
    for diagnostic in diagnostics:
        key, *related = ((*_as_path(section), *path) for path in diagnostic.paths)
        yield Diagnostic(key, diagnostic.message, tuple(related))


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
        """Errors: values that are each valid, but incompatible."""
        return iter(())

    def warnings(self) -> Iterator[Diagnostic]:
        """Valid values that do nothing in this recipe, or less than one would expect."""
        return iter(())

    def given(self, name: str) -> bool:
        """Whether the recipe sets this key explicitly."""
        return name in self.model_fields_set

    def unused(self, reason: str, *names: str) -> Iterator[Diagnostic]:
        """A "has no effect" warning for each of `names` that differs from its default."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                yield Diagnostic(name, f"has no effect {reason}")

    @model_validator(mode="after")
    def _check_conflicts(self, info: ValidationInfo) -> Self:
        if info.context != COLLECTING and (found := list(self.conflicts())):
            raise ValueError("; ".join(map(str, found)))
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


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _parse_exponent(value: Any) -> Any:
    """Accept `1e5` for an integer."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], BeforeValidator(_as_list)]
Integer = Annotated[int, BeforeValidator(_parse_exponent)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(_parse_exponent)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_parse_exponent)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
