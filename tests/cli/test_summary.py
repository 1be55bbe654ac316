"""What the commands that make files print, as a table and as JSON."""

import json
import re
from dataclasses import replace

import pytest

import vitexport


def table(outcome):
    """The cells of each row, by its file."""
    lines = re.search(r"^file .*?\n\n", outcome.out, re.DOTALL | re.MULTILINE)[0].strip().splitlines()
    return {name: cells for name, *cells in (re.split(r"  +", line) for line in lines[1:])}


@pytest.fixture
def exported(vit_bundle, monkeypatch):
    made = replace(vit_bundle, seconds={"fp32.onnx": 1.0, "int8-cpu.onnx": 12.34})
    monkeypatch.setattr(vitexport, "export", lambda *_, **__: made)
    return made


def test_onnx_ends_in_a_row_for_each_file_and_the_next_command(exported, cli):
    outcome, files = cli("onnx", "tiny_vit"), exported.manifest.files
    rows = table(outcome)
    assert set(rows) == {"fp32.onnx", "fp16.onnx", "int8.onnx", "int8-cpu.onnx", "int8-fallback.onnx"}
    assert rows["fp32.onnx"] == [f"{files['fp32.onnx'].size / 1e6:.1f} MB", "100.0% of 12", "passed", "1.0 s"]
    assert rows["fp16.onnx"][2:] == ["passed"], "this call did not make it"
    assert sorted(rows[name][2:] for name in rows if "int8" in name) == [
        ["inconclusive"],
        ["inconclusive"],
        ["inconclusive", "12.3 s"],
    ]
    assert [line.partition(":")[0] for line in outcome.err.splitlines()] == ["Inconclusive", "Next"]


def test_the_reasons_are_behind_verbose(exported, cli):
    plain, verbose = cli("onnx", "tiny_vit"), cli("onnx", "tiny_vit", "-v")
    assert plain.out == verbose.out
    for reason in ("The gate rests on", "Relative error", "eligible layers are INT8", "Rewrites: "):
        assert (reason in plain.out + plain.err, reason in verbose.err) == (False, True)


def test_a_file_without_a_check_is_never_called_passed(exported, cli):
    files = {name: file.model_copy(update={"check": None}) for name, file in exported.manifest.files.items()}
    exported.manifest = exported.manifest.model_copy(update={"files": files})
    assert {tuple(cells[1:3]) for cells in table(cli("onnx", "tiny_vit")).values()} == {("-", "not checked")}


def test_onnx_as_json(exported, cli):
    result = json.loads(cli("onnx", "tiny_vit", "--json").out)
    assert (result["bundle"], result["seconds"]) == (str(exported.path), exported.seconds)
    assert type(exported.manifest).model_validate(result["manifest"]).files == exported.manifest.files


def test_quantize_lists_only_what_it_made(bundle, cli):
    assert list(table(cli("quantize", bundle.path, "--fp16"))) == ["fp16.onnx"]
    result = json.loads(cli("quantize", bundle.path, "--fp16", "--json").out)
    assert result["manifest"]["files"]["fp16.onnx"]["check"]["verdict"] == "pass"


def test_trt(bundle, cli, fake_gpu):
    (name, (_, agreement, verdict, time)), *others = table(cli("trt", bundle.path)).items()
    assert (name, agreement, verdict, others) == ("engines/fp16.engine", "100.0% of 12", "passed", [])
    assert re.fullmatch(r"\d+\.\d s", time)
    result = json.loads(cli("trt", bundle.path, "--int8", "--json").out)
    assert (result["path"], result["verified"]) == (str(bundle.path / "engines/int8.engine"), True)
    assert (result["check"]["backend"], result["layers"]["products"]["int8"] > 0) == ("tensorrt", True)


def test_pack_as_json(vit_bundle, cli, tmp_path):
    result = json.loads(cli("pack", vit_bundle.path, "--for", "deepstream", "--json").out)
    assert (result["precision"], result["source"]) == ("fp16", "fp16.onnx")
    assert (tmp_path / result["config"]).is_file() and result["caveats"]
