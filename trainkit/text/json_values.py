"""JSON values, without the leniencies of `json` that would lose or damage text."""

import json
import math
from decimal import Decimal
from typing import Any

from trainkit.errors import UserError

MAX_DEPTH = 64
TOO_DEEP = f"lists and objects are nested over {MAX_DEPTH} levels deep here; flatten them, or remove the row"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object")
        result[key] = value
    return result


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def parse_json_cell(value: Any, where: str, what: str) -> Any:
    """Parses a string, which is how a flat table holds a list or an object. Other values pass."""
    if not isinstance(value, str):
        return value
    try:
        result = DECODER.decode(value)
    except RecursionError as error:
        raise UserError(f"{where}: {TOO_DEEP}") from error
    except ValueError as error:
        hint = "write it as json.dumps does, with double quotes"
        raise UserError(f"{where}: {what} is not valid JSON ({error}); {hint}") from error
    check_depth(result, where)
    check_storable(result, where)
    return result


def check_depth(value: Any, where: str) -> None:
    """Templates and encoders recurse, and would fail far from the row that is to blame."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (holders := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    raise UserError(f"{where}: {TOO_DEEP}")


def check_storable(value: Any, where: str) -> None:
    """Refuses a value that cannot be written as JSON in UTF-8."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        found = f"\\u{ord(error.object[error.start]):04x} is half of a character (a lone surrogate)"
        raise UserError(f"{where}: {found}; remove it, or restore the other half") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{where}: {error}; use only text, numbers, lists and objects") from error


def as_text(value: Any, where: str, what: str) -> str:
    if isinstance(value, str):
        return value
    if _is_number(value):
        return str(value)
    raise UserError(
        f"{where}: {what} is {describe_value(value)}, not text; put text there, or remove the row"
    )


def describe_value(value: Any) -> str:
    """A value's kind, for messages."""
    if value is None or isinstance(value, bool | float):
        return json.dumps(value)
    kinds = {list: "a list", dict: "an object", str: "text", int: "a number"}
    return kinds.get(type(value), f"of type {type(value).__name__}")


def _is_number(value: Any) -> bool:
    # NaN is how pandas writes a missing cell.
    return type(value) in (int, Decimal) or (isinstance(value, float) and math.isfinite(value))
