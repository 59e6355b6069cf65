"""Generate the command-line reference, the config reference and the JSON Schema. `make docs` runs this script."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from harness.cli.application import app
from harness.configs.schema import build_schema, format_schema
from sim.units import format_size

CLI_HEADER = """# Command-line reference

`make docs` generates this page from the commands' help. `underwood COMMAND --help` prints the same text, and
`underwood --version` prints the version.
"""
CONFIG_HEADER = """# Config reference

This page lists every key of an [experiment's config](config.md). `make docs` generates it from `harness/configs/`.
"""
TYPE_NAMES = {"boolean": "`true`, `false`", "object": "mapping"}
BOUND_NAMES = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "below"}
SCHEMA = build_schema()

type Schema = dict[str, Any]


def format_table_row(*cells: str) -> str:
    """Return a Markdown table row, with the whitespace in `cells` collapsed."""
    return "| " + " ".join(" | ".join(cell.replace("|", r"\|") for cell in cells).split()) + " |\n"


def iter_command_sections() -> Iterator[str]:
    """Yield the usage, description and parameter table of each command."""
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=name)
        usage = " ".join(command.collect_usage_pieces(context))
        yield f"\n## `underwood {name}`\n\n```text\nunderwood {name} {usage}\n```\n\n{command.help}\n"
        if help_records := [record for parameter in command.params if (record := parameter.get_help_record(context))]:
            yield "\n| Parameter | Meaning |\n|---|---|\n"
            yield from (format_table_row(f"`{syntax}`", text.replace("<", "&lt;")) for syntax, text in help_records)


def list_alternatives(key: Schema) -> list[Schema]:
    """Return the non-null schemas that `key` accepts."""
    return [alternative for alternative in key.get("anyOf", [key]) if alternative.get("type") != "null"]


def find_subsection(key: Schema) -> Schema | None:
    """Return the section that `key` contains, directly or as the items of a list or mapping."""
    for alternative in list_alternatives(key):
        for schema in (alternative, alternative.get("items"), alternative.get("additionalProperties")):
            if isinstance(schema, dict) and "$ref" in schema:
                return SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]]
    return None


def format_values(schema: Schema) -> str:
    """Describe the values that `schema` accepts."""
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"]) if len(schema["enum"]) < 8 else "measure"
    if schema.get("type") == "array":
        return f"{format_values(schema['items']) or 'value'}, or a list" if schema.get("several") else "list"
    type_name = schema.get("format") or schema.get("type", "object" if "$ref" in schema else "")
    bounds = [f"{word} {schema[name]:,}" for name, word in BOUND_NAMES.items() if abs(schema.get(name, 2**29)) < 2**29]
    return ", ".join([TYPE_NAMES.get(type_name, type_name), *bounds]).replace(", to", " to")


def format_default(key: Schema, is_required: bool) -> str:
    """Return the default of `key` as it is written in a config."""
    value = key.get("default")
    value = value.get("name") if isinstance(value, dict) else value
    if value in (None, ""):
        return "required" if is_required else ""
    if key.get("format") == "size" and value:
        return f"`{format_size(value).replace(' ', '')}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def iter_config_sections(section: Schema, path: str) -> Iterator[str]:
    """Yield the table of the section at the dotted `path`, and then those of its subsections."""
    yield f"\n## {f'`{path}`' if path else 'Top level'}\n\n| Key | Values | Default | Meaning |\n|---|---|---|---|\n"
    subsections = {}
    for name, key in sorted(section["properties"].items(), key=lambda item: item[0] in ("figure", "claims")):
        key_path, label = f"{path}.{name}".lstrip("."), f"`{name}`"
        if subsection := find_subsection(key):
            subsections[key_path], label = subsection, f"[{label}](#{key_path.replace('.', '')})"
        default = "" if path == "machine.device" else format_default(key, name in section.get("required", ()))
        values = " or ".join(map(format_values, list_alternatives(key)))
        yield format_table_row(label, values, default, key.get("description", ""))
    for key_path, subsection in subsections.items():
        yield from iter_config_sections(subsection, key_path)


def generate_pages() -> dict[str, str]:
    """Return the content of each generated file, by its name in docs/."""
    return {
        "cli.md": CLI_HEADER + "".join(iter_command_sections()),
        "config-reference.md": CONFIG_HEADER + "".join(iter_config_sections(SCHEMA, "")),
        "config.schema.json": format_schema(),
    }


if __name__ == "__main__":
    for name, text in generate_pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
