"""Writes docs/options.md from the recipe's schema. Run it with the Python that has trainkit."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trainkit
from trainkit.config.sections.objective import objective_class, objective_names

PAGE = Path(__file__).resolve().parents[1] / "docs" / "options.md"
COMMAND = ".venv/bin/python scripts/option_reference.py"

_HEADING = f"""# Options

Every key of a recipe, with its type and default. [Recipes](recipes.md) says how they work together, and
`trainkit schema` prints them for editors. This page is generated: change a field's description in
`trainkit/config/`, and run `{COMMAND}`.
"""
_COLUMNS = "| Key | Type | Default | Meaning |\n| --- | --- | --- | --- |"
_TYPES = {"integer": "whole number", "number": "number", "string": "text", "boolean": "true or false"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

Schema = dict[str, Any]


def render(schema: Schema) -> str:
    return "\n".join([_HEADING, *_section(schema, "", schema["$defs"], {}), *_objectives()])


def _objectives() -> Iterator[str]:
    for name in objective_names():
        if fields := objective_class(name).Options.model_json_schema()["properties"]:
            yield f"## `objective`, with `type: {name}`\n\n{_COLUMNS}"
            yield from (_row(key, field) for key, field in fields.items())
            yield ""


def _section(section: Schema, path: str, definitions: Schema, shown: dict[str, Schema]) -> Iterator[str]:
    """Its table, and then those of the sections in it. `shown` has the tables that came before, by path."""
    fields = section["properties"]
    nested = {key: found for key, field in fields.items() if (found := _nested(field))}
    own = {key: field for key, field in fields.items() if key not in nested}
    yield f"## {_title(path)}\n"
    if description := section.get("description"):
        yield f"{' '.join(description.split())}\n"
    for other, its_fields in shown.items():
        # A part of the model repeats most of the model's keys.
        same = [key for key, field in own.items() if its_fields.get(key) == field]
        if len(same) > 3:
            yield f"As in {_title(other)}: {', '.join(f'`{key}`' for key in same)}.\n"
            own = {key: field for key, field in own.items() if key not in same}
    shown[path] = own
    if own:
        yield _COLUMNS
        yield from (_row(key, field) for key, field in own.items())
        yield ""
    for key, (name, infix) in nested.items():
        inner = definitions[name]
        if inner["properties"] in shown.values():
            inner = inner | {"description": fields[key]["description"]}
        yield from _section(inner, f"{path}.{key}{infix}".lstrip("."), definitions, shown)


def _title(path: str) -> str:
    return f"`{path}`" if path else "The top level"


def _nested(field: Schema) -> tuple[str, str] | None:
    """The definition of the section that a field holds, and what stands between the two in a key's path."""
    for choice in field.get("anyOf", [field]):
        values = choice.get("additionalProperties")
        for candidate, infix in ((choice, ""), (values, ".NAME")):
            if isinstance(candidate, dict) and "$ref" in candidate:
                return candidate["$ref"].rpartition("/")[2], infix
    return None


def _row(key: str, field: Schema) -> str:
    default = field.get("default")
    shown = "unset" if default is None else f"`{_yaml(default)}`"
    cells = (f"`{key}`", _type(field), shown, " ".join(field["description"].split()))
    return f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def _yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    is_plain = isinstance(value, str) and value.isprintable() and value and " " not in value
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _type(field: Schema) -> str:
    if "anyOf" in field:
        shared = {key: field[key] for key in _BOUNDS if key in field}
        return " or ".join(_type(each | shared) for each in field["anyOf"] if each.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{_yaml(each)}`" for each in field.get("enum", [field.get("const")]))
    if "examples" in field:
        return "transform"
    if field.get("type") == "array":
        return f"list of {_type(field['items'])}" if field.get("items") else "list"
    bounds = " and ".join(f"{sign} {field[key]:g}" for key, sign in _BOUNDS.items() if key in field)
    return f"{_TYPES.get(field.get('type', ''), 'mapping')} {bounds}".strip()


if __name__ == "__main__":
    PAGE.write_text(render(trainkit.schema()), encoding="utf-8")
    print(PAGE)
