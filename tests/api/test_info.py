"""vitexport info."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import vitexport
from vitexport.bundle.reading import read_bundle
from vitexport.bundle.records import Step
from vitexport.bundle.steps import step_of
from vitexport.cli import app
from vitexport.cli.info import command_of

FROZEN = Path(__file__).parents[1] / "bundle"
MODEL = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 12, 3))
"""


def report(cli, path):
    return json.loads(cli("info", path, "--json").out)


def parsed(command):
    _, name, *arguments = shlex.split(command)
    return app.commands()[name].make_context(name, arguments).params


def test_its_commands_make_the_same_bundle_from_another_folder(cli, tmp_path, monkeypatch):
    (tmp_path / "my model.py").write_text(MODEL)
    (tmp_path / "it's $a.txt").write_text("a\nb\nc")
    options = {
        "labels": "it's $a.txt",
        "size": (8, 12),
        "batch": (1, 2),
        "preprocessing": "imagenet",
        "mean": np.array([0.1, 0.2, 0.3]),
        "crop": 0.8,
    }
    path = vitexport.export("my model.py:build", output=tmp_path / "a b", **options).path
    for _ in range(2):
        first = vitexport.quantize(path, fp16=True).manifest
    commands = report(cli, path)["commands"]
    assert len(commands) == 2 and all(f"  {each}\n" in cli("info", path).out for each in commands)
    shutil.rmtree(path)
    monkeypatch.chdir(tmp_path.parent)
    assert [cli(*shlex.split(each)[1:]).code for each in commands] == [0, 0]
    again = read_bundle(path).manifest
    assert (again.preprocessing, again.labels, again.input) == (
        first.preprocessing,
        ("a", "b", "c"),
        first.input,
    )
    assert again.files["fp16.onnx"].sha256 == first.files["fp16.onnx"].sha256


def test_files_engines_and_damage(bundle, cli, fake_gpu):
    vitexport.build_engine(bundle, precision="fp16", optimization_level=2)
    found, text = report(cli, bundle.path), cli("info", bundle.path).out
    for each in (*found["files"], *found["engines"]):
        assert each["size"] == (bundle.path / each["name"]).stat().st_size and each["name"] in text
    verdicts = {each["name"]: each.get("verdict") for each in found["files"]}
    assert verdicts == {
        name: file.check and file.check.verdict for name, file in bundle.manifest.files.items()
    }
    (engine,) = found["engines"]
    assert (found["intact"], engine["verdict"], engine["runs_here"]) == (True, "pass", True)
    assert "Fake GPU" in engine["built_with"]
    assert parsed(found["commands"][-1]).items() >= {"fp16": True, "optimization_level": 2}.items()

    (bundle.path / "int8.onnx").unlink()
    (bundle.path / "engines/fp16.engine").write_bytes(b"cut")
    outcome = cli("info", bundle.path)
    assert (outcome.code, outcome.out.count("DAMAGED"), report(cli, bundle.path)["intact"]) == (2, 2, False)
    assert "int8.onnx is missing" in outcome.err and "Rebuild it here: vitexport trt" in outcome.err


@pytest.mark.parametrize("number", [1, 2, 3])
def test_every_format(number, cli):
    found = report(cli, FROZEN / f"format_{number}")
    assert found["intact"] and all(map(parsed, found["commands"]))
    assert found["caveats"] == ["This bundle does not record the command that exported it."]


def test_a_module_and_its_labels_are_named_as_missing(detector):
    module, labels = vitexport.info(detector).caveats
    assert "FILE.py:CALLABLE" in module and "with the labels" in labels


def test_a_step_stays_text_in_a_shell():
    step = step_of("export", "a`b`; c", entry="$(d) 'e'", merge_schedule={0: 9, 1: 5}, keep_float=("x", "y"))
    found = parsed(command_of(step, Path("-f")))
    assert (found["model"], found["entry"], found["merge_schedule"]) == ("a`b`; c", "$(d) 'e'", "0:9,1:5")
    assert parsed(command_of(Step(function="tune", options={"merge": False}), Path("-f")))["model"] == "./-f"


def test_every_command_takes_json():
    for command in app.commands().values():
        assert "--json" in [flag for each in command.params for flag in each.opts]
