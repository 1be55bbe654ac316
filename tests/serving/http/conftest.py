import shutil
from contextlib import ExitStack
from pathlib import Path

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


@pytest.fixture
def built(fake_gpu, tmp_path):
    """For batches of 1 to 4."""
    bundle = shutil.copytree(Path(__file__).parents[2] / "gpu/bundle", tmp_path / "copy")
    return vitexport.build_engine(bundle, precision="fp32").bundle


@pytest.fixture(scope="module")
def client(vit_bundle):
    """Of a classifier, with a limit of 1 MB."""
    with ExitStack() as stack:
        yield _start(stack, vit_bundle, max_body=1, name="vit")
