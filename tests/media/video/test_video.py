import re
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest
from PIL import ImageOps

from tests.support.drawing import blobs, difference, write_clip, write_video, write_with_sound
from vitexport import InputError, VitexportWarning
from vitexport.media.video.reading import Index, read_frames

IMAGES = [blobs(seed) for seed in range(4)]
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
pytestmark = pytest.mark.filterwarnings("error::vitexport.VitexportWarning")


@pytest.mark.parametrize(
    ("name", "pixels"), [("a.mp4", "yuv420p"), ("a.mkv", "yuv420p10le"), ("rtsp:a [1].ts", "yuv420p")]
)
def test_every_frame_with_its_true_time(name, pixels, tmp_path, monkeypatch):
    write_video(tmp_path / name, IMAGES, milliseconds=[0, 40, 80, 500], pixels=pixels)
    monkeypatch.chdir(tmp_path)
    frames = list(read_frames((tmp_path / name).relative_to(tmp_path)))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.08, 0.5])
    assert max(difference(frame.image, image).mean() for frame, image in zip(frames, IMAGES, strict=True)) < 4


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phones_rotation_is_applied(degrees, tmp_path):
    on_its_side = IMAGES[0].rotate(-degrees, expand=True)
    (frame,) = read_frames(write_video(tmp_path / "a.mp4", [on_its_side], rotation=degrees))
    assert difference(frame.image, IMAGES[0]).mean() < 4


@pytest.mark.parametrize(
    ("name", "codecs", "options"),
    [
        ("a.mkv", ("libx264", "aac"), {}),
        ("no duration.mkv", ("libx264", "aac"), {"live": "1"}),
        ("a.webm", ("libvpx", "libopus"), {}),
        ("a.mp4", ("libx264", "aac"), {"movflags": "faststart"}),
        ("fragments.mp4", ("libx264", "aac"), {"movflags": "frag_keyframe+empty_moov"}),
        ("a.avi", ("mpeg4", "mp2"), {}),
        ("a.flv", ("libx264", "aac"), {}),
        ("a.ts", ("libx264", "aac"), {}),
        ("a.m2ts", ("libx264", "aac"), {}),
        ("a.wmv", ("wmv2", "mp2"), {}),
        ("a.mxf", ("mpeg2video", "pcm_s16le"), {}),
    ],
)
def test_a_cut_is_reported_and_a_longer_sound_track_is_not(name, codecs, options, tmp_path):
    content = write_with_sound(path := tmp_path / name, *codecs, **options).read_bytes()
    assert len(list(read_frames(path))) == 100 and Index(path).is_intact
    for fraction in (0.41, 0.5):
        path.write_bytes(content[: int(fraction * len(content)) | 1])
        losses = []
        assert 0 < len(list(read_frames(path, report=losses.append))) < 100
        assert losses and not Index(path).is_intact
    assert av.logging.get_level() is None, "PyAV's log is left as it was"


def test_stamps_that_ffmpeg_guesses_are_no_damage(tmp_path):
    assert (
        len(list(read_frames(write_with_sound(tmp_path / "a.mpg", "mpeg2video", "mp2", frames=200)))) == 200
    )


