"""Making memory that a request has freed leave the process."""

import ctypes
import platform
import traceback

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK = 4 << 20


def map_large_blocks() -> None:
    """By default glibc learns to keep blocks of up to 32 MB, and keeps them in each thread's own arena."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK)


def trim() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def forget_locals(error: BaseException | None) -> None:
    """An error's traceback would keep a request's pixels until the garbage collector came by."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
