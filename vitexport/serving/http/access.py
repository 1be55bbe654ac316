"""Where the server listens, and who may use it."""

import errno
import hmac
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from vitexport.errors import InputError, MachineError, first_line, opt, warn
from vitexport.names import TOKEN_VARIABLE

_SHORTEST_SAFE_TOKEN = 16
_SEND_BUFFER = 1 << 18
_BACKLOG, _SILENT_SECONDS = 2048, 7


@dataclass(frozen=True)
class Access:
    family: socket.AddressFamily
    address: tuple[Any, ...]
    token: str | None = field(repr=False)
    is_open: bool
    """Whether the user has asked for no check at all."""

    @classmethod
    def settle(cls, host: str, port: int, *, require_token: bool) -> "Access":
        if not (isinstance(port, int) and 0 <= port <= 65535):
            raise InputError(f"There is no port {port}.", "Pass one up to 65535, or 0 for any that is free.")
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{opt.host(host)} is no address: {first_line(error)}.",
                "Pass 127.0.0.1 for this machine alone, or 0.0.0.0 for every network.",
            ) from error
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        token = _token() if require_token else None
        if not (token or ip_address(address[0]).is_loopback):
            if require_token:
                raise InputError(
                    f"Other machines can reach {host}, and {TOKEN_VARIABLE} is not set.",
                    f"Run export {TOKEN_VARIABLE}=$(openssl rand -hex 16), "
                    f"or let anyone in with {opt.require_token(False)}.",
                )
            warn(f"Anyone who can reach {host} can use the model and watch the cameras.")
        return cls(family, address, token, not require_token)

    def listen(self) -> socket.socket:
        try:
            listener = socket.create_server(self.address, family=self.family, backlog=_BACKLOG)
        except OSError as error:
            kind = MachineError if error.errno == errno.EADDRINUSE else InputError
            (host, port, *_), reason = self.address, os.strerror(error.errno or 0)
            raise kind(
                f"Cannot listen on port {port} of {host}: {reason}.",
                f"Choose another {opt.port} or {opt.host}.",
            ) from error
        # A reply is two writes, and Nagle's algorithm would hold the second back for 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel would otherwise keep megabytes for each slow reader, outside the server's budget.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        if hasattr(socket, "TCP_DEFER_ACCEPT"):  # Linux then keeps a silent client, at no cost to the server.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_SECONDS)
        return listener

    def accepts(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        return self.token is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.token.encode())
        )

    def answers_to(self, host: str) -> bool:
        """Without a token, a web page that points its own name at 127.0.0.1 could watch the cameras."""
        if self.token or self.is_open:
            return True
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or "localhost"
            return name in ("localhost", socket.gethostname().lower()) or bool(ip_address(name))
        return False


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise InputError(f"{TOKEN_VARIABLE} cannot be sent in an HTTP header.", "Use printable ASCII.")
    if 0 < len(token) < _SHORTEST_SAFE_TOKEN:
        warn(f"{TOKEN_VARIABLE} has under {_SHORTEST_SAFE_TOKEN} characters, so it could be guessed.")
    return token or None