def test_files_without_frames(tmp_path):
    with av.open(str(tmp_path / "sound.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
    (tmp_path / "empty.mp4").touch()
    for name, message in (
        ("sound.mkv", "no video stream"),
        ("empty.mp4", "cannot be read"),
        ("absent.mp4", "No such file"),
    ):
        with pytest.raises(InputError, match=message):
            list(read_frames(tmp_path / name))


@pytest.mark.parametrize(("name", "count"), [("book.mkv", 109), ("walk.mkv", 89)])
def test_real_clips_that_state_no_frame_count(name, count, shared):
    assert sum(1 for _ in read_frames(shared / "video" / name)) == count


def test_odd_sizes(tmp_path):
    image = blobs(0, (97, 81))
    (frame,) = read_frames(write_video(tmp_path / "a.mkv", [image], pixels="yuv444p"))
    assert difference(frame.image, image).mean() < 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
def test_a_clip_from_far_into_a_file_has_the_very_frames(name, tmp_path):
    images = [blobs(seed, (32, 32)) for seed in range(300)]
    path = write_video(tmp_path / name, images, options={"bf": "3", "g": "40", "sc_threshold": "0"})
    frames, index = list(read_frames(path)), Index(path)
    assert index.count == len(frames) == 300
    for start in (0, 99, 120, 157, 239, 295):
        got, wanted = index.read(start, 4, 2, lambda frame: frame), frames[start : start + 8 : 2]
        assert [(each.time, each.image) for each in got] == [
            (pytest.approx(each.time), each.image) for each in wanted
        ]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("flip", ["none", "horizontal", "vertical"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_all_eight_display_matrices(degrees, flip, name, tmp_path):
    """PyAV documents its matrix as a turn anticlockwise, and then the flips."""
    matrix = degrees, flip == "horizontal", flip == "vertical"
    (frame,) = read_frames(write_clip(tmp_path / name, IMAGES[:1], "mpeg4", matrix=matrix))
    turned = IMAGES[0].rotate(degrees, expand=True)
    shown = {"none": turned, "horizontal": ImageOps.mirror(turned), "vertical": ImageOps.flip(turned)}[flip]
    assert difference(frame.image, shown).mean() < 5


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.asf", "libx264")])
def test_b_frames_in_a_container_that_stamps_them_as_stored(name, codec, tmp_path):
    images = [blobs(0, (32, 32)).rotate(3 * index) for index in range(120)]
    path = write_clip(tmp_path / name, images, codec, options={"bf": "3", "b_strategy": "0", "g": "24"})
    frames = list(read_frames(path))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(120) / 25)
    assert Index(path).read(105, 8, 1, lambda frame: frame.image) == [each.image for each in frames[105:113]]


def test_recordings_that_were_joined_have_rising_times(tmp_path):
    path = write_clip(tmp_path / "a.ts", IMAGES * 4, "libx264")
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read_frames(path, report=None)] == pytest.approx(np.arange(32) / 25)


def moving(path, codec):
    images = [IMAGES[0].resize((48, 48)).rotate(index) for index in range(200)]
    return write_clip(path, images, codec, options={"g": "20", "bf": "0", "preset": "ultrafast"})


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.flv", "libx264"),
        ("a.avi", "mjpeg"),
        ("a.mxf", "mpeg2video"),
    ],
)
def test_one_damaged_packet_costs_one_frame(name, codec, tmp_path):
    path = moving(tmp_path / name, codec)
    whole = list(read_frames(path))
    with av.open(str(path)) as container:
        packet = next(islice(container.demux(), 23, None))
    content, at = path.read_bytes(), path.read_bytes().index(bytes(packet), packet.pos)
    path.write_bytes(content[:at] + b"\xff" * packet.size + content[at + packet.size :])
    with pytest.warns(VitexportWarning, match="left out 1 frame that"):
        frames = list(read_frames(path))
    assert [frame.time for frame in frames] == [frame.time for frame in whole[:23] + whole[24:]]
    assert frames[-1].image == whole[-1].image
    with pytest.warns(VitexportWarning, match="left out 1 frame that"):
        assert len(Index(path).read(20, 8, 1, id)) == 8


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv"])
def test_a_stretch_of_zeros_costs_the_frames_that_are_counted(name, tmp_path):
    content = bytearray((path := moving(tmp_path / name, "libx264")).read_bytes())
    at = len(content) // 2
    content[at : at + 1880] = bytes(1880)
    path.write_bytes(content)
    with pytest.warns(VitexportWarning) as notes:
        count = len(list(read_frames(path)))
    assert 170 < count < 200 and f"left out {200 - count} frame" in str(notes[0].message)


