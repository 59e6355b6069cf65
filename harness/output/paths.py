"""Validate an output path before any work is done."""

import os
from pathlib import Path

from harness.errors import InputError
from sim.system.atomic import is_stream


def check_output_path(output_path: Path, *input_paths: Path) -> None:
    """Raise InputError if `output_path` is a directory, a device, a pipe or one of `input_paths`."""
    resolved = Path(os.path.realpath(output_path))  # Once its parents exist, `absent/../input.csv` names the input.
    if resolved.is_dir():
        raise InputError(f"{output_path} is a directory; give the name of a file")
    if is_stream(output_path) or is_stream(resolved):
        raise InputError(
            f"{output_path} is a device or a pipe, which the finished file would replace; give the name of a file"
        )
    if resolved.exists() and any(path.exists() and resolved.samefile(path) for path in input_paths):
        raise InputError(f"{output_path} is also an input; give another name")
