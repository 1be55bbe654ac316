"""JSON and images, as replies have them."""

import asyncio
import base64
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL import Image
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vitexport.results import plain
from vitexport.serving.http.budget import Claim

JSON = "application/json"
_PIECE = 3 << 16
"""In bytes. A multiple of three, so that its base64 has no padding."""


@dataclass(frozen=True)
class Base64:
    """It is encoded as it is sent, so the whole text never exists."""

    content: bytes


Part = bytes | Base64
P = TypeVar("P", bound=Part)


class Reply(Response):
    """It is sent a piece at a time, and is counted against the budget until the client has read it."""

    def __init__(self, parts: Sequence[Part], claim: Claim, kind: str, headers: Mapping[str, str]) -> None:
        self._parts, self._claim = list(parts), claim
        sizes = [len(each if isinstance(each, bytes) else each.content) for each in parts]
        self._length = sum(
            size if isinstance(each, bytes) else -(-size // 3) * 4
            for each, size in zip(parts, sizes, strict=True)
        )
        super().__init__(None, 200, {**headers, "Content-Length": str(self._length)}, kind)
        claim.hold(sum(sizes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for piece in self._pieces():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                if self._length > _PIECE:
                    await asyncio.sleep(0)  # A fast reader never makes `send` wait.
                if self._claim.connection.transport.is_closing():
                    await asyncio.sleep(0)  # Until uvicorn knows.
                    break
            await send({"type": "http.response.body"})
        finally:
            self._parts.clear()
            self._claim.hold(0)

    def _pieces(self) -> Iterator[bytes]:
        for part in self._parts:
            content = part if isinstance(part, bytes) else part.content
            for start in range(0, len(content), _PIECE):
                piece = content[start : start + _PIECE]
                yield piece if isinstance(part, bytes) else base64.b64encode(piece)


def as_json(content: Any) -> str:
    """In ASCII, as the command prints it, so that any text can be sent."""
    return json.dumps(plain(content), separators=(",", ":"))


def json_with(content: Mapping[str, Any], more: Mapping[str, Sequence[P]]) -> list[P | bytes]:
    """An object that has `more` members, whose values are already JSON."""
    text = as_json(content).encode()
    if not more:
        return [text]
    parts: list[P | bytes] = [text[:-1]]
    for key, value in more.items():
        parts += [b"," * (parts != [b"{"]) + as_json(key).encode() + b":", *value]
    return [*parts, b"}"]


def as_base64(content: bytes) -> list[Part]:
    """A JSON string."""
    return [b'"', Base64(content), b'"']


def json_reply(content: Any) -> Response:
    return Response(as_json(content), media_type=JSON)


def as_jpeg(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "jpeg", quality=80)
    return content.getvalue()
