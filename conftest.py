"""Tests import the runtimes themselves, before vitexport could turn their telemetry off."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
