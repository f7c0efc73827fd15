"""Writes out a resolved recipe or the recipe's JSON Schema, and compares two recipes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import WithDefaultSchema

from trainkit.config.loading.document import LINE_SEPARATORS, escape_variables
from trainkit.config.recipe import Recipe
from trainkit.config.sections.runtime import HardwareConfig
from trainkit.options import KeyPath, Section, dotted, sections_of


class _SchemaGenerator(GenerateJsonSchema):
    def default_schema(self, schema: WithDefaultSchema) -> JsonSchemaValue:
        """Leave out a section's default, since its keys carry theirs."""
        if isinstance(schema.get("default"), Section):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema(schema_generator=_SchemaGenerator)
    schema["properties"]["extends"] = {
        "title": "Extends",
        "description": "Files or shipped fragments that this recipe overrides, in order.",
        "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def resolved_values(recipe: Recipe) -> dict[str, Any]:
    """Every value that defines the run's updates, defaults included. Loading it gives the same run."""
    values = recipe.model_dump(exclude_none=True)
    training = values["training"]
    # For these, being left out means something other than the default.
    optional = (*HardwareConfig.model_fields, "bucket_size", "zero_out_prompt_loss", "log_attention_entropy")
    unset = [name for name in optional if not recipe.training.given(name)]
    unset += ["train_steps"] if recipe.training.step_limit is None else []
    for name in [*unset, "accum_count"]:
        training.pop(name, None)
    training["model_path"] = str(Path(recipe.training.model_path).absolute())
    # Unlike accum_count, this gives the same updates on any number of ranks.
    training["micro_batches_per_step"] = recipe.training.step_sizes
    # In these, a key that is left unset takes its value from elsewhere.
    for part in ("encoder", "decoder", "embeddings"):
        values["model"][part] = getattr(recipe.model, part).model_dump(exclude_unset=True)
    if recipe.training.backend == "transformers":  # The model's own config decides all others.
        values["model"] = recipe.model.model_dump(include={"architecture", "n_positions"}, exclude_none=True)
    values["inference"] = recipe.inference.model_dump(exclude_unset=True)
    return values


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # In any other style PyYAML writes these as line breaks, which our reader does not take them for.
    style = '"' if any(each in text for each in LINE_SEPARATORS) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", escape_variables(text), style)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)


class _AsWrittenDumper(_Dumper):
    """Puts no quotes around text that looks like a number or a switch, since the schema types it."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        return "tag:yaml.org,2002:str" if tag.endswith((":int", ":float", ":bool")) else tag


for _kind in (bool, int, float):
    _AsWrittenDumper.add_representer(_kind, lambda dumper, value: _represent_text(dumper, str(value).lower()))


def to_yaml(values: dict[str, Any], *, as_written: bool = False) -> str:
    """`as_written` is for a document's values, whose scalars are still text."""
    dumper = _AsWrittenDumper if as_written else _Dumper
    return yaml.dump(values, Dumper=dumper, sort_keys=False, allow_unicode=True, width=110)


def is_default(recipe: Recipe, key: str, value: Any) -> bool:
    """Whether `value` is the default of that dotted key."""
    for path, section in sections_of(recipe):
        for name, field in type(section).model_fields.items():
            if dotted((*path, name)) == key:
                return bool(field.default == value)
    return False


def differences(old: Any, new: Any, path: KeyPath = ()) -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key whose value differs, with both values. None stands for unset."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in dict.fromkeys([*old, *new]):
            yield from differences(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield dotted(path), old, new
