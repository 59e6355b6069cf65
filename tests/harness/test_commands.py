"""The command line's help, usage errors and imports."""

import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from algorithms import BUILDERS
from harness.analysis.style import COLORS, assign_builder_styles
from harness.cli.application import app


def test_every_argument_and_option_has_help():
    commands = get_command(app).commands
    assert [
        (name, parameter.name)
        for name, command in commands.items()
        for parameter in command.params
        if not parameter.help
    ] == []


def test_the_list_of_commands_truncates_no_summary():
    command_list = CliRunner().invoke(app, ["--help"], terminal_width=78).output.partition("Commands:")[2]
    assert "check-builder" in command_list
    assert "..." not in command_list


@pytest.mark.parametrize("value", ["log2", "0", "1.5", "nan"])
def test_an_invalid_max_features_is_rejected_with_the_rule(value):
    result = CliRunner().invoke(app, ["train", "a.csv", "--target=y", "--out=model", f"--max-features={value}"])
    assert "must be sqrt, all" in result.output


@pytest.mark.parametrize(
    ("modules", "forbidden_modules"),
    [
        ("harness.cli.application", {"numba", "numpy", "pandas", "pydantic"}),
        ("harness.analysis.postprocessing, harness.analysis.comparison", {"numba"}),
    ],
)
def test_help_and_drawing_load_no_library_that_they_do_not_use(modules, forbidden_modules):
    script = f"import sys, {modules}; print(*sys.modules)"
    assert not forbidden_modules & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_each_built_in_builder_has_a_fixed_color():
    assert [assign_builder_styles([name])[name][0] for name in BUILDERS] == COLORS[: len(BUILDERS)]
