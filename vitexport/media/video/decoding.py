"""A stream's frames with rising times. It reads on past damage, and counts the frames that were lost."""

from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vitexport.media.video.demuxing import Demuxer

if TYPE_CHECKING:
    from av import Packet, VideoFrame

_B_FRAME = 3
_MOST_B_FRAMES = 16
_MOST_DELAY = _MOST_B_FRAMES + 4
"""The packets that may be read between a frame's own and its coming out."""
_LEAST_STEP = 0.001
_STAMPED_BY_COUNTING = ("avi", "mxf")
"""In these, damage may leave no gap in time, but they then end sooner than they state."""


class Decoder:
    def __init__(self, demuxer: Demuxer) -> None:
        self.demuxer, stream = demuxer, demuxer.stream
        self.tick, self.pixel_shape = float(stream.time_base or 0), float(stream.sample_aspect_ratio or 1)
        self._stated_end = (stream.frames or stream.duration or 0) * self.tick
        self._packets = self._refused = 0
        self._has_bad_frames = self._has_clock = self._is_interlaced = self._is_done = False
        self._last_stamp = 0.0
        self._times = array("d")
        self._packets_read = array("q")
        """By the time that each frame came out."""

    @property
    def is_damaged(self) -> bool:
        return self._has_bad_frames or self.demuxer.is_damaged

    def frames(self) -> Iterator[tuple["VideoFrame", float]]:
        """Each with its time on the stream's own clock."""
        step, shift = 1 / float(self.demuxer.stream.guessed_rate or 25), 0.0
        for frame in self._restamped():
            last = self._times[-1] if self._times else None
            if frame.pts is None:  # Raw streams have no clock.
                time = 0.0 if last is None else last + step
            else:
                self._has_clock, time = True, frame.pts * self.tick + shift
            if last is not None and time < last - step / 2:  # Recordings that were joined each begin again.
                shift, time = shift + last + step - time, last + step
            elif last is not None and time <= last:
                time = last + _LEAST_STEP
            self._times.append(time)
            self._packets_read.append(self.demuxer.count)
            yield frame, time
        self._is_done = True

    @property
    def lost(self) -> int:
        """The frames that damage has cost so far."""
        steps = np.diff(self._times) if len(self._times) > 1 else np.ones(1)
        step = float(np.median(steps))
        gaps = (np.rint(steps / step) - 1).clip(0)
        missing = int(gaps.sum())
        # Before the end, the decoder still holds some packets.
        undecoded = self._packets - len(self._times) if self._is_done and not self._is_interlaced else 0
        # Neither sign is enough alone: frame rates vary, and a packet may be a field or a hidden frame.
        lost = undecoded if self.is_damaged or not self._has_clock else min(missing, undecoded)
        holes = (int(gap) for at, gap in enumerate(gaps) if gap and self._is_hole(at))
        # A stamp that FFmpeg has guessed too late leaves a gap, which a later one closes.
        lost = max(lost, min(sum(holes), round(float(steps.sum()) / step) - len(steps)))
        if self.demuxer.format in _STAMPED_BY_COUNTING and self._is_done and len(self._times) > 1:
            lost += max(round((self._stated_end - self._last_stamp) / step) - 1, 0)
        return max(lost, self._refused)

    def _is_hole(self, after: int) -> bool:
        """A gap in time with no sign of damage near it is a pause."""
        first, last = max(self._packets_read[after] - _MOST_DELAY, 0), self._packets_read[after + 1]
        return self.demuxer.format == "mxf" or self.demuxer.has_hole(first, last)  # MXF has no pauses.

    def _restamped(self) -> Iterator["VideoFrame"]:
        """AVI stamps frames as they are stored, and B-frames are stored after the frame that follows them."""
        run: list[VideoFrame] = []
        for frame in self._decoded():
            run.append(frame)
            if frame.pict_type != _B_FRAME or len(run) > _MOST_B_FRAMES:
                yield from _with_sorted_stamps(run)
                run = []
        yield from _with_sorted_stamps(run)

    def _decoded(self) -> Iterator["VideoFrame"]:
        for packet in self.demuxer.packets():
            self._packets += not packet.is_discard
            stamp = packet.dts if self.demuxer.format == "avi" else packet.pts or packet.dts
            self._last_stamp = max(self._last_stamp, (stamp or 0) * self.tick)
            yield from self._decode(packet)
        yield from self._decode(None)

    def _decode(self, packet: "Packet[Any] | None") -> list["VideoFrame"]:
        import av

        try:
            frames = self.demuxer.stream.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self._refused += packet is not None
            self._has_bad_frames = True
            return []
        self._has_bad_frames |= any(frame.is_corrupt for frame in frames)
        self._is_interlaced |= any(frame.interlaced_frame for frame in frames)
        return frames


def _with_sorted_stamps(run: list["VideoFrame"]) -> list["VideoFrame"]:
    stamps = sorted(frame.pts for frame in run if frame.pts is not None)
    if len(stamps) == len(run):
        for frame, stamp in zip(run, stamps, strict=True):
            frame.pts = stamp
    return run
