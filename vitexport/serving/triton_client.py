"""A model in a running Triton, over the Open Inference Protocol's HTTP with binary tensors."""

import json
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

import numpy as np

from vitexport.backends.runner import Runner, RunSpec
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.outputs import joined
from vitexport.bundle.reading import Floats, Pixels
from vitexport.errors import InputError, MachineError, first_line
from vitexport.serving.triton import DATATYPES, JSON_LENGTH

_TIMEOUT = 600
"""A server that builds an engine for an ONNX file does so at the first request."""


class TritonRunner(Runner):
    def __init__(self, manifest: Manifest, spec: RunSpec, url: str, name: str) -> None:
        super().__init__(manifest, spec, Path(name))
        self._server = _base_url(url)
        self._url = f"{self._server}/v2/models/{quote(name)}/infer"
        self.what, self.where = name, f"the server at {self._server}"

    def _infer(self, batch: Pixels) -> Floats:
        tensor = {"name": self.input.name, "shape": batch.shape, "datatype": DATATYPES[self.input.dtype]}
        asked = {
            "inputs": [tensor | {"parameters": {"binary_data_size": batch.nbytes}}],
            "outputs": [{"name": each.name, "parameters": {"binary_data": True}} for each in self.outputs],
        }
        header = json.dumps(asked).encode()
        headers = {JSON_LENGTH: str(len(header)), "Content-Type": "application/octet-stream"}
        try:
            with urlopen(Request(self._url, header + batch.tobytes(), headers), timeout=_TIMEOUT) as reply:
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
                "Start Triton, and give `url` its HTTP port, by default 8000.",
            ) from error
        try:
            return self._read(body, int(length), len(batch))
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{self._server} does not give this pack's outputs for {self.what}.",
                "Check that it is Triton, and that it has loaded this pack.",
            ) from error

    def _read(self, body: bytes, start: int, rows: int) -> Floats:
        shapes, found = {each.name: each.batched(rows) for each in self.outputs}, {}
        for output in json.loads(body[:start])["outputs"]:
            name, size = output["name"], output["parameters"]["binary_data_size"]
            found[name] = np.frombuffer(body[start : start + size], "<f4").reshape(shapes[name])
            start += size
        return joined([found[name] for name in shapes])


def _base_url(url: str) -> str:
    """Triton's own clients take HOST:PORT."""
    whole = (url if "://" in url else f"http://{url}").rstrip("/")
    try:
        parts = urlsplit(whole)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in whole:
            return whole
    except ValueError:
        pass
    raise InputError(f"{whole} is not the address of an HTTP server.", "Write it as `url='localhost:8000'`.")
