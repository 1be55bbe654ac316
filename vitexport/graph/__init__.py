"""Exact rewrites: ONNX in, ONNX out, no data needed. Each pass returns how many places it changed."""
