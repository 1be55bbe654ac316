"""The main job as typed, from an installed package, outside the checkout."""

import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support import tiny
from vitexport.models.registry import MODELS

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    finished = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def wheel(scratch):
    # Through a source archive, so that what it leaves out would be missed too.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch, CHECKOUT)
    return next(scratch.glob("*.whl"))


def git_url(scratch):
    shutil.copytree(CHECKOUT, scratch, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "exports"))
    git = (
        "git",
        "-C",
        scratch,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    )
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *step)
    return f"git+{scratch.as_uri()}"


@pytest.mark.parametrize(
    ("source", "model"),
    [(wheel, "t2t_vit_7"), pytest.param(git_url, "t2t_vit_14", marks=pytest.mark.full_size)],
)
def test_the_main_job(source, model, mirror, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        source(tmp_path / "source"),
    )
    # The release's name and layout, at a small image size to be quick.
    release = io.BytesIO()
    torch.save({"state_dict_ema": tiny.module(replace(MODELS[model], size=64)).state_dict()}, release)
    mirror.files[MODELS[model].weights.file] = release.getvalue()

    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PYTHONIOENCODING": "ascii"}}
    assert run(sys.executable, "-c", "import vitexport; print(vitexport.__file__)", **there).startswith(
        str(site)
    )
    vitexport = site / "bin" / "vitexport"
    run(vitexport, "onnx", model, **there)
    assert f"Built exports/{model}/engines/int8.engine" in run(vitexport, "trt", "--int8", **there)
    photo = site / "vitexport" / "calibration" / "cat.jpg"
    (best, *_) = json.loads(
        run(vitexport, "predict", f"exports/{model}", photo, "--precision", "int8", "--json", **there)
    )["top"]
    assert not best["label"].isdigit()
    assert (site / "vitexport/serving/http/page.html").is_file()
    assert (photo.parent / "README.md").is_file() and (site / "vitexport/report/templates/page.css").is_file()
