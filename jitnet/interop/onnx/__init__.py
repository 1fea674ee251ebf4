"""Writing networks and trained models as ONNX files."""
