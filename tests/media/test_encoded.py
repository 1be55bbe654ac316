"""Files in memory: the same pixels as from disk, and nothing else is ever opened."""

import io
import random
from contextlib import suppress

import av
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import vitexport
from tests.support.client import encoded
from tests.support.drawing import blobs, write_clip, write_video
from vitexport import InputError
from vitexport.media.kinds import Encoded
from vitexport.media.sources import Reader, read_clip
from vitexport.media.transforms import make_preprocessing

IMAGE = blobs(0, (40, 24))
RGB = make_preprocessing((16, 16), None, "bilinear", (0.5,) * 3, (0.5,) * 3)
BANDS = make_preprocessing((16, 16), None, "bilinear", (0.5,) * 5, (0.5,) * 5)
CLIPS = RGB.model_copy(update={"frames": 4})
DEEP = np.random.default_rng(0).integers(0, 65536, (24, 40, 5), np.uint16)


def by_ffmpeg(codec, pixels):
    context = av.CodecContext.create(codec, "w")
    context.width, context.height, context.pix_fmt = 40, 24, pixels
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(DEEP[..., :3]), "rgb48le")
    return b"".join(map(bytes, context.encode(frame) + context.encode()))


def written(write, *arguments, **options):
    write(content := io.BytesIO(), *arguments, **options)
    return content.getvalue()


def turned():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    return encoded(IMAGE, "jpeg", exif=exif)


FILES = {
    **{
        f"a.{kind}": (RGB, encoded(IMAGE, kind))
        for kind in ("png", "webp", "tiff", "bmp", "gif", "ico", "ppm")
    },
    "turned.jpg": (RGB, turned()),
    "deep.png": (RGB, by_ffmpeg("png", "rgb48be")),
    "a.dpx": (RGB, by_ffmpeg("dpx", "rgb24")),
    "a.npy": (BANDS, written(np.save, DEEP)),
    "bands.tif": (BANDS, written(tifffile.imwrite, DEEP, photometric="minisblack", planarconfig="contig")),
}


def read(preprocessing, file):
    return Reader([preprocessing]).frame(file).read()


def damage(content, count):
    chance = random.Random(0)
    for _ in range(count):
        changed = bytearray(content[: chance.choice([None, chance.randrange(len(content))])])
        for _ in range(3 * bool(changed)):
            changed[chance.randrange(min(len(changed), chance.choice([64, 256, 9999])))] = chance.randrange(
                256
            )
        yield bytes(changed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_an_image_is_the_same_as_on_disk_and_damage_is_an_input_error(name, tmp_path):
    preprocessing, content = FILES[name]
    (tmp_path / name).write_bytes(content)
    on_disk, in_memory = (read(preprocessing, each) for each in (tmp_path / name, Encoded(content)))
    assert (in_memory.size, in_memory.tobytes()) == (on_disk.size, on_disk.tobytes())
    for damaged in damage(content, 25):
        with suppress(InputError):
            assert np.prod(read(preprocessing, Encoded(damaged, max_pixels=10**5)).size) <= 10**5


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_video_is_the_same_as_on_disk_and_damage_is_an_input_error(name, tmp_path):
    path = write_clip(tmp_path / name, [blobs(seed, (48, 32)) for seed in range(9)], "libx264")
    on_disk, in_memory = (read_clip(each, CLIPS) for each in (path, Encoded(path.read_bytes())))
    assert np.array_equal(in_memory, on_disk) and len({each.tobytes() for each in in_memory}) == 4
    with pytest.raises(InputError, match="more than 1,000 pixels"):
        read_clip(Encoded(path.read_bytes(), max_pixels=1000), CLIPS)
    with pytest.raises(InputError, match="is a video, where one image is needed"):
        read(RGB, Encoded(path.read_bytes()))
    for damaged in damage(path.read_bytes(), 15):
        with suppress(InputError):
            assert len(read_clip(Encoded(damaged, max_pixels=10**5), CLIPS)) == 4


def test_a_playlist_in_memory_opens_nothing(mirror, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mirror.files["a.ts"] = write_video(tmp_path / "a.ts", [IMAGE] * 6).read_bytes()
    concat = "ffconcat version 1.0\nfile {}\n"
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    (tmp_path / "list").write_text(concat.format("a.ts"))
    assert len(read_clip(tmp_path / "list", CLIPS)) == 4, "on disk it is followed"
    for name in ("a.ts", tmp_path / "a.ts", f"{mirror.url}/a.ts"):
        for text in (concat, hls):
            with pytest.raises(InputError):
                read_clip(Encoded(text.format(name).encode(), "list.m3u8"), CLIPS)
    assert mirror.requests == []


def test_predict_takes_bytes_and_open_files(vit_bundle, tmp_path):
    model, content = vitexport.load(vit_bundle), encoded(blobs(0, (900, 700)), "jpeg")
    (path := tmp_path / "a.jpg").write_bytes(content)
    wanted = model.predict(path)
    with path.open("rb") as file, path.open() as text:
        assert model.predict(file) == model.predict(file) == wanted
        with pytest.raises(InputError, match="binary mode"):
            model.predict(text)
    with pytest.raises(InputError, match="is closed"):
        model.predict(file)
    forms = [content, bytearray(content), memoryview(content), io.BytesIO(content)]
    assert [(each.source, each.top) for each in model.predict(forms)] == [(None, wanted.top)] * 4
    assert np.array_equal(model.preprocess(content), model.preprocess(path))
