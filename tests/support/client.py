"""A client of the servers that the tests start."""

import io
import json
import re
import socket
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

PATTERN = "gst:videotestsrc is-live=true pattern=ball ! video/x-raw,width=160,height=120,framerate=10/1"
"""A camera to serve."""


@dataclass
class Reply:
    status: int
    headers: object
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)


class Client:
    def __init__(self, url, token=None):
        self.url, self.address = url, url.removeprefix("http://")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def open(self, path, body=None, headers=None):
        connection = HTTPConnection(self.address, timeout=30)
        method, headers = "GET" if body is None else "POST", self._headers | (headers or {})
        connection.request(method, path, body, headers | {"Connection": "close"})
        return connection.getresponse()

    def __call__(self, path, body=None, headers=None):
        with closing(self.open(path, body, headers)) as reply:
            return Reply(reply.status, reply.headers, reply.read())

    def connect(self, first=b""):
        host, port = self.address.split(":")
        own = socket.create_connection((host, port), 30)
        own.sendall(first)
        return own

    def begin(self, length, first=b"", path="/predict"):
        """A socket on which a request has been started."""
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        return self.connect(head.encode() + first)

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.*)", self("/metrics").content.decode(), re.MULTILINE)
        return float(found[1]) if found else 0


def status_on(own):
    with own, own.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def events(reply):
    return (json.loads(line[5:]) for line in reply if line.startswith(b"data:"))


def form(*files):
    """The body and headers for files that are each a name and its content."""
    part = b'--x\r\nContent-Disposition: form-data; name="image"; filename="%b"\r\n\r\n%b\r\n'
    body = b"".join(part % (name.encode(), content) for name, content in files) + b"--x--\r\n"
    return body, {"Content-Type": "multipart/form-data; boundary=x"}


def encoded(image, kind="png", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
