"""The JSON Schema of a recipe's file."""

from typing import Any

from trainkit.config.recipe import Recipe


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for field in section["properties"].values():
            if "$ref" in field:
                field.pop("default", None)  # A section's own keys carry the defaults.
    schema["properties"]["extends"] = {
        "title": "Extends",
        "description": "Files or shipped fragments that this recipe is laid over, in order.",
        "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
