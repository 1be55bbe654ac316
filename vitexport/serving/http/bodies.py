"""The bodies of requests and replies, within limits of size, time and memory."""

import asyncio
import base64
import io
import json
import math
import zlib
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL import Image
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vitexport.errors import InputError
from vitexport.results import plain
from vitexport.serving.http.budget import Claim
from vitexport.serving.http.connections import PACE, TooSlow, connection_of

_MOST_FIELDS = 16
_LONGEST_NAME = 255
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_BEST_COMPRESSION = 1032
"""Of deflate."""
_INFLATED_AT_ONCE = 1 << 18
_UNCLAIMED = 1 << 12
"""So that a trickle never joins those who wait for memory."""
_SEND_A_FILE = "Send one image as the body, or as a form's one file: curl -F image=@cat.jpg"

_Chunks = AsyncGenerator[bytes, None]


async def read_body(request: Request, limit: int, claim: Claim) -> bytes:
    body = io.BytesIO()  # Joining the chunks would hold them twice.
    async with aclosing(_claimed(request, limit, claim)) as chunks:
        async for chunk in chunks:
            body.write(chunk)
    return body.getvalue()


async def read_file(
    request: Request, limit: int, claim: Claim, options: Iterable[str]
) -> tuple[bytes, str | None]:
    """The body, or a form's file and its name. `options` are those that belong in the query."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await read_body(request, limit, claim), None
    async with aclosing(_claimed(request, limit, claim)) as chunks:
        parser = MultiPartParser(request.headers, chunks, max_files=1, max_fields=_MOST_FIELDS)
        parser.spool_max_size = limit  # Or it would go to a temporary file, and wear a board's flash.
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise InputError(f"The form cannot be read: {str(error).rstrip('.')}.", _SEND_A_FILE) from error
        finally:
            vars(parser).clear()  # Its callbacks refer back to it, which would keep the fields.
    try:
        if misplaced := next((name for name in options if name in form), None):
            raise InputError(f"The form has {misplaced}.", f"Put it in the query: /predict?{misplaced}=...")
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                return await part.read(), (part.filename or "")[:_LONGEST_NAME] or None
    finally:
        await form.close()
    raise InputError("The form has no file.", _SEND_A_FILE)


JSON = "application/json"
_PIECE = 1 << 18
"""In bytes. A multiple of four, so that it is a whole piece of base64."""


class Refusal(Response):
    """It is sent at once, and what the client still sends is then thrown away for a while.

    Closing on it would reset the connection, and a client that sends before it reads would never see why.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TooSlow), connection_of(scope).waiting(for_a_body=True):
            while not scope["state"].get("has_ended") and (await receive()).get("more_body"):
                pass
        await send({"type": "http.response.body"})


async def _claimed(request: Request, limit: int, claim: Claim) -> _Chunks:
    """Only what has arrived is claimed, so that a slow upload holds next to nothing."""
    is_stated = "transfer-encoding" not in request.headers
    stated = int(request.headers.get("content-length", 0)) if is_stated else limit
    if stated > limit:
        raise _too_large(limit)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "That Content-Encoding cannot be read. Use gzip, deflate or none.")
    chunks, most = _received(request, limit), stated
    if encoding != "identity":
        chunks, most = _inflated(chunks), min(_BEST_COMPRESSION * stated, limit)
    async with aclosing(chunks):
        size = 0
        async for chunk in chunks:
            if (size := size + len(chunk)) > limit:
                raise _too_large(limit)
            if size - claim.held > _UNCLAIMED:
                await claim.take(size - claim.held, of=most)
            yield chunk


async def _received(request: Request, limit: int) -> _Chunks:
    connection, size = connection_of(request.scope), 0
    async with aclosing(request.stream()) as stream:
        while True:
            try:
                with connection.waiting(for_a_body=True):
                    chunk = await anext(stream, None)
            except TooSlow:
                request.state.has_ended = True
                reason = f"The body came too slowly. Send it again, at {PACE // 1000} kB a second or more."
                raise HTTPException(408, reason, {"Connection": "close"}) from None
            if chunk is None:
                request.state.has_ended = True
                return
            if (size := size + len(chunk)) > limit:
                raise _too_large(limit)
            connection.moved(len(chunk))
            yield chunk


async def _inflated(chunks: _Chunks) -> _Chunks:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                while not inflater.eof and (part := inflater.decompress(chunk, _INFLATED_AT_ONCE)):
                    chunk = inflater.unconsumed_tail
                    yield part
                    await asyncio.sleep(0)  # One chunk may hold megabytes.
    except zlib.error as error:
        raise InputError("The body is not compressed as it says.", "Check its Content-Encoding.") from error
    if not inflater.eof:
        raise InputError("The compressed body is cut off.", "Send it again.")


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"The body is over {limit / 1e6:g} MB. Send less, or raise the server's limit.")


@dataclass(frozen=True)
class Base64:
    """It is encoded as it is sent, so the whole text never exists."""

    content: bytes

    def __len__(self) -> int:
        return 4 * math.ceil(len(self.content) / 3)

    def __getitem__(self, span: slice) -> bytes:
        return base64.b64encode(self.content[span.start // 4 * 3 : span.stop // 4 * 3])


Part = bytes | Base64
P = TypeVar("P", bound=Part)


class Reply(Response):
    """It is sent a piece at a time, and is counted against the budget until the client has read it."""

    def __init__(self, parts: Sequence[Part], claim: Claim, kind: str, headers: Mapping[str, str]) -> None:
        self._parts, self._claim, self._length = list(parts), claim, sum(map(len, parts))
        super().__init__(None, 200, {**headers, "Content-Length": str(self._length)}, kind)
        claim.hold(sum(len(each if isinstance(each, bytes) else each.content) for each in parts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = (each[at : at + _PIECE] for each in self._parts for at in range(0, len(each), _PIECE))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for piece in pieces:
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
