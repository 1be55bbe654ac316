"""Live sources, as users name them. What is shown of a name never has its password."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

from vitexport.bundle import Size, StrPath
from vitexport.errors import InputError, opt
from vitexport.media.video.reading import is_video, read_frames
from vitexport.redaction import IN_PASSWORD, split_secrets, without_url_passwords

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "rtp", "udp", "tcp")
MAX_CAMERAS = 32
SILENT = "it is silent"
"""The reason given for a connection that brings nothing."""
NV12 = "video/x-raw,format=NV12,colorimetry=bt601"
"""What nvvidconv gives as NV12 is always in BT.601's limited range, as FFmpeg takes an untagged frame."""
NEWEST_ONLY = "! queue leaky=downstream max-size-buffers=1"
_URL = re.compile(r"([a-z][a-z\d+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
_CREDENTIALS = re.compile(rf"(\w+://[^:/]*:)((?:{IN_PASSWORD}.)*)(@.*)", re.DOTALL)
_CAMERA_ELEMENT = re.compile(r"(?:^|[\s!])(nvarguscamera|nvv4l2camera|v4l2|rtsp)src\b")
_SET_END = re.compile(r"(num-buffers|eos-after|nvarguscamerasrc[^!]*\btimeout)\s*=\s*[1-9]")
_SETTINGS = {"size": r"[1-9]\d{0,3}x[1-9]\d{0,3}", "fps": r"[1-9]\d{0,2}", "format": r"\w+", "flip": "[0-7]"}
_EXAMPLES = "size=1280x720, fps=30, for USB format=mjpeg, and for CSI flip=2"


class Unauthorized(ConnectionError):
    """Cameras lock an account whose password is tried again and again."""


class Busy(ConnectionError):
    """Argus cannot give a CSI camera at present: its daemon is starting, or another program still has it."""


@dataclass(frozen=True)
class Camera:
    name: str
    """To show."""
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def hiding(self, text: str) -> str:
        """For what other programs say about it."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


@dataclass(frozen=True)
class FFmpegCamera(Camera):
    address: str = field(default="", repr=False)
    format: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GStreamerCamera(Camera):
    pipeline: tuple[str, ...] = field(default=(), repr=False)
    """gst-launch's arguments, up to raw video in ordinary memory."""

    @property
    def is_endless(self) -> bool:
        """A camera has no normal end, unless the pipeline sets it one. Its element ends when it fails."""
        words = " ".join(self.pipeline)
        return bool(_CAMERA_ELEMENT.search(words)) and not _SET_END.search(words)


@dataclass(frozen=True)
class FileCamera(Camera):
    """A video file, played at its own speed. Each time through is one connection."""

    size: Size = (0, 0)


def is_live(text: str) -> bool:
    is_named = bool(_URL.match(text)) or (text.startswith("gst:") and not os.path.exists(text))  # noqa: PTH110
    return is_named or re.match(r"/dev/(video\d|v4l/)", text) is not None


def parse_cameras(names: Sequence[StrPath], timeout: float, *, takes_files: bool = False) -> list[Camera]:
    if len(names) > MAX_CAMERAS:
        raise InputError(f"{len(names)} cameras are too many for one model.", f"Pass up to {MAX_CAMERAS}.")
    if not timeout > 0:
        raise InputError(f"{opt.timeout(timeout)} waits for nothing.", "Pass seconds above 0, or inf.")
    return [
        parse_camera(each) if isinstance(each, str) and is_live(each) else _file(each, takes_files)
        for each in names
    ]


def _file(name: object, is_taken: bool) -> Camera:
    path = Path(name) if isinstance(name, str | os.PathLike) else None
    if not (is_taken and path and path.is_file() and is_video(path)):
        what = "a camera or a video file" if is_taken else "a camera"
        kinds = f"rtsp://..., /dev/video0, csi://0{', FILE.mp4' * is_taken} or gst:PIPELINE"
        raise InputError(
            f"{name if path else f'A {type(name).__name__}'} is not {what}.",
            f"Pass only cameras, each by itself: {kinds}.",
        )
    with closing(read_frames(path, report=None, bit_depth=16)) as frames:  # Any range has the same size.
        return FileCamera(str(path), size=next(frames).size)


def parse_camera(text: str) -> Camera:
    if text.startswith("gst:"):
        return _pipeline(text)
    found = _URL.fullmatch(text)
    scheme, rest = (found[1].lower(), found[2]) if found else ("v4l2", text)
    if scheme == "csi":
        return _csi(text, rest)
    if scheme == "v4l2":
        device, settings = _with_settings(text, rest, ("size", "fps", "format"))
        names = {"size": "video_size", "fps": "framerate", "format": "input_format"}
        address = f"/dev/video{device}" if device.isdecimal() else device
        return FFmpegCamera(text, (), address, "v4l2", {names[key]: value for key, value in settings.items()})
    name, secrets, address = without_secrets(f"{scheme}://{rest}")
    if scheme not in SCHEMES:
        raise InputError(
            f"{name} is of a kind that cannot be read.",
            f"Pass a file, /dev/videoN, csi://N, gst:PIPELINE, or a URL of {', '.join(SCHEMES)}.",
        )
    options = {
        # Without `file`, a playlist cannot name this machine's own files.
        "protocol_whitelist": ",".join((*SCHEMES, "tls", "crypto", "httpproxy")),
        "analyzeduration": "500000",  # By default FFmpeg studies a stream for five seconds.
        "rtsp_transport": "tcp",  # UDP loses packets whenever the reader is late.
        "allowed_media_types": "video",
    }
    return FFmpegCamera(name, secrets, address, None, options)


def without_secrets(url: str) -> tuple[str, tuple[str, ...], str]:
    """The name to show, what to hide, and the address with any / ? # or @ in its password escaped."""
    name, address, passwords = url, url, []
    if found := _CREDENTIALS.fullmatch(url):
        start, password, end = found.groups()
        name, passwords = f"{start}***{end}", [password, quote(password, "%")]
        if not re.match(r"\d+/", password):  # That is a port, and the @ is in the path.
            address = f"{start}{quote(password, '%')}{end}"
    name, named = split_secrets(name)
    secrets = (spelling for secret in passwords + named for spelling in (secret, unquote(secret)))
    return name, tuple(filter(None, secrets)), address


def _csi(text: str, rest: str) -> Camera:
    sensor, settings = _with_settings(text, rest, ("size", "fps", "flip"))
    if not re.fullmatch("[0-9]{1,2}", sensor):
        raise InputError(f"{text} names no sensor.", "Write csi://0")
    width, height = settings.get("size", "1280x720").split("x")
    flip = int(settings.get("flip", 0))
    upright = f"width={height},height={width}" if flip % 2 else f"width={width},height={height}"
    pipeline = (
        f"nvarguscamerasrc sensor-id={sensor} ! "
        f"video/x-raw(memory:NVMM),format=NV12,width={width},height={height},"
        f"framerate={settings.get('fps', 30)}/1 ! "
        f"nvvidconv flip-method={flip} ! {NV12},{upright},pixel-aspect-ratio=1/1 {NEWEST_ONLY}"
    )
    return GStreamerCamera(text, (), tuple(pipeline.split()))


def _pipeline(text: str) -> Camera:
    # GStreamer allows spaces round a property's =, where they would keep its password from being seen.
    text = re.sub(r"""("[^"]*"|'[^']*')|(?<=\w)\s+=\s*""", lambda found: found[1] or "=", text)
    name = without_url_passwords(text)
    # One copied from OpenCV or from a shell ends in a sink of its own.
    description = re.sub(r"^gst:(//)?\s*(gst-launch-1\.0\s)?|!\s*\w*sink\b[^!]*$", "", text)
    try:
        words = shlex.split(description)
    except ValueError:
        raise InputError(f"{name} has a quote that is not closed.", "Close it.") from None
    if not words:
        raise InputError(f"{name} has no elements.", "Write it as 'gst:videotestsrc is-live=true'.")
    values = (re.sub(r"^[\w:-]*=", "", word) for word in words)
    secrets = tuple(secret for value in values for secret in without_secrets(value)[1])
    named = tuple(secret for word in words for secret in split_secrets(word)[1])
    return GStreamerCamera(name, tuple(filter(None, secrets + named)), tuple(words))


def _with_settings(text: str, rest: str, allowed: tuple[str, ...]) -> tuple[str, dict[str, str]]:
    device, _, query = rest.partition("?")
    settings = dict(parse_qsl(query, keep_blank_values=True))
    for key, value in settings.items():
        if key not in allowed or not re.fullmatch(_SETTINGS[key], value):
            raise InputError(f"{text} cannot take {key}={value}.", f"Its settings are like {_EXAMPLES}.")
    return device, settings
