import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
from google.protobuf import text_format


@pytest.fixture(scope="module")
def model_config():
    # By its path, since its package would import gRPC.
    return runpy.run_path(Path(find_spec("tritonclient").origin).parent / "grpc/model_config_pb2.py")[
        "ModelConfig"
    ]


@pytest.fixture(scope="module")
def parse(model_config):
    return lambda text: text_format.Parse(text, model_config())
