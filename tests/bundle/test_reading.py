import json
import os
import random

import pytest

import vitexport
from vitexport import InputError
from vitexport.backends.tensorrt.manifest import EngineManifest
from vitexport.bundle.reading import newest_bundle, open_bundle
from vitexport.bundle.variants import FP32


def edit_manifest(folder, change):
    content = json.loads((folder / "bundle.json").read_text())
    change(content)
    (folder / "bundle.json").write_text(json.dumps(content))


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "fp32.onnx is missing": lambda folder: (folder / "fp32.onnx").unlink(),
    "int8.onnx has 100 bytes": lambda folder: os.truncate(folder / "int8.onnx", 100),
    "fp16.onnx is not the file that was checked": lambda folder: flip_a_byte(folder / "fp16.onnx"),
    "reference.npz is not the file": lambda folder: flip_a_byte(folder / "reference.npz"),
    "bundle.json cannot be read": lambda folder: os.truncate(folder / "bundle.json", 100),
    "has no format_version": lambda folder: (folder / "bundle.json").write_text("[]"),
    "wrong at preprocessing": lambda folder: edit_manifest(folder, lambda m: m.pop("preprocessing")),
    "labels do not number 10": lambda folder: edit_manifest(folder, lambda m: m.update(labels=["one"])),
    "classes is not the 10 values": lambda folder: edit_manifest(folder, lambda m: m.update(classes=7)),
    "does not describe fp32.onnx": lambda folder: edit_manifest(
        folder, lambda m: m["graphs"][0]["outputs"][0].update(name="other")
    ),
    "wrong at graphs.0.name": lambda folder: edit_manifest(
        folder, lambda m: m["graphs"][0].update(name="../x")
    ),
    "does not list all": lambda folder: edit_manifest(folder, lambda m: m["files"].pop("int8-cpu.onnx")),
    "wrong at files": lambda folder: edit_manifest(
        folder, lambda m: m["files"].update({"../x": m["files"]["fp32.onnx"]})
    ),
    "Upgrade vitexport": lambda folder: edit_manifest(folder, lambda m: m.update(format_version=99)),
    "it has no bundle.json": lambda folder: (folder / "bundle.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_gets_one_clear_message(message, bundle, cli):
    DAMAGE[message](bundle.path)
    outcome = cli("check", bundle.path)
    assert (outcome.code, outcome.out, len(outcome.err.splitlines())) == (2, "", 2)
    assert message in outcome.err


def test_checking_one_precision_also_covers_its_file_for_tensorrt(bundle):
    flip_a_byte(bundle.path / "int8.onnx")
    assert vitexport.check(bundle, precision="fp32").passed
    with pytest.raises(InputError, match=r"int8\.onnx is not the file"):
        vitexport.check(bundle, precision="int8")


@pytest.mark.parametrize("seed", range(60))
def test_a_manifest_with_any_value_spoiled_is_refused_or_works(seed, bundle, photos):
    choose = random.Random(seed).choice

    def spoil(content):
        key = choose(list(content) if isinstance(content, dict) else range(len(content)))
        if isinstance(content[key], dict | list) and content[key] and choose([0, 1, 1]):
            return spoil(content[key])
        content[key] = choose([None, -1, 0, 7, 0.5, "x", [], {}, [1]])
        return None

    edit_manifest(bundle.path, spoil)
    try:
        assert len(vitexport.load(bundle).predict(photos / "000.png").top) == 5
    except InputError as error:
        assert "damaged" in error.cause or "format version" in error.cause


def test_fields_from_a_later_release_survive_at_any_depth(bundle, photos):
    def records(content):
        fp32 = content["files"]["fp32.onnx"]
        named = (content[name] for name in ("weights", "preprocessing", "quantization"))
        return [content, *named, content["graphs"][0], content["graphs"][0]["inputs"][0], fp32, fp32["check"]]

    later = {"invented_later": {"deep": [1, None]}, "exact": "named as a property is"}
    edit_manifest(bundle.path, lambda content: [record.update(later) for record in records(content)])
    assert vitexport.quantize(bundle.path, fp16=True).manifest.exact == FP32
    for record in records(json.loads((bundle.path / "bundle.json").read_text())):
        assert record.items() >= later.items()
    assert vitexport.load(bundle.path).predict(photos / "000.png").top


def test_an_engines_manifest_keeps_them_too():
    gpu = {"name": "Orin", "compute_capability": "8.7", "memory_mb": 8000, "later": 1}
    texts = dict.fromkeys(("library", "version", "source", "source_sha256", "sha256"), "")
    content = {**texts, "precision": "fp16", "random_weights": False, "gpu": gpu, "settings": {"later": 2}}
    again = EngineManifest.model_validate({**content, "later": 3}).model_dump()
    assert (again["gpu"]["later"], again["settings"]["later"], again["later"]) == (1, 2, 3)


def test_the_newest_bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no bundle under"):
        newest_bundle()
    for name, time in (("a", 1), ("b", 3), ("c", 2)):
        (tmp_path / "exports" / name).mkdir(parents=True)
        (tmp_path / "exports" / name / "bundle.json").touch()
        os.utime(tmp_path / "exports" / name / "bundle.json", (time, time))
    assert newest_bundle().name == "b"
    with pytest.raises(InputError, match="Did you mean exports/b"):
        open_bundle("b")
