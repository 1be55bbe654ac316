"""One connection to a network stream or a V4L2 device, through PyAV."""

from collections.abc import Generator
from contextlib import suppress

from vitexport.errors import InputError, first_line
from vitexport.media.frames import VideoFrame
from vitexport.media.live.cameras import SILENT, FFmpegCamera, Unauthorized


def read_stream(
    camera: FFmpegCamera, patience: float, bit_depth: int | None = None
) -> Generator[VideoFrame, None, None]:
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
            stream = container.streams.video[0]
            for packet in container.demux(stream):
                frames = []
                # A stream is joined between key frames, and loses packets.
                with suppress(av.FFmpegError):
                    frames = stream.decode(packet)
                for frame in frames:
                    pixel_shape = float(stream.sample_aspect_ratio or 1)
                    yield VideoFrame(frame, 0, pixel_shape, bit_depth, camera.name)
        reason = "it ended"
    except av.ExitError:
        reason = SILENT
    except (av.FFmpegError, OSError) as error:
        reason = camera.hiding(first_line(error))
        failure = (
            Unauthorized if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError) else failure
        )
    # Not chained to FFmpeg's error, which holds the whole address.
    raise failure(reason)
