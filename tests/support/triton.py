"""Triton's own schema for a model's configuration."""

import runpy
from importlib.util import find_spec
from pathlib import Path

from google.protobuf import text_format

# By its path, since its package would import gRPC.
_SCHEMA = Path(find_spec("tritonclient").origin).parent / "grpc/model_config_pb2.py"
ModelConfig = runpy.run_path(_SCHEMA)["ModelConfig"]


def parse_config(text):
    return text_format.Parse(text, ModelConfig())
