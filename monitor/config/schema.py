"""Generates the JSON Schema of a configuration file, for editors and for the manual.

The schema describes the file as people write it, with its shorthands, and not the parsed settings. It cannot express
rules that span several keys.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from monitor.config.base import Address, Section, as_list, as_mapping, as_segment_mapping, duration, period, period_name
from monitor.config.settings import Settings
from monitor.core.times import DURATION_PATTERN, format_duration

_VARIABLE = {"type": "string", "pattern": r"\$\{\w+\}"}
_DURATION = {"type": "string", "pattern": f"^{DURATION_PATTERN}$"}
_NULL = {"type": "null"}


def json_schema() -> JsonSchemaValue:
    generated = Settings.model_json_schema(schema_generator=_FileSchemaGenerator)
    # `defaults` stays as it was written until it is merged into a model, whose keys it has.
    defaults = generated["properties"]["defaults"]
    generated["properties"]["defaults"] = {"$ref": "#/$defs/ModelSettings", "description": defaults["description"]}
    generated["anyOf"] = [{"required": [key]} for key in ("models", "include", "experiments")]
    return {"$schema": _FileSchemaGenerator.schema_dialect, **generated, "title": "model-monitor"}


class _FileSchemaGenerator(GenerateJsonSchema):
    """Widens pydantic's schema to what an editor sees in a valid file.

    An editor reads `1.10` as a number where the daemon reads text, and it sees a ${NAME} before the variable is filled
    in.
    """

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return self._or_variable(super().str_schema(schema) | {"type": ["string", "number", "boolean"]})

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return self._or_variable(super().int_schema(schema))

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return self._or_variable(super().float_schema(schema))

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return self._or_variable(super().bool_schema(schema))

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        return self._or_variable(super().literal_schema(schema))

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        """Describe the shorthands that the validators in `base` accept."""
        function, inner = schema["function"]["function"], super().function_before_schema(schema)
        if function in (duration, period, period_name):
            zero = [{"const": 0}] if function is duration else []
            return self._any_of(_DURATION, _VARIABLE, *zero)
        if function is as_list:
            return self._any_of(inner, inner["items"])
        if function in (as_mapping, as_segment_mapping):
            mapping = {"type": "object", "additionalProperties": self._any_of(inner["additionalProperties"], _NULL)}
            name = {"type": "string"}
            crossed = [{"type": "array", "items": name, "minItems": 1}] if function is as_segment_mapping else []
            entries = {"type": "array", "items": self._any_of(name, mapping, *crossed)}
            return self._any_of(mapping, entries, name, _NULL)
        return inner

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Show a default as it would be written. An empty or derived default is left to the key's description."""
        generated, default = self.generate_inner(schema["schema"]), schema.get("default")
        if default in (None, (), {}) or isinstance(default, Section):
            return generated
        if isinstance(default, int) and _DURATION in generated.get("anyOf", ()):
            return generated | {"default": format_duration(default) if default else 0}
        return generated | {"default": str(default) if isinstance(default, Address) else self.encode_default(default)}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        """Keep the keys in the order in which they are declared, which the manual follows."""
        return value

    def _any_of(self, *schemas: JsonSchemaValue) -> JsonSchemaValue:
        return self.get_flattened_anyof(list(schemas))

    def _or_variable(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        takes_any_text = "string" in schema.get("type", ()) and not {"pattern", "enum", "const"} & schema.keys()
        return schema if takes_any_text else self._any_of(schema, _VARIABLE)
