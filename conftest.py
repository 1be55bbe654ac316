"""What must be settled before pytest reads its arguments, or any test is imported."""

import gc
import os
import secrets
from pathlib import Path

# Tests import the runtimes themselves, before vitexport could turn their telemetry off.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
# With its statistics off Ray still reports that they are, unless it has nowhere to report to.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps its sockets on loopback, on any system.
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())

# By default, a tenth of the run goes into walking PyTorch's objects again and again.
gc.set_threshold(50_000, 20, 20)


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="also export whole models, and use every photo")
    parser.addoption(
        "--bundle", type=Path, help="with -m gpu: a bundle of your own, of which a copy is tried"
    )
