from contextlib import ExitStack

import pytest

import vitexport
from tests.support.client import Client


def _start(stack, *arguments, token=None, **options):
    server = stack.enter_context(vitexport.serve(*arguments, port=0, threads=1, **options))
    client = Client(server.url, token)
    client.server = server
    return client


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *arguments, **options: _start(stack, *arguments, **options)


@pytest.fixture(scope="module")
def client(vit_bundle):
    """Of a classifier, with a limit of 1 MB."""
    with ExitStack() as stack:
        yield _start(stack, vit_bundle, max_body=1, name="vit")
