"""Finding, parsing and writing config files, and finding the files that they name."""

import os
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from harness.configs.yaml_limits import MAX_BYTES, LimitError, check_limits
from harness.errors import InputError

EXPERIMENTS_DIRECTORY = next(filter(Path.exists, (parent / "experiments" for parent in Path(__file__).parents[1:3])))
"""The shipped experiments, in a wheel or in a checkout."""


def find_file(path_text: str, *directories: Path) -> Path | None:
    """Return `path_text` in the first of `directories` that has it, or else in the current directory, or None."""
    for directory in (*directories, Path()):
        if os.path.exists(path := directory / os.path.expanduser(path_text)):  # noqa: PTH110, PTH111 (these never raise)
            return path
    return None


def read_yaml_text(path: Path) -> str:
    """Return the text of a UTF-8 file of at most MAX_BYTES. Raise InputError otherwise."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)  # A pipe or a device has no size to check first.
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: a YAML file may have at most 1 MiB; is this a data file?")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save the file as UTF-8") from None


def parse_yaml(text: str, location: str, show_line_numbers: bool = True) -> Any:
    """Return the value of the YAML `text`. Raise InputError, prefixed by `location`, if it is invalid."""
    try:
        check_limits(text)
        return YAML(typ="safe", pure=True).load(text)
    except LimitError as error:
        raise InputError(f"{location}{f', line {error.line}' * show_line_numbers}: {error}") from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if show_line_numbers and error.problem_mark else ""
        problem = str(error.problem).partition(" with value")[0]
        raise InputError(f"{location}{line}: not valid YAML: {problem}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{location}: not valid YAML: {str(error).splitlines()[0]}") from None


def write_yaml(values: dict[str, Any], path: Path, comment: str = "") -> None:
    """Write `values` to `path`, below the lines of `comment`."""
    yaml = YAML()
    yaml.width = 1000
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"# {line}\n" for line in comment.splitlines())
        yaml.dump(values, file)


def locate_file(path_text: str, directory: Path) -> Path:
    """Return the absolute path of a file that a config in `directory` names. Raise ValueError if it is absent."""
    if (path := find_file(path_text, directory)) is None:
        raise ValueError(f"no file {path_text!r} beside the config or in the current directory")
    return path.resolve()


def locate_plugin(name: str, directory: Path) -> str:
    """Return the absolute path of a `.py` plug-in. Any other `name` is returned unchanged."""
    return str(locate_file(name, directory)) if name.endswith(".py") else name
