"""However a run ends, what it recorded plays, and no earlier file gives way to a part."""

import errno
import os
import resource
import signal
import subprocess
import sys
from io import FileIO
from pathlib import Path
from threading import Event

import av
import numpy as np
import pytest

import vitexport
from tests.support.cameras import need_gstreamer
from tests.support.drawing import blobs, write_video
from tests.support.folders import snapshot
from vitexport import MachineError, VitexportWarning
from vitexport.media.output_file import append, recording
from vitexport.media.video.reading import read_frames
from vitexport.predict.saving import as_rows
from vitexport.tasks.prediction import Prediction

CAMERA = "gst:videotestsrc is-live=true pattern=snow ! video/x-raw,width=160,height=120,framerate=30/1"


@pytest.fixture(scope="module")
def model(vit_bundle):
    return vitexport.load(vit_bundle, threads=1)


def count(path):
    return sum(1 for _ in read_frames(path))


def record_camera(bundle, target, **options):
    need_gstreamer()
    command = [sys.executable, "-m", "vitexport", "predict", bundle.path, CAMERA, "--annotate", target]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
def test_a_recording_plays_at_every_moment_and_cut_at_any_byte(suffix, tmp_path):
    with recording(target := tmp_path / f"out.{suffix}") as written:
        for index in range(30):
            written.write(blobs(index), index / 10)
        so_far = target.read_bytes()
    for size, least in ((len(so_far), 26), (len(so_far) // 2, 8), (len(so_far) // 2 + 77, 8)):
        (cut := tmp_path / f"cut.{suffix}").write_bytes(so_far[:size])
        assert count(cut) >= least
    assert count(target) == 30


@pytest.mark.parametrize(("number", "code"), [(signal.SIGHUP, 0), (signal.SIGKILL, -9)])
def test_a_signal_costs_neither_the_recording_nor_the_earlier_one(number, code, vit_bundle, tmp_path):
    (tmp_path / "out.mp4").write_text("earlier")
    heeding = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731 (the tests may run under nohup)
    with record_camera(vit_bundle, tmp_path / "out.mp4", preexec_fn=heeding) as command:
        part = tmp_path / "out-2.mp4"
        while command.stdout.readline() and part.stat().st_size < 50_000:
            pass
        command.send_signal(number)
        _, notes = command.communicate(timeout=30)
    assert command.returncode == code
    assert sorted(snapshot(tmp_path)) == ["out-2.mp4", "out.mp4"]
    assert (tmp_path / "out.mp4").read_text() == "earlier" and count(tmp_path / "out-2.mp4") > 1
    assert code or ("out-2.mp4" in notes and "Wrote" not in notes)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit a running process")
def test_a_full_disk_leaves_what_was_recorded(vit_bundle, tmp_path):
    with record_camera(vit_bundle, tmp_path / "out.mp4") as command:
        command.stdout.readline()  # Any sooner, and the limit would also hit GStreamer's cache.
        resource.prlimit(command.pid, resource.RLIMIT_FSIZE, (150_000, 150_000))
        _, notes = command.communicate(timeout=60)
    assert (command.returncode, "Free some disk space" in notes) == (3, True)
    assert list(snapshot(tmp_path)) == ["out.mp4"] and count(tmp_path / "out.mp4") > 1


@pytest.mark.parametrize("ending", ["close", "interrupt", "stop"])
def test_only_a_whole_video_replaces_an_earlier_one(ending, model, tmp_path):
    source, target = write_video(tmp_path / "a.mp4", [blobs(0)] * 12), tmp_path / "out.mp4"
    target.write_text("earlier")
    stream = model.stream(source, annotate=target, stop=(stop := Event()))
    assert all(next(stream).top for _ in range(5))
    with pytest.warns(VitexportWarning, match=r"out\.mp4 is left as it was.*out-2\.mp4"):
        if ending == "close":
            stream.close()
        elif ending == "interrupt":
            with pytest.raises(KeyboardInterrupt):
                stream.throw(KeyboardInterrupt)
        else:
            stop.set()
            assert list(stream) == []
    assert (target.read_text(), count(tmp_path / "out-2.mp4")) == ("earlier", 4)

    list(model.stream(source, annotate=target, overwrite=True))
    assert (count(target), sorted(snapshot(tmp_path))) == (12, ["a.mp4", "out-2.mp4", "out.mp4"])


@pytest.mark.parametrize("ending", ["kill", "full disk"])
def test_a_cameras_rows_are_readable_however_it_ends(ending, tmp_path):
    """It dies, or its disk fills, with no chance to tidy up. A row is 400 bytes."""
    program = f"""
import os, resource, numpy
from types import SimpleNamespace
from threading import Event
from vitexport.predict.saving import saving
from vitexport.tasks.prediction import Prediction

def camera():
    for index in range(7):
        yield Prediction("x" * 50, [], embedding=numpy.full(100, index, "f4"))
    if {ending == "kill"}:
        os.kill(os.getpid(), 9)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("e.npy") + 123,) * 2)
    yield Prediction("a", [], embedding=numpy.ones(100, "f4"))

task = SimpleNamespace(columns=["row"], rows=lambda each: [[each.row]], suffix=None)
task.manifest = SimpleNamespace(embedding_size=100)
list(saving(camera(), task, "e.npy", "t.csv", False, Event(), has_cameras=True, is_live=True))
"""
    environment = os.environ | {"PYTHONPATH": str(Path(vitexport.__file__).parents[1])}
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True
    )
    assert ended.returncode == -9 if ending == "kill" else b"Free some disk space" in ended.stderr
    assert np.array_equal(np.load(tmp_path / "e.npy"), np.arange(7)[:, None].repeat(100, 1))
    assert (tmp_path / "t.csv").read_bytes().count(b"\r\n") == 8


def test_a_full_disk_leaves_no_part_of_a_row(tmp_path):
    class FakeFullFile(FileIO):
        def write(self, content):
            if self.tell() >= 12:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[:4])

    with FakeFullFile(tmp_path / "t.csv", "w") as file:
        append(file, b"a,0.25\r\n")
        with pytest.raises(OSError, match="No space"):
            append(file, b"b,0.75\r\n")
    assert (tmp_path / "t.csv").read_bytes() == b"a,0.25\r\n"


