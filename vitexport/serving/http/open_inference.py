"""The Open Inference Protocol's routes. Names and tensors are those of a Triton pack, so clients can move."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vitexport import __version__
from vitexport.bundle.manifest import Manifest
from vitexport.predict.scheduler import Sample
from vitexport.serving import triton
from vitexport.serving.http import tensors
from vitexport.serving.http.bodies import read_body
from vitexport.serving.http.replies import json_reply
from vitexport.serving.http.service import Service

_VERSION = "1"
_TOO_LARGE = "This request", "Use binary tensors, in and out, or send a smaller batch."


def routes(service: Service) -> list[Route]:
    name, metadata = service.name, _metadata(service)
    configuration = _configuration(service.manifest, metadata)
    about = {"model_name": name, "model_version": _VERSION}

    def require_ours(request: Request) -> None:
        asked = request.path_params
        if (asked.get("name", name), asked.get("version", _VERSION)) != (name, _VERSION):
            raise HTTPException(404, f"This server has only the model {name}, in version {_VERSION}.")

    def saying(content: Any) -> Callable[[Request], Awaitable[Response]]:
        async def say(request: Request) -> Response:
            require_ours(request)
            return json_reply(content)

        return say

    async def infer(request: Request) -> Response:
        require_ours(request)
        task = service.task
        with service.ticket(request) as ticket:
            body = await read_body(request, service.max_body, ticket.body)
            length = request.headers.get(triton.JSON_LENGTH)
            await ticket.reserve(await service.aside(tensors.reading_bytes, body, length, task), *_TOO_LARGE)
            asked, batch = await ticket.aside(tensors.read_request, body, length, task)
            ticket.body.hold(batch.nbytes)
            del body
            await ticket.reserve(tensors.replying_bytes(asked, batch, task), *_TOO_LARGE)
            rows = await service.infer([Sample(service.manifest.preprocessing, each) for each in batch])
            text, binary = await ticket.aside(tensors.write_reply, asked, rows, task, about)
            if not binary:
                return ticket.reply(text)
            headers = {triton.JSON_LENGTH: str(sum(map(len, text)))}
            return ticket.reply(text + binary, "application/octet-stream", headers)

    server = {
        "name": "vitexport",
        "version": __version__,
        "extensions": ["binary_tensor_data", "classification", "model_configuration"],
    }
    found = [
        Route("/v2", saying(server)),
        Route("/v2/health/live", saying({"live": True})),
        Route("/v2/health/ready", saying({"live": True, "ready": True})),
        Route(
            "/v2/repository/index",
            saying([{"name": name, "version": _VERSION, "state": "READY"}]),
            methods=["POST"],
        ),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        found += [
            Route(model, saying(metadata)),
            Route(f"{model}/config", saying(configuration)),
            Route(f"{model}/ready", saying({"name": name, "ready": True})),
            Route(f"{model}/infer", infer, methods=["POST"]),
        ]
    return found


def _metadata(service: Service) -> dict[str, Any]:
    takes, gives = service.manifest.input, service.task.layout.outputs
    return {
        "name": service.name,
        "versions": [_VERSION],
        "platform": triton.platform(service.model.backend == "tensorrt"),
        "inputs": [
            {"name": takes.name, "datatype": triton.DATATYPES[takes.dtype], "shape": [-1, *takes.shape[1:]]}
        ],
        "outputs": [{"name": each.name, "datatype": "FP32", "shape": [-1, *each.shape]} for each in gives],
    }


def _configuration(manifest: Manifest, metadata: dict[str, Any]) -> dict[str, Any]:
    """Triton's own form of the same, from which its example clients learn the input's layout."""
    (takes,), gives = (
        [
            {"name": each["name"], "data_type": f"TYPE_{each['datatype']}", "dims": each["shape"][1:]}
            for each in side
        ]
        for side in (metadata["inputs"], metadata["outputs"])
    )
    preprocessing = manifest.preprocessing
    layout = "NONE" if preprocessing.frames else "NHWC" if preprocessing.normalise_in_graph else "NCHW"
    return {
        "name": metadata["name"],
        "platform": metadata["platform"],
        "max_batch_size": manifest.input.batches[-1],
        "input": [takes | {"format": f"FORMAT_{layout}"}],
        "output": gives,
        "dynamic_batching": {},
        "parameters": {key: {"string_value": each} for key, each in triton.parameters(manifest).items()},
    }
