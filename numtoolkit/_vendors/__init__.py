"""The arguments of a case, from ONNX test folders and MIOpenDriver's lines."""
