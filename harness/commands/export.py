"""`underwood export`: write a model for other runtimes."""

import json
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from harness.errors import InputError
from harness.output.paths import check_output_path
from sim.system.atomic import write_atomically
lazy from algorithms.converters.to_onnx import to_onnx
lazy from harness.commands.model_loading import open_model


def export_model(model_path: Path, onnx_path: Path) -> int:
    """Write the model at `model_path` as ONNX, with its schema in the metadata. Return its tree count."""
    if find_spec("onnx") is None:
        raise InputError("exporting needs the onnx package; install it with: pip install onnx")
    check_output_path(onnx_path, model_path)
    with ExitStack() as exit_stack:
        forest, schema = open_model(exit_stack, model_path)
        schema_json = schema.to_json()
        metadata = {name: json.dumps(schema_json[name]) for name in ("features", "target", "classes")}
        with write_atomically(onnx_path, InputError) as staged_path:
            staged_path.write_bytes(to_onnx(forest, metadata).SerializeToString())
    return forest.trees
