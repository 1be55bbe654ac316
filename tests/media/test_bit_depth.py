import struct
from contextlib import suppress

import av
import numpy as np
import pytest
from PIL import Image

import vitexport
from tests.support import tiny
from tests.support.drawing import blobs, difference, write_png
from vitexport import InputError
from vitexport.data.calibration import Inputs
from vitexport.media.images import read_image, to_rgb
from vitexport.media.sources import read_sample
from vitexport.media.transforms import Overrides

COLOUR = np.asarray(blobs(0))
GREY = np.asarray(blobs(0).convert("L"))
pytestmark = pytest.mark.filterwarnings("error:An? .*image:vitexport.VitexportWarning")


def deep(pixels, bits):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def assert_shows(image, pixels):
    assert difference(image, Image.fromarray(pixels).convert("RGB")).max() <= 1


def write_tiff(path, values, bits=16, more=()):
    """With that many bits to a sample, packed."""
    if bits == 16:
        data = values.astype("<u2").tobytes()
    else:
        data = np.packbits(values[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    (height, width), channels = values.shape[:2], values[0, 0].size
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: 1 + (channels > 1), 273: 8, 277: channels}
    tags |= {278: height, 279: len(data), **dict(more)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
    start = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    path.write_bytes(start + data + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


def write_pnm(path, values, white=65535):
    header = f"P{values.ndim + 3}\n{values.shape[1]} {values.shape[0]} {white}\n"
    path.write_bytes(header.encode() + values.astype(">u2").tobytes())
    return path


def write_ffv1(path, values, frames=1):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=96, height=80, pix_fmt="gray16le")
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(values, format="gray16le")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_the_depth_that_a_file_states_is_used(bits, pixels, tmp_path):
    values, white = deep(pixels, bits), 2**bits - 1
    for path in (
        write_tiff(tmp_path / "maximum.tif", values, more={281: white}),
        write_tiff(tmp_path / "packed.tif", values, bits),
        write_pnm(tmp_path / "a.pnm", values, white),
    ):
        assert_shows(read_image(path), pixels)
        assert_shows(read_image(path, bit_depth=16), pixels)


@pytest.mark.parametrize("write", [write_png, write_tiff, write_pnm])
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 12, 14])
def test_a_depth_that_is_not_stated_is_refused_with_its_option(bits, pixels, write, tmp_path):
    path = write(tmp_path / "image", deep(pixels, bits))
    with pytest.raises(InputError, match=f"`bit_depth={bits}`.*only dark, with `bit_depth=16`"):
        read_image(path)
    assert_shows(read_image(path, bits), pixels)
    assert np.asarray(read_image(path, 16)).max() <= 256 >> 16 - bits
    with Image.open(path) as opened:
        assert_shows(to_rgb(opened, bit_depth=bits), pixels)


def test_a_full_range_is_not_clipped_to_the_bundles_depth(tmp_path):
    path = write_png(tmp_path / "a.png", deep(COLOUR, 16))
    assert_shows(read_image(path), COLOUR)
    with pytest.raises(InputError, match=r"white is 4,095.*`bit_depth=16`"):
        read_image(path, 12)


