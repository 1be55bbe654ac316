"""Every user of a machine can read each process's command line, so a camera's password is wiped from ours."""

import os
from contextlib import suppress
from pathlib import Path

from vitexport.redaction import without_url_passwords

_ARGUMENTS_START = 45
"""Among the fields that follow the name in Linux's /proc/PID/stat: the address of the command line."""


def wipe_passwords() -> None:
    """Python has its own copy of the arguments."""
    with suppress(OSError):
        typed = Path("/proc/self/cmdline").read_bytes()
        shown = b"\0".join(
            os.fsencode(without_url_passwords(os.fsdecode(each))) for each in typed.split(b"\0")
        )
        if shown == typed:
            return
        import ctypes

        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        if address := int(fields[_ARGUMENTS_START]):
            size = len(typed) - 1  # It must still end in a NUL.
            ctypes.memmove(address, shown.ljust(size, b"\0"), size)