def with_a_pause(path, codec="libx264", **muxer_options):
    """100 frames, and 10 s between their halves."""
    small = IMAGES[0].resize((48, 48))
    with av.open(str(path), "w", options=muxer_options) as container:
        stream = container.add_stream(codec, rate=25, options={"g": "10", "bf": "0"}, width=48, height=48)
        for index in range(100):
            frame = av.VideoFrame.from_image(small.rotate(3 * index))
            frame.pts, frame.time_base = index + 250 * (index >= 50), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def overwrite(path, at, content):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(content)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.ts", "libx264"),
        ("a.m2ts", "libx264"),
        ("a.flv", "libx264"),
        ("a.vob", "mpeg2video"),
        ("a.wmv", "wmv2"),
    ],
)
def test_a_pause_is_not_damage(name, codec, tmp_path):
    times = [frame.time for frame in read_frames(with_a_pause(tmp_path / name, codec))]
    assert len(times) == 100 and times[-1] > 13


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.ts", "libx264")])
def test_a_damaged_header_is_read_past_and_counted_without_the_pause(name, codec, tmp_path):
    path = with_a_pause(tmp_path / name, codec, cluster_time_limit="350")
    with av.open(str(path)) as container:
        packet = next(islice(container.demux(), 19, None))
    overwrite(path, packet.pos, b"\xcd" * 12)
    with pytest.warns(VitexportWarning) as notes:
        times = [frame.time for frame in read_frames(path)]
    assert 90 <= len(times) < 100 and times[-1] == pytest.approx(349 / 25)
    assert len(notes) == 1 and f"left out {100 - len(times)} frame" in str(notes[0].message)


@pytest.mark.parametrize(
    ("name", "options"), [("a.flv", {}), ("a.mp4", FRAGMENTS), ("a.mp4", {"movflags": "frag_keyframe"})]
)
def test_a_damaged_header_that_ends_the_reading_is_reported(name, options, tmp_path):
    path = with_a_pause(tmp_path / name, **options)
    with av.open(str(path)) as container:
        at = next(islice(container.demux(), 20, None)).pos
    overwrite(path, path.read_bytes().rindex(b"moof", 0, at) - 4 if options else at, b"\xcd" * 16)
    losses = []
    assert len(list(read_frames(path, report=losses.append))) == 20
    assert "breaks off after 20 frames" in losses[-1]


@pytest.mark.parametrize(
    "options", [FRAGMENTS, {"movflags": "frag_every_frame+empty_moov"}, {"movflags": "dash+global_sidx"}]
)
def test_the_index_after_whole_fragments_is_no_damage(options, tmp_path):
    assert len(list(read_frames(with_a_pause(tmp_path / "a.mp4", **options)))) == 100


@pytest.mark.parametrize("into", [0, 20], ids=["its type", "inside it"])
def test_a_damaged_fragment_is_counted_without_the_pause(into, tmp_path):
    content = (path := with_a_pause(tmp_path / "a.mp4", **FRAGMENTS)).read_bytes()
    overwrite(path, content.index(b"moof", content.index(b"moof") + 4) + into, b"\xcd" * 16)
    losses = []
    assert len(list(read_frames(path, report=losses.append))) == 90
    assert "left out 10 frames" in losses[0] and not Index(path).is_intact


def test_a_fragment_with_damaged_sizes_ends_the_reading_and_is_reported(tmp_path):
    content = (path := with_a_pause(tmp_path / "a.mp4", **FRAGMENTS)).read_bytes()
    overwrite(path, content.index(b"moof", content.index(b"moof") + 4) + 110, b"\xcd" * 16)
    losses = []
    assert len(list(read_frames(path, report=losses.append))) == 10
    assert "breaks off after 10 frames" in losses[-1]


def test_a_damaged_fragment_with_sound_is_reported_for_a_clip_too(tmp_path):
    content = (path := write_with_sound(tmp_path / "a.mp4", **FRAGMENTS)).read_bytes()
    overwrite(path, content.index(b"moof", content.index(b"moof") + 4), b"\xcd" * 4)
    losses = []
    assert len(list(read_frames(path, report=losses.append))) == Index(path, report=losses.append).count == 80
    assert "left out 20 frames" in losses[0] and "some of its frames are missing" in losses[1]


@pytest.mark.parametrize("padded", [[1], range(10)], ids=["once", "at each fragment and so at the pause"])
def test_padding_between_whole_fragments_is_no_damage(padded, tmp_path):
    flags = "frag_keyframe+empty_moov+default_base_moof+skip_trailer"
    content = (path := with_a_pause(tmp_path / "a.mp4", movflags=flags)).read_bytes()
    starts = [found.start() - 4 for found in re.finditer(b"moof", content)]
    for at in sorted((starts[each] for each in padded), reverse=True):
        content = content[:at] + (5000).to_bytes(4, "big") + b"free".ljust(4996, b"\0") + content[at:]
    path.write_bytes(content)
    assert len(list(read_frames(path))) == 100 and Index(path).is_intact
