"""Finding a row's column by the name that a person would write for it."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainkit.config.spelling import did_you_mean
from trainkit.errors import UserError
from trainkit.text.json_values import as_text

_ABSENT = object()
_NAMES_SHOWN = 30


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    where: str

    def has(self, name: str) -> bool:
        return self._find(self.cells, name) is not _ABSENT

    def get(self, name: str | None) -> Any:
        """The value, or None if there is no such column."""
        value = _ABSENT if name is None else self._find(self.cells, name)
        return None if value is _ABSENT else value

    def value(self, name: str) -> Any:
        value = self._find(self.cells, name)
        if value is _ABSENT:
            raise self.missing(name)
        return value

    def text(self, name: str) -> str:
        return as_text(self.value(name), self.where, f"`{name}`")

    def names(self) -> list[str]:
        """The columns, with `a.b` for those inside an object."""
        return list(_names(self.cells))

    def listing(self) -> str:
        names = self.names()
        more = ", ..." if len(names) > _NAMES_SHOWN else ""
        return ", ".join(f"`{name[:60]}`" for name in names[:_NAMES_SHOWN]) + more

    def missing(self, name: str) -> UserError:
        hint = did_you_mean(name, self.names()) or "add it, or name another in `fields`"
        return UserError(f"{self.where}: there is no column `{name}` among {self.listing()}; {hint}")

    def _find(self, cells: dict[str, Any], name: str) -> Any:
        if name in cells:
            return cells[name]
        wanted = normalize_column_name(name)
        matches = [key for key in cells if normalize_column_name(key) == wanted]
        if len(matches) > 1:
            found = f"`{name}` could be {matches[0]!r} or {matches[1]!r}"
            raise UserError(f"{self.where}: {found}; name one of them exactly in `fields`")
        return cells[matches[0]] if matches else self._find_nested(cells, name)

    def _find_nested(self, cells: dict[str, Any], name: str) -> Any:
        outer_name, dot, inner_name = name.rpartition(".")
        outer = self._find(cells, outer_name) if dot else None
        return self._find(outer, inner_name) if isinstance(outer, dict) else _ABSENT


def normalize_column_name(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def _names(cells: dict[str, Any]) -> Iterator[str]:
    for name, value in cells.items():
        if isinstance(value, dict) and value:
            yield from (f"{name}.{inner}" for inner in value)
        else:
            yield name
