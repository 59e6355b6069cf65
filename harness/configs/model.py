"""The sections of a config for the ensembles other than forests, and for scoring."""

from dataclasses import fields
from typing import Any, Literal, Self, get_type_hints

from pydantic import Field, create_model, model_validator

from algorithms.boosting.spec import BoostingSpec
from algorithms.mondrian.spec import MondrianSpec
from harness.configs.section import Section


def _create_section_class(spec_class: Any, **field_overrides: Any) -> Any:
    """Return a section with the fields and checks of `spec_class`, except its tree count and seed (see `forest`)."""

    class SpecSection(Section):
        def get_parameters(self) -> dict[str, Any]:
            """Return the keyword arguments of the spec class."""
            return self.model_dump(exclude_none=True, exclude={"positive_class"})

        @model_validator(mode="after")
        def _check_spec(self) -> Self:
            spec_class(**self.get_parameters())
            return self

    hints = get_type_hints(spec_class)
    spec_fields: Any = {field.name: (hints[field.name], field.default) for field in fields(spec_class)[2:]}
    return create_model(
        spec_class.__name__.replace("Spec", "Config"), __base__=SpecSection, **spec_fields | field_overrides
    )


BoostingConfig = _create_section_class(BoostingSpec, positive_class=(str | int | None, None))
MondrianConfig = _create_section_class(MondrianSpec, lifetime=(float | None, None))


class ScoringConfig(Section):
    engine: Literal["walker", "quickscorer"] | None = None
    """The engine whose predictions the run times. See [scoring](scoring.md)."""
    layout: Literal["breadth-first", "depth-first", "packed"] = "breadth-first"
    """The order of the walker's nodes. `packed` groups them into pages."""
    rows: int = Field(default=1000, ge=1, le=10**6)
    """The number of rows in one pass, limited to the held-out rows."""
    request_rows: int = Field(default=1, ge=1, le=10**6)
    """The number of rows in one request."""
