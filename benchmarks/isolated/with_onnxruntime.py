"""Running an exported model in onnxruntime."""

from typing import Any

import onnxruntime


def run_model(serialized_model: bytes, features: Any) -> list[Any]:
    return onnxruntime.InferenceSession(serialized_model).run(None, {"features": features})
