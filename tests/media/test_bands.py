"""Inputs of 1 to 16 channels, from grey images, TIFFs and .npy files."""

from functools import partial

import numpy as np
import pytest
import tifffile
import timm
import torch

import vitexport
from tests.support import dense, tiny
from tests.support.drawing import blobs, write_video
from tests.support.loading import opened
from vitexport import InputError
from vitexport.media.sources import read_sample
from vitexport.media.transforms import HALF, Overrides, make_preprocessing, with_channels

VALUES = np.random.default_rng(0).integers(0, 65536, (5, 8, 12)).astype(np.uint16)
LAST = np.moveaxis(VALUES, 0, -1)


def recipe_of(channels, mean=None, std=None):
    preprocessing = with_channels(make_preprocessing((8, 12), None, "bilinear", HALF, HALF), channels)
    return Overrides.parse(mean, std, None, None, channels=channels).apply(preprocessing)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("first.npy", lambda path: np.save(path, VALUES)),
        ("last.npy", lambda path: np.save(path, np.asfortranarray(LAST))),
        ("floats.npy", lambda path: np.save(path, (VALUES / 65535).astype(">f8"))),
        ("pages.tif", lambda path: tifffile.imwrite(path, VALUES, photometric="minisblack")),
        (
            "planes.tif",
            lambda path: tifffile.imwrite(path, VALUES, planarconfig="separate", photometric="minisblack"),
        ),
        (
            "lzw.TIFF",
            lambda path: tifffile.imwrite(
                path, LAST, planarconfig="contig", photometric="minisblack", compression="lzw"
            ),
        ),
    ],
)
def test_every_layout_gives_the_same_sample(name, write, tmp_path):
    write(tmp_path / name)
    np.testing.assert_allclose(read_sample(tmp_path / name, recipe_of(5)), VALUES / 65535 * 2 - 1, atol=1e-6)


def test_a_mean_and_std_in_the_files_own_units(tmp_path):
    np.save(tmp_path / "a.npy", values := np.where(VALUES < 900, np.nan, VALUES))
    with pytest.warns(match="NaN"):
        sample = read_sample(tmp_path / "a.npy", recipe_of(5, "1,2,3,4,5000", 600))
    wanted = (values - np.array([1, 2, 3, 4, 5000])[:, None, None]) / 600
    np.testing.assert_allclose(sample, np.nan_to_num(wanted), rtol=1e-5, atol=1e-5)


def test_a_grey_model_takes_any_image(tmp_path):
    (image := blobs(1, (12, 8))).save(tmp_path / "colour.png")
    image.convert("L").save(tmp_path / "grey.png")
    np.save(tmp_path / "grey.npy", grey := np.asarray(image.convert("L")))
    for file in tmp_path.iterdir():
        np.testing.assert_allclose(read_sample(file, recipe_of(1)), grey[None] / 255 * 2 - 1, atol=1e-6)


@pytest.mark.parametrize(
    ("array", "says"),
    [
        (VALUES[:4], r"shape \(4, 8, 12\), and the model takes 5 channels"),
        (VALUES[..., :5], "may be first or last"),
        (VALUES.astype(np.int64), "does not say what its range is"),
        (VALUES.astype(np.float32), "floats far above 1"),
        (VALUES >> 4, "`bit_depth=12`"),
        (VALUES.astype(complex), "real numbers"),
        (np.array([{}]), "cannot be read"),
    ],
)
def test_what_is_no_such_image_is_named(array, says, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=says):
        read_sample(tmp_path / "a.npy", recipe_of(5))


def test_the_channels_are_read_from_the_model():
    models = (
        dense.Mapper(2, 7),
        tiny.transformers_model("ViTModel", num_channels=2),
        timm.create_model("test_vit", in_chans=1),
    )
    found = [opened(each, task="raw", size=dense.SIZE).preprocessing.channels for each in models]
    assert found == [7, 2, 1]
    with pytest.raises(InputError, match="from 1 to 16"):
        opened(models[0], channels=17)
    with pytest.raises(InputError, match="has 3 numbers, for 5 channels"):
        recipe_of(5, HALF)


def test_bands_go_the_whole_way(dense_bundle, tmp_path):
    for seed in range(10):
        bands = np.dstack([blobs(seed, (48, 32)), blobs(99 + seed, (48, 32))])[..., :5]
        np.save(tmp_path / f"{seed}.npy", values := bands.astype(np.uint16) * 10)
    options = {"channels": 5, "mean": 1200, "std": 600, "int8": True, "calib": tmp_path, "min_agreement": 0.8}
    bundle = dense_bundle("bands", partial(dense.Mapper, 3, 5), task="segment", **options)
    model = vitexport.load(bundle)
    sample = torch.tensor((np.moveaxis(values, -1, 0) - 1200.0) / 600).float()[None]
    wanted = torch.nn.functional.interpolate(dense.Mapper(3, 5)(sample), dense.SIZE, mode="bilinear")[
        0
    ].argmax(0)
    for source in (values, tmp_path / "9.npy"):
        np.testing.assert_array_equal(model.predict(source).mask, wanted)
    assert vitexport.check(bundle, data=tmp_path).passed and bundle.manifest.format_version == 4
    assert (
        len(list(model.stream(tmp_path, annotate=tmp_path / "drawn")))
        == len(list(tmp_path.glob("drawn/*")))
        == 10
    )
    with pytest.raises(InputError, match="takes 5 channels"):
        model.predict(blobs(1))
    (refused,) = model.stream(write_video(tmp_path / "a.mp4", [blobs(1)] * 3))
    assert "a.mp4 is read as 8-bit RGB" in refused.error
    with pytest.raises(InputError, match="grey or RGB"):
        vitexport.pack(bundle, "deepstream", output=tmp_path)
