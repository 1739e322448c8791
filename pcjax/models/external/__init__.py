"""Models that JAX cannot trace: Python functions and ONNX files."""
