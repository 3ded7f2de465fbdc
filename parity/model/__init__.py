"""Audits an ONNX model: finds its activations, and grades backends on the values that reach them."""
