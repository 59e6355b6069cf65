"""What all sections of a config have in common."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, WithJsonSchema, field_validator

from sim.units import parse_duration, parse_size

Item = TypeVar("Item")


def _create_unit_validator(parse: Callable[[str], float]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


Size = Annotated[
    int, _create_unit_validator(parse_size), WithJsonSchema({"type": ["number", "string"], "format": "size"})
]
Seconds = Annotated[
    float, _create_unit_validator(parse_duration), WithJsonSchema({"type": ["number", "string"], "format": "time"})
]
OneOrMany = Annotated[
    list[Item],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(json_schema_extra={"several": True}),
]
"""A list. A single item is short for a list of that item."""


def reject_booleans(mapping: Any) -> Any:
    """Return `mapping`. Raise ValueError if a value is a boolean, which pydantic would coerce to 0 or 1."""
    for key, value in mapping.items() if isinstance(mapping, dict) else ():
        if isinstance(value, bool):
            raise ValueError(f"{key} cannot be {str(value).lower()}")
    return mapping


def get_config_directory(info: ValidationInfo) -> Path:
    """Return the directory of the config that is being validated. The paths in it are relative to that."""
    return Path(info.context["directory"]) if info.context else Path()


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _check_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation not in (bool, bool | None):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value

    def require_exactly_one(self, *names: str) -> None:
        """Raise ValueError unless exactly one of the fields `names` is set."""
        set_names = [name for name in names if getattr(self, name) is not None]
        if len(set_names) != 1:
            raise ValueError(
                f"give exactly one of {', '.join(names)}" + (f", not {' and '.join(set_names)}" * bool(set_names))
            )
