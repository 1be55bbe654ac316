"""Building TensorRT engines, and what they were built for."""
