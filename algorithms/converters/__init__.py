"""Import of other libraries' models, and export to ONNX."""
