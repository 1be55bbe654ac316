"""Real live sources, from Debian's GStreamer packages, which .ci/run installs."""

import io
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread

from tests.support.drawing import blobs
from tests.support.optional import absent

PASSWORD = "s3cr@t/w0rd"
_PYTHON = "/usr/bin/python3"


def need_gstreamer():
    if not _has_gstreamer():
        absent("the packages named in .ci/run are absent")


@cache
def _has_gstreamer():
    probe = [_PYTHON, "-c", "import gi; gi.require_version('GstRtspServer', '1.0')"]
    return shutil.which("gst-launch-1.0") and not subprocess.run(probe, capture_output=True).returncode


class RtspCamera:
    def __init__(self, width=160, height=120, fps=30):
        self.port, self._caps = 0, f"width={width},height={height},framerate={fps}/1"
        self.start()
        self.url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.port}/camera"

    def start(self):
        command = [_PYTHON, "-I", Path(__file__).with_name("rtsp_server.py"), str(self.port), PASSWORD]
        self._process = subprocess.Popen([*command, self._caps], stdout=subprocess.PIPE)
        with self._process.stdout as output:
            self.port = int(output.readline())

    def stall(self):
        self._process.send_signal(signal.SIGSTOP)

    def close(self):
        self._process.kill()
        self._process.wait()


class FakeMjpegCamera(ThreadingHTTPServer):
    """Motion JPEG over HTTP, which has no times. `answers` are its HTTP statuses in turn, the last for ever.

    Each connection gives `frames` and then ends, or `stalls`.
    """

    def __init__(self, fps, frames=10**6, stalls=False, answers=(200,)):
        super().__init__(("127.0.0.1", 0), _MjpegHandler)
        self.fps, self.frames, self.stalls, self.answers = fps, frames, stalls, answers
        self.url, self.requests, self.closed = f"http://127.0.0.1:{self.server_port}/video", 0, Event()
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _MjpegHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        camera.requests += 1
        self.send_response_only(status := camera.answers[: camera.requests][-1])
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        blobs(0).save(jpeg := io.BytesIO(), "jpeg")
        head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
        with suppress(OSError):
            for _ in range(camera.frames * (status == 200)):
                self.wfile.write(head + jpeg.getvalue() + b"\r\n")
                time.sleep(1 / camera.fps)
        if camera.stalls:
            camera.closed.wait()


def fake_argus(folder, monkeypatch, *runs):
    """In place of a Jetson's gst-launch-1.0. Each run gives so many frames, prints its words, and exits 0."""
    cases = "".join(f"{at}) frames={frames}; words='{words}';;\n" for at, (frames, words) in enumerate(runs))
    place = "/dvs/git/dirty/git-master_linux/multimedia/gstnvarguscamerasrc.cpp, execute:751"
    (folder / "runs").touch()
    (fake := folder / "gst-launch-1.0").write_text(f"""#!/bin/sh
case $(wc -l <{folder}/runs) in\n{cases.replace(f"{len(runs) - 1}) ", "*) ")}esac
echo >>{folder}/runs
tail="videoconvert $(echo "$*" | sed 's/.*! videoconvert//')"
[ $frames = 0 ] || {shutil.which(fake.name)} --verbose videotestsrc is-live=true num-buffers=$frames ! $tail
[ -z "$words" ] || echo "Error generated. {place} $words" >&2
""")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
