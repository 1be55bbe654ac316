"""Real live sources, from Debian's GStreamer packages, which .ci/run installs."""

import shutil
import signal
import subprocess
from functools import cache
from pathlib import Path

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
