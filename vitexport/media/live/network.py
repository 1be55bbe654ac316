"""One connection to a network stream or a V4L2 device, through PyAV."""

import time
from collections.abc import Generator
from contextlib import suppress

from vitexport.errors import InputError, first_line
from vitexport.media.frames import Frame
from vitexport.media.live.cameras import SILENT, FFmpegCamera, Unauthorized

_LARGEST_STEP = 5.0


class _Clock:
    """Seconds since the first frame, by the camera's stamps. Where they lack or jump, by arrival."""

    def __init__(self) -> None:
        self._time = 0.0
        self._stamp: float | None = None
        self._arrival: float | None = None

    def read(self, stamp: float | None) -> float:
        now = time.monotonic()
        if stamp is not None and self._stamp is not None and 0 < stamp - self._stamp < _LARGEST_STEP:
            self._time += stamp - self._stamp
        elif self._arrival is not None:
            self._time += now - self._arrival
        self._stamp, self._arrival = stamp, now
        return self._time


def read_stream(
    camera: FFmpegCamera, patience: float, bit_depth: int | None = None
) -> Generator[Frame, None, None]:
    """A camera has no end, so this always ends in a ConnectionError. `patience` is the longest silence."""
    import av

    failure = ConnectionError
    try:
        with av.open(
            camera.address,
            format=camera.format,
            options=dict(camera.options),
            timeout=(2 * patience, patience),
            metadata_errors="replace",
        ) as container:
            if not container.streams.video:
                raise InputError(f"{camera.name} has no video stream.", "Check its address.")
            if container.duration and camera.address.startswith("http"):
                raise InputError(
                    f"{camera.name} is a recording, and not live.", "Download it, and pass the file."
                )
            stream, clock = container.streams.video[0], _Clock()
            for packet in container.demux(stream):
                frames = []
                # A stream is joined between key frames, and loses packets.
                with suppress(av.FFmpegError):
                    frames = stream.decode(packet)
                for frame in frames:
                    stamp = frame.time if frame.pts is not None else None
                    pixel_shape = float(stream.sample_aspect_ratio or 1)
                    yield Frame(frame, clock.read(stamp), pixel_shape, bit_depth)
        reason = "it ended"
    except av.ExitError:
        reason = SILENT
    except (av.FFmpegError, OSError) as error:
        reason = camera.hiding(first_line(error))
        failure = Unauthorized if isinstance(error, av.HTTPUnauthorizedError) else failure
    # Not chained to FFmpeg's error, which holds the whole address.
    raise failure(reason)
