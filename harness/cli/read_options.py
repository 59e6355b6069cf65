"""The options that control how a file is read. Every command that reads a table takes all of them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, get_args

import typer

from harness.datasets.options import ColumnKind, DateOrder, DecimalMark, Reading, parse_separator


def create_option_parser(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap `parse` so that its ValueError becomes a usage error."""

    def parse_option(text: str) -> Any:
        try:
            return parse(str(text))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parse_option


def _parse_choice(choices: Any, text: str) -> Any:
    if text not in get_args(choices):
        raise ValueError(f"{text!r} is not one of {', '.join(map(repr, get_args(choices)))}")
    return text


def _parse_type(text: str) -> tuple[str, ColumnKind]:
    column, _, kind = text.rpartition("=")
    if not column:
        raise ValueError("give a column and its type, as in zip=text")
    return column, _parse_choice(ColumnKind, kind)


def _create_option(parse: Callable[[str], Any], metavar: str, help_text: str, *names: str) -> Any:
    return typer.Option(*names, parser=create_option_parser(parse), metavar=metavar, help=help_text)


_OPTIONS = {
    "header": Annotated[
        bool | None,
        typer.Option("--header/--no-header", show_default=False, help="Whether the first row names the columns."),
    ],
    "skip_lines": Annotated[
        int | None, typer.Option(min=0, max=2**30, metavar="N", help="Lines to skip before the table.")
    ],
    "separator": Annotated[
        Any, _create_option(parse_separator, "MARK", "The delimiter: a character such as ';', tab or space.")
    ],
    "decimal": Annotated[
        Any, _create_option(lambda text: _parse_choice(DecimalMark, text), "MARK", "The decimal mark: . or ,")
    ],
    "date_order": Annotated[
        Any,
        _create_option(
            lambda text: _parse_choice(DateOrder, text), "ORDER", "For dates such as 01/02/2024: dmy, mdy or ymd."
        ),
    ],
    "types": Annotated[
        list[str] | None,
        _create_option(
            _parse_type, "COLUMN=TYPE", "Read a column as number, date or text. It can be repeated.", "--type"
        ),
    ],
}


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `reading` parameter of `command` with one typer option for each field of `Reading`."""

    @wraps(command)
    def call_with_read_options(**arguments: Any) -> None:
        option_values = {name: arguments.pop(name) for name in _OPTIONS}
        option_values["types"] = tuple(option_values["types"] or ())
        command(**arguments, reading=Reading(**option_values))

    command_parameters = [
        parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "reading"
    ]
    read_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _OPTIONS.items()
    ]
    call_with_read_options.__signature__ = inspect.Signature(command_parameters + read_parameters)  # type: ignore[attr-defined]
    call_with_read_options.__annotations__ = {
        parameter.name: parameter.annotation for parameter in command_parameters + read_parameters
    }
    return call_with_read_options
