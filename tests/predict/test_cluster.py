"""Pickled predictors, and a real Ray cluster on loopback."""

import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import vitexport
from tests.support.client import wait_until
from tests.support.drawing import write_folder
from tests.support.traffic import GATE
from vitexport import InputError, MachineError


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def address():
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks cloud metadata servers where it is, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        port = free_port()
        options = f"--head --block --node-ip-address=127.0.0.1 --port={port} --num-cpus=2 --num-gpus=0"
        quiet = "--include-dashboard=false --disable-usage-stats --object-store-memory=100000000"
        with subprocess.Popen(
            [Path(sys.executable).with_name("ray"), "start", *options.split(), *quiet.split()],
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTHONUNBUFFERED": "1"},
            cwd=home,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as head:
            try:
                assert any(b"--block" in line for line in head.stdout), "Ray did not start"
                yield f"127.0.0.1:{port}"
            finally:
                os.killpg(head.pid, signal.SIGKILL)


@pytest.fixture
def archive(tmp_path, videos):
    for label in (0, 1):
        write_folder(tmp_path / "archive" / str(label), 10, 100 + 50 * label)
    (tmp_path / "archive/0/cut.jpg").touch()
    shutil.copy(videos / "0/0.mp4", tmp_path / "archive/1/0.mp4")
    return "archive"


def test_a_pickle_loads_the_same_model_from_any_folder(bundle, photos, monkeypatch, tmp_path):
    monkeypatch.chdir(bundle.path.parent)
    model = vitexport.load(bundle.path.name, precision="int8", threads=1)
    pickled = pickle.dumps(model)
    monkeypatch.chdir(photos)
    again = pickle.loads(pickled)
    assert (again.how, again.predict("000.png")) == (model.how, model.predict("000.png"))
    assert len(pickled) < 1000

    vitexport.quantize(bundle, calib=write_folder(tmp_path / "other", 3))
    with pytest.raises(InputError, match="not the bundle that this model was loaded from"):
        pickle.loads(pickled)


def test_predict_gives_the_local_predictions_in_the_local_order(address, archive, cli, vit_bundle):
    command = ("predict", vit_bundle.path, archive, "absent.jpg", "--json", "--every", 4, "--threads", 1)
    local, spread = cli(*command), cli(*command, "--ray", address)
    assert (spread.code, spread.out) == (2, local.out) and len(local.out.splitlines()) == 27
    assert spread.err == local.err.replace("on the CPU.", "on the CPU, on up to 2 Ray workers.")


def test_check_gives_the_local_figures(address, archive, cli, vit_bundle):
    command = ("check", vit_bundle.path, "--data", archive, "--precision", "int8", "--json", "--threads", 1)
    local, spread = cli(*command), cli(*command, "--ray", address)
    (wanted,), (got,) = (json.loads(each.out)["stages"] for each in (local, spread))
    assert (spread.code, got["samples"], got["reference"]) == (local.code, 20, "fp32.onnx")
    figures = ("top1", "top1_agreement", "cosine", "noise")
    assert np.allclose([got[each] for each in figures], [wanted[each] for each in figures], rtol=1e-3)
    assert "cut.jpg is empty" in spread.err


def test_what_the_cluster_lacks_and_a_workers_error(address, bundle):
    with pytest.raises(MachineError, match="No node of the cluster has 1 CPU and 1 GPU"):
        vitexport.load_on_ray(bundle, address, backend="tensorrt")
    (bundle.path / "fp32.onnx").write_bytes(b"")
    with pytest.raises(InputError, match=r"On the cluster: .*damaged"):
        vitexport.load_on_ray(bundle, address)


def test_addresses_that_cannot_be_used(cli, vit_bundle, photos):
    codes = {f"127.0.0.1:{free_port()}": 3, "ray://127.0.0.1:1": 2, "local": 2, "": 2}
    assert {each: cli("predict", vit_bundle.path, photos, "--ray", each).code for each in codes} == codes
    assert cli("check", vit_bundle.path, "--ray", "127.0.0.1:1").code == 2


def test_a_cluster_counts_and_its_caller_publishes(address, broker, squares_bundle, squares_clip, vit_bundle):
    options = {"line": GATE, "classes": "red", "then": vit_bundle, "top": 1}
    with vitexport.load_on_ray(squares_bundle, address) as model:
        found = list(model.stream(squares_clip, mqtt=broker.url, **options))
    assert found == list(vitexport.load(squares_bundle, threads=1).stream(squares_clip, **options))
    wait_until(lambda: [each["label"] for each in broker.on("vitexport/0/events")] == ["red"])
