"""JSON and images, as replies have them."""

import base64
import io
import json
from typing import Any

from PIL import Image
from starlette.responses import Response

from vitexport.results import plain


def as_json(content: Any) -> str:
    """In ASCII, as the command prints it, so that any text can be sent."""
    return json.dumps(plain(content), separators=(",", ":"))


def json_reply(content: Any) -> Response:
    return Response(as_json(content), media_type="application/json")


def as_jpeg(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "jpeg", quality=80)
    return content.getvalue()


def as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
