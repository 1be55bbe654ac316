"""What needs data: measured ranges, FP16, and the INT8 recipe."""
