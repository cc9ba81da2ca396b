"""From a predictor to an ONNX file."""
