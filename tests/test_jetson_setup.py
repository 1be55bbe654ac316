"""scripts/jetson-setup, with a fake TensorRT. scripts/test-board-install lets it really install."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
TENSORRT_10 = "__version__ = '10.3.0'"
# In place of `python -m venv`: its programs print their arguments.
FAKE_VENV = """
import pathlib, sys
folder = pathlib.Path(sys.argv[-1], "bin")
folder.mkdir(parents=True)
for name in ("python", "vitexport"):
    (folder / name).write_text('#!/bin/sh\\necho "$@"\\n')
    (folder / name).chmod(0o755)
"""


def set_up(folder, tensorrt, l4t, jetpack):
    (folder / "tensorrt.py").write_text(tensorrt)
    (folder / "venv.py").write_text(FAKE_VENV)
    if l4t:
        (folder / "release").write_text(
            f"# {l4t} (release), REVISION: 4.3, GCID: 1, BOARD: generic\n# more\n"
        )
    environment = os.environ | {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(folder),
        "NV_TEGRA_RELEASE": str(folder / "release"),
        "JETPACK": jetpack,
    }
    command = [CHECKOUT / "scripts/jetson-setup", folder / "made"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("tensorrt", "l4t", "jetpack", "code", "message"),
    [
        ("__version__ = '8.6.2'", "R36", "", 3, "Flash JetPack 6.1"),
        ("import absent", "R36", "", 3, "sudo apt install nvidia-jetpack"),
        (TENSORRT_10, "R35", "", 3, "Flash JetPack 6.1"),
        (TENSORRT_10, None, "", 3, "set JETPACK to 6 or 7"),
        (TENSORRT_10, "unknown", "", 3, "set JETPACK to 6 or 7"),
        (TENSORRT_10, "R36", "5", 2, "Set it to 6 or 7"),
    ],
)
def test_it_refuses_before_it_writes(tensorrt, l4t, jetpack, code, message, tmp_path):
    finished = set_up(tmp_path, tensorrt, l4t, jetpack)
    assert (finished.returncode, (tmp_path / "made").exists()) == (code, False)
    assert message in finished.stderr


@pytest.mark.parametrize(
    ("l4t", "jetpack", "wanted"),
    [
        ("R36", "", "[jetson,mqtt,serve,tiff] numpy<2 pytest"),
        ("R38", "", "[jetpack7,mqtt,serve,tiff] numpy<2 pytest"),
        ("R39", "", "[jetpack7,mqtt,serve,tiff] numpy<2 pytest"),
        (None, "6", "[jetson,mqtt,serve,tiff] numpy<2 pytest"),
        (None, "7", "[jetpack7,mqtt,serve,tiff] numpy<2 pytest"),
    ],
)
def test_the_boards_release_chooses_the_extra_with_the_same_python(l4t, jetpack, wanted, tmp_path):
    finished = set_up(tmp_path, TENSORRT_10, l4t, jetpack)
    upgrade, install, last = finished.stdout.splitlines()
    assert (finished.returncode, "pip>=" in upgrade, wanted in install, last) == (0, True, True, "doctor")
