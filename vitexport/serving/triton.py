"""Triton Inference Server: a model of its repository, and a client that runs one over HTTP."""

import json
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

import numpy as np

from vitexport.backends.runner import Feeds, Runner, RunSpec
from vitexport.bundle import Array, Graph, Manifest, TensorSpec
from vitexport.errors import InputError, MachineError, first_line, opt
from vitexport.serving.contents import LABELS, Contents, Model, as_lines
from vitexport.tasks import task_of

CONFIG = "config.pbtxt"
DATATYPES = {"float32": "FP32", "uint8": "UINT8", "int64": "INT64", "bool": "BOOL"}
JSON_LENGTH = "Inference-Header-Content-Length"
"""The HTTP header that says where the JSON ends and the binary tensors begin."""
_KINDS = {"cpu": "KIND_CPU", "cuda": "KIND_GPU", "tensorrt": "KIND_GPU"}
_GRAPHS_UP_TO = 16
"""Each graph takes memory and time to capture, and a large batch spends little of its time on launches."""
_TIMEOUT = 600
"""A server that builds an engine for an ONNX file does so at the first request."""


def contents(model: Model, name: str, backend: str) -> Contents:
    """With `auto`, Triton puts the model on a GPU if it has one."""
    manifest, graph, takes = model.manifest, model.graph, model.graph.inputs[0]
    pipeline = manifest.graphs_of(graph.pipeline)
    # Triton's batches start at 1. Any other batch axis is to it a side like the rest.
    # An engine's fixed 1 counts as a batch, since Triton launches CUDA graphs only for a model that has one.
    batches = takes.shape[0] == 1 and (takes.max_batch is not None or model.engine is not None)
    leading = [] if batches else [-1 if takes.max_batch else takes.shape[0]]
    # It would rank several rows as one.
    has_labels = task_of(manifest).ranks_classes and takes.shape[0] == 1 and graph == pipeline[-1]
    lines = [
        f"name: {_quoted(name)}",
        f"platform: {_quoted(platform(bool(model.engine)))}",
        f"max_batch_size: {takes.batches[-1] if batches else 0}",
        *(_tensor("input", each, leading) for each in graph.inputs),
        *(_tensor("output", each, leading, has_labels=has_labels) for each in graph.outputs),
    ]
    if batches and takes.max_batch:
        lines.append("dynamic_batching {}")
    if model.engine:
        specs = _graph_specs(graph) if batches else []
        lines += ["optimization {", "  cuda {", "    graphs: true", *specs, "  }", "}"]
    if backend in _KINDS:
        lines.append(f"instance_group {{ kind: {_KINDS[backend]} }}")
    for key, value in parameters(manifest).items():
        lines.append(f"parameters {{ key: {_quoted(key)} value {{ string_value: {_quoted(value)} }} }}")

    files: dict[str, str | Path] = {"1/model.plan" if model.engine else "1/model.onnx": model.files[0]}
    # External weights keep the name by which the ONNX file refers to them.
    files |= {f"1/{each.name}": each for each in model.files[1:]}
    files[CONFIG] = as_lines(lines)
    if manifest.classes:
        files[LABELS] = as_lines(model.labels)
    caveats = [f"Clients must do the preprocessing: {manifest.preprocessing}."]
    if takes.dtype == "uint8":
        caveats[0] += " The model applies the mean and std itself."
    for each in graph.inputs:
        if each.default:
            caveats.append(f"They must also send {each.name}, such as {list(each.default)}.")
    if len(pipeline) > 1:
        names = " and ".join(each.name for each in pipeline)
        caveats.append(f"Clients call the graphs {names} in turn: pack each.")
    if manifest.postprocessing:
        caveats.append("Clients must also decode the outputs, by the parameter vitexport.postprocessing.")
    if model.engine:
        caveats.append(f"The plan loads only in a Triton with {model.engine.maker}.")
    if model.engine and not batches:
        caveats.append(
            "Triton, at least up to 26.07, launches no CUDA graphs for a batch that does not start at 1. "
            f"For them, export with {opt.batch((1, takes.batches[-1]))}."
        )
    return Contents(CONFIG, files, caveats)


def platform(is_engine: bool) -> str:
    return "tensorrt_plan" if is_engine else "onnxruntime_onnx"


