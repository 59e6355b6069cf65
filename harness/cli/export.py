"""The arguments and output of `underwood export`."""

from pathlib import Path
from typing import Annotated

import typer

lazy from harness.commands.export import export_model


def handle_export(
    model: Annotated[Path, typer.Argument(help="A file that `train` wrote.", metavar="MODEL")],
    onnx: Annotated[Path, typer.Option(help="The ONNX file to write.", metavar="FILE")],
) -> None:
    """Write a model as ONNX.

    Its columns, categories and labels go into the metadata.
    """
    print(f"Wrote {export_model(model, onnx):,} trees to {onnx}.")
