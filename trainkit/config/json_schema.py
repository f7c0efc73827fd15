"""The JSON Schema of a recipe's file."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import WithDefaultSchema

from trainkit.config.recipe import Recipe
from trainkit.config.section import Section


class _Generator(GenerateJsonSchema):
    def default_schema(self, schema: WithDefaultSchema) -> JsonSchemaValue:
        """A section's own keys carry the defaults, so its default as a whole is never encoded."""
        if isinstance(schema.get("default"), Section):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema(schema_generator=_Generator)
    schema["properties"]["extends"] = {
        "title": "Extends",
        "description": "Files or shipped fragments that this recipe is laid over, in order.",
        "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
