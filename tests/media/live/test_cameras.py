"""Cameras' names. Nothing here connects to anything."""

import random
from urllib.parse import unquote, urlsplit

import pytest

from vitexport import InputError
from vitexport.media.live.cameras import is_live, parse_camera


def test_what_is_live():
    assert all(map(is_live, ("RTSP://a/b", "/dev/video0", "/dev/v4l/by-id/x", "csi://0", "gst:videotestsrc")))
    assert not any(map(is_live, ("a.mp4", "C://clips/a.mp4", "rtsp:a.ts", "videos/dev/video0")))


def test_a_usb_cameras_settings_are_ffmpegs():
    camera = parse_camera("/dev/video2?size=640x480&fps=15&format=mjpeg")
    assert (camera.address, camera.format) == ("/dev/video2", "v4l2")
    assert camera.options == {"video_size": "640x480", "framerate": "15", "input_format": "mjpeg"}


def test_a_csi_camera_is_an_argus_pipeline():
    assert " ".join(parse_camera("csi://1?size=1920x1080&fps=60&flip=2").pipeline).startswith(
        "nvarguscamerasrc sensor-id=1 ! "
        "video/x-raw(memory:NVMM),format=NV12,width=1920,height=1080,framerate=60/1 ! "
        "nvvidconv flip-method=2 ! video/x-raw,format=NV12,colorimetry=bt601,width=1920,height=1080"
    )


@pytest.mark.parametrize(
    "text",
    [
        "gst:videotestsrc pattern=ball",
        "gst:gst-launch-1.0 videotestsrc pattern=ball ! autovideosink",
        "gst://videotestsrc pattern='ball' ! appsink drop=true",
    ],
)
def test_a_pipeline_copied_from_elsewhere_loses_its_sink(text):
    assert parse_camera(text).pipeline == ("videotestsrc", "pattern=ball")


@pytest.mark.parametrize(
    "text",
    ["csi://", "csi://0 ! filesink", "csi://0?fps=1 ! x", "/dev/video0?flip=1", "gst:", "gst:a '", "ftp://a"],
)
def test_bad_names(text):
    with pytest.raises(InputError):
        parse_camera(text)


@pytest.mark.parametrize(
    ("text", "is_endless"),
    [
        ("csi://0", True),
        ("gst:nvarguscamerasrc sensor-id=1 ! nvvidconv", True),
        ("gst:rtspsrc location=rtsp://camera.invalid timeout=5 ! decodebin", True),
        ("gst:nvarguscamerasrc num-buffers=30 ! nvvidconv", False),
        ("gst:filesrc location=v4l2src.mp4 ! decodebin", False),
    ],
)
def test_a_camera_has_no_normal_end_unless_it_is_given_one(text, is_endless):
    assert parse_camera(text).is_endless == is_endless


@pytest.mark.parametrize("seed", range(40))
def test_any_password_is_hidden_and_still_sent(seed):
    password = f"Qz{''.join(random.Random(seed).choices('ab1@/:?#&=!$ é', k=6))}Xw"
    url = f"rtsp://admin:{password}@camera.invalid:554/main"
    camera = parse_camera(url)
    address = urlsplit(camera.address)
    assert (unquote(address.password), address.hostname, address.path) == (
        password,
        "camera.invalid",
        "/main",
    )
    assert camera.name == "rtsp://admin:***@camera.invalid:554/main"
    pipeline = parse_camera(f"gst:rtspsrc location='{url}' user-pw='{password}' ! decodebin")
    shown = (
        repr(camera),
        camera.hiding(camera.address),
        repr(pipeline),
        pipeline.hiding(f"Could not open {url}"),
        str(InputError(f"{url} is not a bundle.", "Check it.")),
    )
    assert not [text for text in shown if "Qz" in text or "Xw" in text]


@pytest.mark.parametrize("key", ["pwd", "loginpas", "PASSWORD", "api_key", "access_token", "p", "mima"])
@pytest.mark.parametrize("secret", ["hunter2", "Qz@x/y%40:=Xw", "123456"])
@pytest.mark.parametrize("login", ["", "admin:w0rd@"])
def test_secrets_in_a_query_are_hidden(login, key, secret):
    url = f"http://{login}camera.invalid:81/video.cgi?user=admin&{key}={{}}&rate=5&ch=2"
    camera, shown = parse_camera(url.format(secret)), url.format("***").replace("w0rd", "***")
    assert (camera.name, camera.address, camera.hiding(secret)) == (shown, url.format(secret), "***")
    assert InputError(f"{camera.address} is not a bundle.", "").cause == f"{shown} is not a bundle."
    assert secret not in repr(parse_camera(f"gst:souphttpsrc location='{camera.address}' ! decodebin"))


@pytest.mark.parametrize(
    "source",
    [
        "rtsp://admin:hunter2@camera.invalid/main",
        "http://camera.invalid/a.cgi?loginuse=admin&loginpas=hunter2",
        "rtsp://camera.invalid/user=admin_password=hunter2_channel=1",
        "gst:rtspsrc user-id=admin user-pw=hunter2 ! decodebin",
    ],
)
def test_a_usage_error_shows_no_password(source, cli):
    for arguments in ([source], ["check", "a", source], ["check", source], ["check", "--backend", source]):
        outcome = cli(*arguments)
        assert (outcome.code, "Error:" in outcome.err, "hunter2" in outcome.err) == (2, True, False)


@pytest.mark.parametrize("text", ["http://host.invalid:80/a has no a@2x.png", "C:/photos: no a@2x.png"])
def test_a_message_without_a_password_is_whole(text):
    assert InputError(text, "Check it.").cause == text
