import io
import re

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image, ImageDraw

from tests.support.domains import NARROW, NO_EVIDENCE, write_domain
from tests.support.drawing import blobs
from vitexport import InputError
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.data.calibration import built_in_photos, calibration_data
from vitexport.data.fingerprints import Seen, fingerprint
from vitexport.media.images import read_image

PHOTOS = [read_image(path).resize((320, 240)) for path in built_in_photos()]
RECIPE = Preprocessing(size=(64, 64), short_side=64, interpolation="bilinear", mean=(0, 0, 0), std=(1, 1, 1))


@settings(max_examples=40)
@given(st.integers(0, 11), st.sampled_from([1, 1.5, 2, 4]), st.integers(60, 100))
def test_an_image_is_known_again_resized_and_recompressed_and_no_other_is(place, scale, quality):
    PHOTOS[place].resize((int(320 * scale), int(240 * scale))).save(
        saved := io.BytesIO(), "jpeg", quality=quality
    )
    copy = fingerprint([Image.open(saved)])
    assert [each for each, photo in enumerate(PHOTOS) if copy in Seen([fingerprint([photo])])] == [place]


def test_a_small_thing_that_moves_before_a_fixed_camera_makes_another_image():
    seen = Seen()
    for left in range(0, 300, 30):
        ImageDraw.Draw(frame := blobs(0, (320, 240))).rectangle((left, 100, left + 20, 140), "white")
        assert seen.add(fingerprint([frame]))


def test_fingerprints_are_those_that_bundles_hold():
    ramp = Image.fromarray(np.arange(768).reshape(16, 16, 3).astype(np.uint8))
    held = "f3a25aa93aa2fbbad5cc07c6134909d0e2cbdaca33cb3944565198cab448054f72cb66cfd2ce1244"
    assert held[:16] == fingerprint([ramp])[:16] and held in Seen([fingerprint([ramp])])


@pytest.mark.parametrize(
    "name", [name for name, (_, words) in NO_EVIDENCE.items() if re.search("flat|copies", words)]
)
def test_flat_images_and_copies_are_refused(name, tmp_path):
    make, words = NO_EVIDENCE[name]
    with pytest.raises(InputError, match=f"no evidence.*{words}"):
        calibration_data(write_domain(tmp_path / "set", PHOTOS, make), RECIPE)


@pytest.mark.parametrize("name", ["night", "X-ray", "fog"])
def test_faint_images_with_content_are_kept(name, tmp_path):
    scenes = [PHOTOS[place] for place in (0, 2, 3, 5, 10, 11)]  # A texture this faint is flat.
    data = calibration_data(write_domain(tmp_path / "set", scenes, NARROW[name]), RECIPE)
    assert len(data.calibration.paths) == 6


def test_clips_that_share_their_middle_frame_differ():
    assert fingerprint(PHOTOS[:3]) not in Seen([fingerprint(PHOTOS[2::-1])])


def test_a_fixed_cameras_frames_all_calibrate_but_are_one_piece_of_evidence(tmp_path):
    folder = write_domain(tmp_path / "set", PHOTOS, NO_EVIDENCE["one photo with sensor noise"][0])
    data = calibration_data(folder, RECIPE)
    assert (len(data.fingerprints), data.are_nearly_the_same, data.different_held_out) == (12, True, 0)
