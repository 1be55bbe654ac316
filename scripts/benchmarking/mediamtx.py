"""A camera behind mediamtx, a real RTSP server. It speaks only RTSP over TCP, and only on loopback."""

import json
import socket
import subprocess
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Event, Thread

import av
import numpy as np

from tests.support.client import wait_until
from tests.support.drawing import blobs

FPS = 5
HOW_TO_GET_IT = (
    "mediamtx is not on the PATH. Run: micromamba create -p DIR -c conda-forge mediamtx, and add DIR/bin."
)
_OFF = ("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback")
_SIZE = (640, 360)


class Camera:
    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._address = free.getsockname()
        self.url, self._settings = "rtsp://{}:{}/camera".format(*self._address), folder / "mediamtx.yml"
        settings = {
            "logLevel": "error",
            "rtspAddress": "{}:{}".format(*self._address),
            "rtspTransports": ["tcp"],
            "paths": {"camera": {}},
        }
        self._settings.write_text(json.dumps(settings | dict.fromkeys(_OFF, False)))
        self.start()

    def start(self) -> None:
        self._server, self._stop = subprocess.Popen(["mediamtx", self._settings]), Event()
        self._publisher = Thread(target=self._publish, daemon=True)
        self._publisher.start()

    def close(self) -> None:
        self._stop.set()
        self._publisher.join()
        self._server.terminate()
        self._server.wait()

    def _is_listening(self) -> bool:
        with suppress(OSError), socket.create_connection(self._address):
            return True
        return False

    def _publish(self) -> None:
        wait_until(self._is_listening)
        scene, started = np.asarray(blobs(0, _SIZE)), time.monotonic()
        with av.open(self.url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as output:
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(FPS)}
            stream = output.add_stream("libx264", FPS, options)
            stream.height, stream.width = scene.shape[:2]
            for index in count():
                if self._stop.wait(max(started + index / FPS - time.monotonic(), 0)):
                    return
                frame = av.VideoFrame.from_ndarray(np.roll(scene, 8 * index, axis=1), "rgb24")
                frame.pts = index
                output.mux(stream.encode(frame))
