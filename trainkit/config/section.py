"""What all sections of a recipe share: strict keys, field helpers, and checks across fields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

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
