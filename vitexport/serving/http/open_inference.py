"""The Open Inference Protocol's routes. Names and tensors are those of a Triton pack, so clients can move."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vitexport import __version__
from vitexport.backends.pipeline import Pipeline
from vitexport.bundle.graphs import TensorSpec
from vitexport.predict.scheduler import Sample
from vitexport.serving import triton
from vitexport.serving.http import tensors
from vitexport.serving.http.bodies import json_reply, read_body
from vitexport.serving.http.service import Service

_VERSION = "1"
_TOO_LARGE = "This request", "Use binary tensors, in and out, or send a smaller batch."


def routes(service: Service) -> list[Route]:
    """Each loaded graph is a model, under the name that its pack would have."""
    pipelines = (part for each in service.model.pipelines for part in each.by_graph())
    models = {service.name + each.manifest.graph.suffix: each for each in pipelines}

    def named(request: Request) -> tuple[str, Pipeline]:
        name, version = request.path_params["name"], request.path_params.get("version", _VERSION)
        if name not in models or version != _VERSION:
            known = " or ".join(models)
            raise HTTPException(404, f"This server has only the model {known}, in version {_VERSION}.")
        return name, models[name]

    def saying(content: Any) -> Callable[[Request], Awaitable[Response]]:
        """A function is given the name and the pipeline of the model that was asked for."""

        async def say(request: Request) -> Response:
            return json_reply(content(*named(request)) if callable(content) else content)

        return say

    async def infer(request: Request) -> Response:
        name, pipeline = named(request)
        graph, about = pipeline.manifest.graph, {"model_name": name, "model_version": _VERSION}
        is_ranked = service.task.ranks_classes and not graph.outputs[0].on_device
        labels = (pipeline.manifest.labels or ()) if is_ranked else ()
        with service.ticket(request) as ticket:
            body = await read_body(request, service.max_body, ticket.body)
            length = request.headers.get(triton.JSON_LENGTH)
            await ticket.reserve(await service.aside(tensors.reading_bytes, body, length, graph), *_TOO_LARGE)
            asked, samples = await ticket.aside(tensors.read_request, body, length, graph)
            ticket.body.hold(sum(each.nbytes for sample in samples for each in sample.values()))
            del body
            await ticket.reserve(tensors.replying_bytes(asked, samples, graph, labels), *_TOO_LARGE)
            outputs = await service.infer([Sample(pipeline, each) for each in samples])
            text, binary = await ticket.aside(tensors.write_reply, asked, outputs, graph, labels, about)
            if not binary:
                return ticket.reply(text)
            headers = {triton.JSON_LENGTH: str(sum(map(len, text)))}
            return ticket.reply(text + binary, "application/octet-stream", headers)

    extensions = "binary_tensor_data", "classification", "model_configuration"
    index = [{"name": name, "version": _VERSION, "state": "READY"} for name in models]
    found = [
        Route("/v2", saying({"name": "vitexport", "version": __version__, "extensions": extensions})),
        Route("/v2/health/live", saying({"live": True})),
        Route("/v2/health/ready", saying({"live": True, "ready": True})),
        Route("/v2/repository/index", saying(index), methods=["POST"]),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        found += [
            Route(model, saying(_metadata)),
            Route(f"{model}/config", saying(_configuration)),
            Route(f"{model}/ready", saying(lambda name, _: {"name": name, "ready": True})),
            Route(f"{model}/infer", infer, methods=["POST"]),
        ]
    return found


def _metadata(name: str, pipeline: Pipeline) -> dict[str, Any]:
    def described(each: TensorSpec) -> dict[str, Any]:
        return {"name": each.name, "datatype": triton.DATATYPES[each.dtype], "shape": each.batched(-1)}

    return {
        "name": name,
        "versions": [_VERSION],
        "platform": triton.platform(pipeline.spec.backend == "tensorrt"),
        "inputs": list(map(described, pipeline.manifest.graph.inputs)),
        "outputs": list(map(described, pipeline.manifest.graph.outputs)),
    }


def _configuration(name: str, pipeline: Pipeline) -> dict[str, Any]:
    """Triton's own form of the same, from which its example clients learn the input's layout."""
    manifest = pipeline.manifest
    image, *others = map(triton.described, manifest.graph.inputs)
    preprocessing = manifest.preprocessing
    layout = "NONE" if preprocessing.frames else "NHWC" if preprocessing.normalise_in_graph else "NCHW"
    return {
        "name": name,
        "platform": triton.platform(pipeline.spec.backend == "tensorrt"),
        "max_batch_size": manifest.input.batches[-1],
        "input": [image | {"format": f"FORMAT_{layout}"}, *others],
        "output": list(map(triton.described, manifest.graph.outputs)),
        "dynamic_batching": {},
        "parameters": {key: {"string_value": each} for key, each in triton.parameters(manifest).items()},
    }
