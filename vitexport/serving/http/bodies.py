"""A request's body, within a limit of size and of time."""

import zlib
from collections.abc import AsyncGenerator, Iterable

import anyio
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vitexport.errors import InputError

STALL_SECONDS = 10.0
_MOST_FIELDS = 16
_LONGEST_NAME = 255
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_SEND_A_FILE = "Send one image as the body, or as a form's one file: curl -F image=@cat.jpg"


def require_within(request: Request, limit: int) -> None:
    """By what it states, so before any of it is read."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)


async def read_body(request: Request, limit: int) -> bytes:
    chunks, size, stream = [], 0, request.stream()
    while True:
        with anyio.move_on_after(STALL_SECONDS) as waiting:
            chunk = await anext(stream, None)
        if waiting.cancelled_caught:
            request.state.has_ended = True
            reason = f"The body stopped for {STALL_SECONDS:g} s. Send it again."
            raise HTTPException(408, reason, {"Connection": "close"})
        if chunk is None:
            request.state.has_ended = True
            break
        if (size := size + len(chunk)) > limit:
            raise _too_large(limit)
        chunks.append(chunk)
    body, encoding = b"".join(chunks), request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "That Content-Encoding cannot be read. Use gzip, deflate or none.")
    return body if encoding == "identity" else await anyio.to_thread.run_sync(_inflated, body, limit)


async def read_file(request: Request, limit: int, options: Iterable[str]) -> tuple[bytes, str | None]:
    """The body, or a form's file and its name. `options` are those that belong in the query."""
    body = await read_body(request, limit)
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return body, None

    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(request.headers, whole(), max_files=1, max_fields=_MOST_FIELDS)
    parser.spool_max_size = limit  # Or it would go to a temporary file, and wear a board's flash.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InputError(f"The form cannot be read: {str(error).rstrip('.')}.", _SEND_A_FILE) from error
    try:
        if misplaced := next((name for name in options if name in form), None):
            raise InputError(f"The form has {misplaced}.", f"Put it in the query: /predict?{misplaced}=...")
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                return await part.read(), (part.filename or "")[:_LONGEST_NAME] or None
    finally:
        await form.close()
    raise InputError("The form has no file.", _SEND_A_FILE)


class Refusal(Response):
    """It is sent at once, and what the client still sends is then thrown away for a while.

    Closing on it would reset the connection, and a client that sends before it reads would never see why.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with anyio.move_on_after(STALL_SECONDS):
            while not scope.get("state", {}).get("has_ended") and (await receive()).get("more_body"):
                pass
        await send({"type": "http.response.body"})


def _inflated(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        content = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError("The body is not compressed as it says.", "Check its Content-Encoding.") from error
    if len(content) > limit:
        raise _too_large(limit)
    if not inflater.eof:
        raise InputError("The compressed body is cut off.", "Send it again.")
    return content


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"The body is over {limit / 1e6:g} MB. Send less, or raise the server's limit.")
