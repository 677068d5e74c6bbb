"""Read an ONNX graph as nodes."""
