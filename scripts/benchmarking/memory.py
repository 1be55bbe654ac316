"""A process's memory, as Linux counts it."""

import re
from pathlib import Path


def resident_bytes(pid: int, field: str) -> int:
    """`field` is one of its status file's, such as VmRSS."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
