"""Keeping cameras' passwords out of every message, and out of the command line."""

import os
import re
from contextlib import suppress
from pathlib import Path

IN_PASSWORD = r"(?!@[\w.:-]+/[^?@\s]*\?[\w-]+=|(?<=:)\d+(?:/[^?@\s]*)?\?[\w-]+=)"
"""A URL's password does not begin at a port, or go on past a host, that a query follows."""
_URL_PASSWORD = re.compile(
    rf"""(\w:/+[^\s:/]*:)(?:(?!\s|\d+[/\s])(?:{IN_PASSWORD}(?!['"] | \S*://).)*|(?:{IN_PASSWORD}\S)*)(?=@)"""
)
"""Greedy, since people do leave an @, a slash or a space in one unescaped. A path turns // into /.

It crosses no space after what looks like a port, and none that ends a quotation or starts another address.
"""
_ADDRESS = re.compile(r"\b[a-z][a-z\d+.-]+:/\S+", re.IGNORECASE)
_IN_QUERY = re.compile(r"""(?<=[?&;])([^=?&;]+=)([^&]+?)(?=&|['")]+[.,:]?$|$)""")
_HARMLESS = re.compile(
    r"(user(name)?|usr|loginuse|action|cam(era)?|chn|channel|(sub)?(stream|type)|profile|mode|codec|format"
    r"|size|res(olution)?|width|height|quality|fps|(frame|bit)?rate|flip|latency|timeout)=",
    re.IGNORECASE,
)
"""Cameras have too many names for a password to list, so every other key of a query is taken for one."""
_VALUE = r"""=)("[^"]*"|'[^']*'|[^&\s]+)"""
_NAMED_SECRET = re.compile(rf"((?:pas\w*|ps?wd?|token|secret|key|sig\w*|auth\w*){_VALUE}", re.IGNORECASE)
_NAMED_PASSWORD = re.compile(rf"((?:passw(?:or)?d|passphrase|user-pw|proxy-pw){_VALUE}", re.IGNORECASE)
_ARGUMENTS_START = 45
"""Among the fields that follow the name in Linux's /proc/PID/stat: the address of the command line."""


def without_url_passwords(text: str) -> str:
    """A camera's address may be typed in the wrong place, and any message may then repeat it."""
    text = _NAMED_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(r"\1***", text))
    text = re.sub(r"\bgst:.*=.*", lambda found: _NAMED_SECRET.sub(r"\1***", found[0]), text)
    return _ADDRESS.sub(lambda found: split_secrets(found[0])[0], text)


def split_secrets(address: str) -> tuple[str, list[str]]:
    """An address without the secrets that follow an = in it, and those secrets."""
    secrets = []

    def hide(found: re.Match[str]) -> str:
        secrets.append(found[2].strip("\"'"))
        return f"{found[1]}***"

    def hide_unless_harmless(found: re.Match[str]) -> str:
        # A number of one or two digits is a channel, which tells two cameras apart.
        return found[0] if _HARMLESS.fullmatch(found[1]) or re.fullmatch(r"\d\d?", found[2]) else hide(found)

    return _NAMED_SECRET.sub(hide, _IN_QUERY.sub(hide_unless_harmless, address)), secrets


def wipe_passwords() -> None:
    """From our command line, which every user of the machine can read. Python has its own copy of it."""
    with suppress(OSError):
        typed = Path("/proc/self/cmdline").read_bytes()
        words = (os.fsencode(without_url_passwords(os.fsdecode(each))) for each in typed.split(b"\0"))
        if (shown := b"\0".join(words)) == typed:
            return
        import ctypes

        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        if address := int(fields[_ARGUMENTS_START]):
            size = len(typed) - 1  # It must still end in a NUL.
            ctypes.memmove(address, shown.ljust(size, b"\0"), size)
