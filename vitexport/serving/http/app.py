"""The routes, and what is common to them: who may call, what an error looks like, and what is counted."""

import base64
import hashlib
import logging
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from vitexport.errors import InputError, VitexportError
from vitexport.names import TOKEN_VARIABLE
from vitexport.serving.http import budget, open_inference, uploads
from vitexport.serving.http.access import Access
from vitexport.serving.http.bodies import Refusal, as_json, json_reply
from vitexport.serving.http.cameras import Cameras
from vitexport.serving.http.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]

_WITHOUT_TOKEN = ("/", "/health", "/v2/health/live", "/v2/health/ready")
"""Probes, and the page, which holds no data and asks for the token."""
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_CLIENT_LEFT = 499
"""nginx's code. It is only ever counted."""

_log = logging.getLogger(__name__)


def create_app(service: Service, cameras: Cameras, access: Access) -> Starlette:
    text = (files(__package__) / "page.html").read_text("utf-8")
    policy, started = _policy(text), round(time.time(), 3)

    async def page(request: Request) -> Response:
        return HTMLResponse(text, headers={"Content-Security-Policy": policy})

    async def health(request: Request) -> Response:
        count, up = len(cameras.stats), cameras.up
        state = "busy" if service.is_busy else "ok" if up == count else "degraded"
        return json_reply({"status": state, "cameras": count, "cameras_up": up})

    async def status(request: Request) -> Response:
        model = service.model
        about: dict[str, object] = {"model": service.name, "task": service.manifest.task, "how": service.how}
        about |= {"frames": model.frames, "started": started, **model.caveats}
        labels = service.run.task.labels if service.manifest.text else None
        about |= {"takes": model.task.takes, "prompts": labels and labels[: uploads.MOST_PROMPTS]}
        limits = {"max_body_mb": service.max_body / 1e6, "max_queue": service.max_queue}
        return json_reply({**about, **limits, "cameras": list(cameras.status())})

    async def metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"Content-Type": kind})

    routes = [
        Route("/predict", partial(uploads.predict, service), methods=["POST"]),
        Route("/", page),
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", metrics),
        Route("/events", cameras.events),
        Route("/cameras/{camera}/frame", cameras.frame),
        *open_inference.routes(service),
    ]
    guarded = [Route(each.path, _guarded(each, service, access), methods=each.methods) for each in routes]
    handlers = {HTTPException: _no_such_route, Exception: _error_reply}
    return Starlette(routes=guarded, exception_handlers=handlers)


def _guarded(route: Route, service: Service, access: Access) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        started, status = time.perf_counter(), 500
        try:
            try:
                _require_access(request, access, needs_token=route.path not in _WITHOUT_TOKEN)
                if route.path != "/":  # The page shows what is wrong.
                    _require_model(service, tells_why=route.path not in _WITHOUT_TOKEN)
                reply = await route.endpoint(request)
            except (HTTPException, VitexportError, ClientDisconnect) as error:
                reply = await _error_reply(request, error)
                budget.forget_locals(error)
            status = reply.status_code
            reply.headers.update(_HEADERS)
            return reply
        finally:
            seconds = time.perf_counter() - started
            service.metrics.requests.labels(route.path, status).inc()
            if status == 200:
                service.metrics.seconds.labels(route.path).observe(seconds)
            # An open page asks many times a second.
            level = logging.DEBUG if (request.method, status) == ("GET", 200) else logging.INFO
            _log.log(level, "%s %s: %d in %.1f ms", request.method, route.path, status, 1000 * seconds)

    return endpoint


def _require_access(request: Request, access: Access, *, needs_token: bool) -> None:
    if not access.answers_to(request.headers.get("host", "")):
        raise HTTPException(403, f"Call this server by its address. For another name, set {TOKEN_VARIABLE}.")
    if needs_token and not access.accepts(request.headers.get("authorization", "")):
        reason = "This needs the server's token. Send the header Authorization: Bearer TOKEN"
        raise HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})


def _require_model(service: Service, *, tells_why: bool) -> None:
    if fault := service.fault:
        why = f" {fault.cause}" if tells_why and isinstance(fault, VitexportError) else ""
        raise HTTPException(503, f"The model has failed.{why} Start the server again.")
    if service.is_stuck:
        raise HTTPException(503, "The model has stopped answering. Start the server again.")


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    fix = "Use POST /predict, the routes under /v2, or GET /, /health, /status, /metrics or /events."
    explained = HTTPException(error.status_code, f"{error.detail}. {fix}", error.headers)
    return await _error_reply(request, explained)


async def _error_reply(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_LEFT)
    if isinstance(error, VitexportError):
        error = HTTPException(400 if isinstance(error, InputError) else 500, str(error))
    if not isinstance(error, HTTPException):
        error = HTTPException(500, "The server failed. Its log has the cause.")
    return Refusal(as_json({"error": error.detail}), error.status_code, error.headers, "application/json")


def _policy(page: str) -> str:
    """The page may run only its own script, and talk only to this server."""
    own = [
        f"{kind}-src 'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
        for kind, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    never = [f"{each} 'none'" for each in ("default-src", "form-action", "frame-ancestors")]
    return "; ".join([*never, "img-src blob: data:", "connect-src 'self'", *own])
