"""A model in a running Triton, over the Open Inference Protocol's HTTP with binary tensors."""

import json
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

import numpy as np

from vitexport.backends.runner import Feeds, Runner, RunSpec
from vitexport.bundle.graphs import Array, Graph
from vitexport.errors import InputError, MachineError, first_line, opt
from vitexport.serving.triton import DATATYPES, JSON_LENGTH

_TIMEOUT = 600
"""A server that builds an engine for an ONNX file does so at the first request."""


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
