"""Models to and from other tools: ONNX and PyTorch."""