@pytest.mark.parametrize("write", [write_png, write_tiff, write_pnm])
def test_a_deep_image_that_is_cut_off_is_refused(write, tmp_path):
    content = write(path := tmp_path / "image", deep(COLOUR, 16)).read_bytes()
    path.write_bytes(content[: len(content) * 9 // 10])
    with pytest.raises(InputError, match="cannot be read"):
        read_image(path)


@pytest.mark.parametrize("seed", range(8))
def test_a_dark_image_is_never_brightened(seed):
    """Whatever its brightness, it is on its bundle's one scale, or is refused."""
    chance = np.random.default_rng(seed)
    for dtype, bit_depth, white in (
        ("u2", None, 65535),
        ("u2", 12, 4095),
        ("f4", None, 1),
        ("f4", 8, 255),
        ("f4", 12, 4095),
    ):
        assert_shows(to_rgb(Image.fromarray((GREY / 255 * white).astype(dtype)), bit_depth=bit_depth), GREY)
        dimmed = GREY * 2 ** chance.uniform(-12, 0)
        with suppress(InputError):
            shown = to_rgb(Image.fromarray((dimmed / 255 * white).astype(dtype)), bit_depth=bit_depth)
            assert_shows(shown, np.rint(dimmed).astype(np.uint8))


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_deep_images_keep_their_orientation(pixels, tmp_path):
    on_its_side = np.rot90(deep(pixels, 12))
    assert_shows(read_image(write_tiff(tmp_path / "a.tif", on_its_side, more={274: 6}), 12), pixels)


def test_deep_images_keep_their_transparency(tmp_path):
    alpha = np.broadcast_to(np.arange(96) < 48, (80, 96))
    for pixels in (COLOUR, GREY[..., None]):
        path = write_png(tmp_path / "a.png", np.dstack([deep(pixels, 12), alpha * 65535]))
        assert_shows(read_image(path, 12), np.where(alpha[..., None], pixels, 255).squeeze())


def test_floats_that_count_to_4095_are_not_clipped(tmp_path):
    Image.fromarray(deep(GREY, 12).astype(np.float32)).save(tmp_path / "a.tif")
    assert_shows(read_image(tmp_path / "a.tif", 12), GREY)


def test_the_bundles_depth_serves_calibration_checks_images_and_video(cli, tmp_path):
    outcome = cli("onnx", tiny.VIT.name, "--random-weights", "--bit-depth", 12, "-o", "deep")
    assert "12-bit images" in outcome.out
    path, clip = write_png(tmp_path / "a.png", deep(GREY, 12)), write_ffv1(tmp_path / "a.mkv", deep(GREY, 12))
    model, preprocessing = (
        vitexport.load("deep"),
        vitexport.bundle.reading.read_bundle("deep").manifest.preprocessing,
    )
    wanted = model.preprocess(GREY)
    calibrated = next(iter(Inputs([path], preprocessing)))[0]
    for sample in (
        model.preprocess(path),
        read_sample(path, preprocessing),
        read_sample(clip, preprocessing),
        calibrated,
    ):
        assert np.array_equal(sample, wanted)
    assert [each.top for each in model.stream(path, clip)] == [model.predict(GREY).top] * 2


def test_every_way_in_refuses_once_and_names_the_option(cli, vit_bundle, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    write_png(folder / "a.png", deep(GREY, 12))
    write_ffv1(folder / "b.mkv", deep(GREY, 12), frames=3)
    np.save(array := tmp_path / "c.npy", deep(COLOUR, 12))
    outcome = cli("predict", vit_bundle.path, folder, array)
    assert (outcome.code, outcome.out, outcome.err.count("--bit-depth 12")) == (2, "", 3)
    assert "--bit-depth 12" in cli("check", vit_bundle.path, "--data", folder).err


@pytest.mark.parametrize("bits", [0, 7, 33, 11.5, "12"])
def test_a_depth_out_of_range(bits):
    with pytest.raises(InputError, match="not from 8 to 32"):
        Overrides.parse(None, None, None, None, bits)


def test_a_hot_pixel_does_not_decide_the_range(tmp_path):
    pixels, floats, counts = GREY.copy(), GREY / np.float32(255), deep(GREY, 12)
    pixels[0, 0], counts[0, 0] = 255, 65535
    for hot in (1.02, 1000):
        floats[0, 0] = hot
        Image.fromarray(floats).save(tmp_path / "a.tif")
        assert_shows(read_image(tmp_path / "a.tif"), pixels)
    assert_shows(read_image(path := write_png(tmp_path / "a.png", counts), 12), pixels)
    with pytest.raises(InputError, match="`bit_depth=12`"):
        read_image(path)


def test_a_few_stars_on_black_do_decide_it(tmp_path):
    pixels = np.zeros_like(GREY)
    pixels[0, :8] = np.arange(8) * 30
    assert_shows(read_image(write_png(tmp_path / "a.png", deep(pixels, 16))), pixels)


@pytest.mark.parametrize(
    ("values", "bit_depth", "says"),
    [
        (GREY * 0.9, None, "`bit_depth=8`"),
        (GREY * 16.0, None, "`bit_depth=12`"),
        (GREY / 255, 12, "without `bit_depth`"),
        (GREY / 127.5 - 1, None, "black is 0"),
    ],
)
def test_floats_that_miss_the_range_are_refused(values, bit_depth, says, tmp_path):
    Image.fromarray(values.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=says):
        read_image(tmp_path / "a.tif", bit_depth)