def parameters(manifest: Manifest) -> dict[str, str]:
    """What a client must do before and after the model."""
    found = {"vitexport.preprocessing": manifest.preprocessing.model_dump_json()}
    if manifest.postprocessing:
        steps = {"task": manifest.task, "scores": manifest.scores, **manifest.postprocessing.model_dump()}
        found["vitexport.postprocessing"] = json.dumps(steps)
    return found


def _graph_specs(graph: Graph) -> list[str]:
    """By itself Triton captures only batch 1 and the largest, and the dynamic batcher makes any size."""
    shape = " ".join(
        f"input {{ key: {_quoted(each.name)} value {{ dim: {list(each.shape[1:])} }} }}"
        for each in graph.inputs
    )
    sizes = (size for size in graph.batches if size <= _GRAPHS_UP_TO or size == graph.batches[-1])
    return [f"    graph_spec {{ batch_size: {size} {shape} }}" for size in sizes]


def described(tensor: TensorSpec, leading: Sequence[int] = ()) -> dict[str, Any]:
    """As a configuration has it. `leading` is a batch axis that Triton is to take for a side."""
    dims = [*leading, *tensor.shape[1:]]
    return {"name": tensor.name, "data_type": f"TYPE_{DATATYPES[tensor.dtype]}", "dims": dims}


def _tensor(role: str, tensor: TensorSpec, leading: list[int], *, has_labels: bool = False) -> str:
    name, kind, dims = described(tensor, leading).values()
    # For one value a sample, since Triton takes no empty dims.
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    labels = f" label_filename: {_quoted(LABELS)}" * has_labels
    return f"{role} {{ name: {_quoted(name)} data_type: {kind} {shape}{labels} }}"


def _quoted(text: str) -> str:
    """As a string of protobuf's text format."""
    plain = (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in text.encode())
    return '"' + "".join(f"\\{each}" if each in ('"', "\\") else each for each in plain) + '"'


class TritonRunner(Runner):
    def __init__(self, graph: Graph, spec: RunSpec, url: str, name: str) -> None:
        super().__init__(graph, spec, Path(name))
        self._server = _base_url(url)
        self._url = f"{self._server}/v2/models/{quote(name)}/infer"
        self.what, self.where = name, f"the server at {self._server}"

    def infer(self, feeds: Feeds) -> dict[str, Array]:
        given = [np.asarray(feeds[each.name]) for each in self.graph.inputs]
        inputs = [
            {"name": each.name, "shape": values.shape, "datatype": DATATYPES[each.dtype]}
            | {"parameters": {"binary_data_size": values.nbytes}}
            for each, values in zip(self.graph.inputs, given, strict=True)
        ]
        outputs = [{"name": each.name, "parameters": {"binary_data": True}} for each in self.graph.outputs]
        header = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
        headers = {JSON_LENGTH: str(len(header)), "Content-Type": "application/octet-stream"}
        body = b"".join([header, *(each.tobytes() for each in given)])
        try:
            with urlopen(Request(self._url, body, headers), timeout=_TIMEOUT) as reply:
                body, length = reply.read(), reply.headers[JSON_LENGTH]
        except HTTPError as error:
            said = error.read(300).decode(errors="replace")
            raise InputError(
                f"{self._server} refuses {self.what} with status {error.code}: {said!r}.",
                "Start it on this pack's repository, and see its log.",
            ) from error
        except (OSError, HTTPException) as error:
            raise MachineError(
                f"{self._server} does not answer: {first_line(getattr(error, 'reason', error))}.",
                f"Start Triton, and give {opt.url} its HTTP port, by default 8000.",
            ) from error
        try:
            return self._read(body, int(length), len(given[0]))
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{self._server} does not give this pack's outputs for {self.what}.",
                "Check that it is Triton, and that it has loaded this pack.",
            ) from error

    def _read(self, body: bytes, start: int, rows: int) -> dict[str, Array]:
        blocks = {}
        for output in json.loads(body[:start])["outputs"]:
            size = output["parameters"]["binary_data_size"]
            blocks[output["name"]], start = body[start : start + size], start + size
        return {
            each.name: np.frombuffer(blocks[each.name], each.dtype).reshape(each.batched(rows))
            for each in self.graph.outputs
        }


def _base_url(url: str) -> str:
    """Triton's own clients take HOST:PORT."""
    whole = (url if "://" in url else f"http://{url}").rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(whole)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in whole:
            return whole
    raise InputError(
        f"{whole} is not the address of an HTTP server.", f"Write it as {opt.url('localhost:8000')}."
    )
