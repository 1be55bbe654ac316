import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

import vitexport
from tests.support.drawing import blobs, write_folder, write_video
from tests.support.folders import snapshot
from vitexport.cli.app import commands
from vitexport.tasks.agreement import Tally
from vitexport.tasks.classify import TopClass

COMMAND = [sys.executable, "-m", "vitexport"]


def test_models(cli):
    rows = [line.split() for line in cli("models").out.splitlines()]
    assert ["t2t_vit_14", "224", "21.5M", "81.5", "yitu-opensource/T2T-ViT"] in rows
    assert ["vit_huge_patch14_224", "224", "632.0M", "-", "none"] in rows
    assert len(json.loads(cli("models", "--json").out)) == len(rows) - 1


def test_predict_does_the_rest_when_one_file_is_unreadable(vit_bundle, cli, tmp_path):
    (write_folder(tmp_path / "in", 2) / "000b.jpg").write_text("not an image")
    write_video(tmp_path / "in" / "clip.mp4", [blobs(0), blobs(1)])
    outcome = cli(
        "predict", vit_bundle.path, "in", "absent.png", "--json", "--top", "2", "--precision", "int8"
    )
    lines = [json.loads(line) for line in outcome.out.splitlines()]
    assert outcome.code == 2
    assert "Running int8-cpu.onnx, in ONNX Runtime on the CPU" in outcome.err
    assert [(line["source"], sorted(line)) for line in lines] == [
        ("in/000.png", ["source", "top"]),
        ("in/000b.jpg", ["error", "source"]),
        ("in/001.png", ["source", "top"]),
        *[("in/clip.mp4", ["source", "time", "top"])] * 2,
        ("absent.png", ["error", "source"]),
    ]
    assert [line["time"] for line in lines[3:5]] == [0, 0.1]
    assert [sorted(score) for score in lines[0]["top"]] == [["index", "label", "score"]] * 2
    assert lines[4]["top"][0]["score"] == pytest.approx(lines[2]["top"][0]["score"], abs=0.01)


def test_bench(vit_bundle, cli):
    report = json.loads(cli("bench", vit_bundle.path, "--json", "--runs", "2", "--threads", "1").out)
    fp32, int8 = report["stages"]
    assert (fp32["precision"], int8["precision"], report["threads"]) == ("fp32", "int8", 1)
    assert int8["speedup"] == pytest.approx(fp32["p50_ms"] / int8["p50_ms"])
    for stage in (fp32, int8):
        assert 0 < stage["p50_ms"] <= stage["p95_ms"] <= stage["p99_ms"]
        assert stage["images_per_second"] > 0 and stage["predict_images_per_second"] > 0
        assert 20 < stage["peak_memory_mb"] < 250, "its own process, not this one with PyTorch in it"
    assert report["decode_ms"] > 0 and report["preprocess_ms"] > 0


