"""The JSON Schema of a config file, including its sweep and the short forms that validation accepts."""

import json
import re
from typing import Any

from harness.configs.run import Config

_NAMED_DEFINITIONS = ("MachineConfig", "Device")
"""These accept a name, or a mapping with only the values that differ."""
_GRID_SCHEMA = {"type": "object", "additionalProperties": {"type": ["array", "object"]}}
_SWEEP_SCHEMA = {
    "anyOf": [_GRID_SCHEMA, {"type": "array", "items": _GRID_SCHEMA}],
    "description": "Maps dotted keys to lists of values, and [every combination runs](config.md#sweeps-and-overrides).",
}
_OMITTED_KEYWORDS = ("title", "gt", "ge", "lt", "le")
"""pydantic adds these, and editors do not use them."""


def build_schema() -> dict[str, Any]:
    """Return pydantic's schema of `Config` plus the `sweep` key. Its descriptions have Markdown links."""
    schema = Config.model_json_schema()
    schema["properties"]["sweep"] = _SWEEP_SCHEMA
    return schema


def format_schema() -> str:
    """Return the schema for editors, as JSON text."""
    schema = build_schema()
    del schema["required"]  # The sweep or the command line may give a section.
    for name in _NAMED_DEFINITIONS:
        schema["$defs"][name].pop("required", None)
        schema["$defs"][name]["type"] = ["object", "string"]
    schema["$defs"]["MachineConfig"]["properties"]["prefetch"]["type"] = ["string", "boolean"]
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "An Underwood experiment"}
    return json.dumps(header | _adapt_for_editors(schema), indent=1, ensure_ascii=False) + "\n"


def _adapt_for_editors(schema: dict[str, Any]) -> dict[str, Any]:
    adapted = {key: value for key, value in schema.items() if key not in _OMITTED_KEYWORDS}
    for key in adapted.keys() & {"$defs", "properties"}:
        adapted[key] = {name: _adapt_for_editors(child) for name, child in adapted[key].items()}
    for key in adapted.keys() & {"items", "additionalProperties"}:
        adapted[key] = _adapt_for_editors(adapted[key]) if isinstance(adapted[key], dict) else adapted[key]
    if "anyOf" in adapted:
        adapted["anyOf"] = [*map(_adapt_for_editors, adapted["anyOf"])]
    if "description" in adapted:
        adapted["description"] = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", " ".join(adapted["description"].split()))
    if adapted.get("type") == "string" and "enum" not in adapted:  # A column may be called 2024.
        adapted["type"] = ["string", "number"]
    if adapted.pop("several", False):
        return {"anyOf": [adapted, adapted["items"]], "description": adapted.get("description", "")}
    return adapted