def test_a_run_that_records_nothing_leaves_nothing(model, tmp_path):
    (prediction,) = model.stream(tmp_path / "absent.mp4", annotate=tmp_path / "out.mp4")
    assert prediction.error and list(snapshot(tmp_path)) == []


@pytest.mark.parametrize("suffix", ["mp4", "mov"])
@pytest.mark.parametrize("into", [2, 6, 30, 70, 100, 200])
def test_a_fragment_that_a_full_disk_cut_short_is_removed(into, suffix, tmp_path, monkeypatch):
    target, wanted = tmp_path / f"out.{suffix}", []

    def fill_the_disk(recording):
        recording._container.close()
        content = target.read_bytes()
        wanted.append(content[: content.rindex(b"moof") - 4])
        os.truncate(target, len(wanted[0]) + into)
        raise av.FFmpegError(28, "No space left on device")

    monkeypatch.setattr("vitexport.media.output_file.Recording.close", fill_the_disk)
    with pytest.raises(MachineError), recording(target) as written:
        for index in range(8):
            written.write(blobs(index), index / 10)
    assert target.read_bytes() == wanted[0]
    with av.open(str(target)) as container:
        assert len(list(container.decode())) == 6


@pytest.mark.parametrize("ending", ["stop", "lost camera", "bad file", "end"])
@pytest.mark.parametrize("earlier", [b"earlier", b""])
def test_only_a_whole_run_replaces_earlier_embeddings(earlier, ending, tmp_path, recwarn):
    (target := tmp_path / "e.npy").write_bytes(earlier)
    given = [Prediction("a", [], embedding=np.ones(4, np.float32))] * 3
    given += [Prediction("a", [], error="gone")] * (ending in ("lost camera", "bad file"))
    stop = Event()
    for _ in as_rows(iter(given), target, 4, stop, is_live=ending != "bad file", overwrite=True):
        if ending == "stop":
            stop.set()
    if earlier and ending in ("stop", "lost camera"):
        assert (target.read_bytes(), np.load(tmp_path / "e-2.npy").shape) == (earlier, (3, 4))
        assert "e-2.npy" in str(recwarn.pop(VitexportWarning).message)
    else:
        assert (list(snapshot(tmp_path)), np.load(target).shape) == (["e.npy"], (3, 4))