def test_bench_decodes_the_users_images(vit_bundle, cli, tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    (folder / "cut.jpg").touch()
    arguments = ("bench", vit_bundle.path, "--precision", "fp16", "--runs", "2", "--data", folder)
    assert "None of the files can be read" in cli(*arguments).err
    outcome = cli(*arguments[:-1], write_folder(folder, 1))
    assert (outcome.code, "cut.jpg is empty" in outcome.err) == (0, True)
    assert "fp16.onnx (widened to FP32)" in outcome.out and "Each image also takes" in outcome.out


def test_random_weights_are_named_wherever_the_bundle_is_used(t2t_bundle, photos, cli, tmp_path, monkeypatch):
    folder = shutil.copytree(t2t_bundle.path, tmp_path / "copy")
    for arguments in (
        ["predict", folder, photos / "000.png"],
        ["check", folder],
        ["bench", folder, "--runs", "1"],
    ):
        outcome = cli(*arguments, "--json")
        assert (
            outcome.code,
            "has random weights" in outcome.err,
            json.loads(outcome.out)["random_weights"],
        ) == (0, True, True)
    # Whether INT8 flips one of these near ties depends on the CPU, so the count is faked: none agree.
    monkeypatch.setattr(TopClass, "tally", lambda _: Tally(agreed=0))
    outcome = cli("quantize", folder, "-v")
    assert "has random weights" in outcome.err and "top-1 means nothing" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("onnx t2t_vit_41", "Did you mean t2t_vit_"),
        ("onnx t2t_vit_7 --checkpoint absent.pth", "absent.pth does not exist"),
        ("onnx t2t_vit_7 --checkpoint a --random-weights", "contradict"),
        ("onnx t2t_vit_7 --int8 --calib empty", "no images or videos in empty"),
        ("onnx t2t_vit_7 --calib empty", "no images or videos in empty"),
        ("onnx t2t_vit_7 --merge-from 3", "Add --merge-tokens"),
        ("onnx t2t_vit_7 --min-agreement 0.9", "Add --int8"),
        ("onnx t2t_vit_7 --merge-tokens 4 --min-agreement 97", "between 0 and 1"),
        ("tune t2t_vit_7 --calib empty", "no images or videos in empty"),
        ("tune t2t_vit_7 --calib empty --min-agreement 0", "between 0 and 1"),
        ("onnx t2t_vit_7 -o copy/bundle.json", "is a file"),
        ("quantize", "no bundle under ./exports"),
        ("quantize copy --calib absent", "absent does not exist"),
        ("quantize copy --calib empty", "no images or videos in empty"),
        ("quantize copy --min-agreement 97", "such as 0.97"),
        ("trt copy --fp16 --int8", "One precision"),
        ("check copy --data empty", "no images or videos in empty"),
        ("check copy/fp32.onnx", "Name its folder"),
        ("predict absent a.jpg", "absent is not a bundle"),
        ("predict copy empty", "no images or videos in empty"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(arguments, message, bundle, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    outcome = cli(*arguments.split())
    assert (outcome.code, outcome.out, outcome.err.count("Error:")) == (2, "", 1)
    assert message in outcome.err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_names_stay_intact_whatever_the_encoding(encoding, vit_bundle, tmp_path):
    path = tmp_path / "[red]犬 :dog: \x1b[2J.png"
    blobs(0).save(path)

    def run(*options):
        environment = os.environ | {"PYTHONIOENCODING": encoding}
        return subprocess.check_output(
            [*COMMAND, "predict", vit_bundle.path, path, *options], env=environment
        )

    assert json.loads(run("--json"))["source"] == str(path)
    assert "[red]犬 :dog: \\x1b[2J.png".encode(encoding, "backslashreplace") in run()


def test_bars_go_to_a_terminal_and_results_to_the_pipe(vit_bundle, photos):
    terminal, its_end = pty.openpty()
    command = [*COMMAND, "predict", vit_bundle.path, photos, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=its_end, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(its_end)
        results, drawn = process.stdout.read(), b""
        with suppress(OSError):
            while block := os.read(terminal, 4096):
                drawn += block
    os.close(terminal)
    assert len([json.loads(line) for line in results.splitlines()]) == 40
    assert b"Predicting" in drawn


def test_a_closed_pipe_is_not_a_failed_gate():
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run([*COMMAND, "models"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (141, b"")


def test_help_imports_nothing_heavy():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "pydantic", "torch", "av", "PIL"}
    assert all(
        name in trace.stdout
        for name in ("models", "onnx", "quantize", "tune", "trt", "predict", "check", "bench")
    )


@pytest.mark.parametrize("command", commands())
def test_every_command_takes_the_same_options_for_what_it_prints(command, cli):
    flags = re.findall(r"^  (-.*?)  ", cli(command, "-h").out.partition("What is printed:")[2], re.MULTILINE)
    assert flags == ["--json", "-v, --verbose", "-q, --quiet", "-h, --help"]


@pytest.mark.parametrize(
    ("typed", "completed"), [("trt --we", "--weak-typing"), ("onnx vit_b", "vit_base_patch16_224")]
)
def test_the_shell_completes_flags_and_models(typed, completed, cli, monkeypatch):
    shell = {"_VITEXPORT_COMPLETE": "complete_bash", "COMP_WORDS": f"vitexport {typed}", "COMP_CWORD": "2"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    assert cli().out.split() == [completed]


def test_quiet_keeps_results_and_errors_and_verbose_adds_steps(vit_bundle, cli):
    plain, quiet, verbose = (cli(*flags, "check", vit_bundle.path) for flags in ([], ["-q"], ["-v"]))
    assert plain.out == quiet.out == verbose.out
    assert ("Next:" in plain.err, quiet.err, "s] Checking fp32" in verbose.err) == (True, "", True)
    assert ["The gate rests on" in each.out + each.err for each in (plain, verbose)] == [False, True]
    assert cli("check", "nowhere", "-q").err.startswith("Error: ")
    assert ["Traceback" in cli("check", "nowhere", flag).err for flag in ("-v", "-vv")] == [False, True]
    assert cli("models", "-v", "-q").code == 2


def test_version(cli):
    assert cli("--version").out == f"vitexport {vitexport.__version__}\n"
