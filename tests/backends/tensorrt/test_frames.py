"""The engines that preprocess a decoder's frames, and shorten the model's outputs."""

import shutil
from itertools import product

import av
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import vitexport
from tests.support import dense, scenes, tiny
from tests.support.drawing import blobs, write_video
from tests.support.fakes import parsing
from vitexport import GateError, InputError, VitexportWarning
from vitexport.backends.tensorrt.frame_graphs import FrameGraphs
from vitexport.bundle import Preprocessing, editing
from vitexport.media import frames as decoding
from vitexport.media.changes import as_planes, grey_levels
from vitexport.media.frames import EXACT, VideoFrame

GEOMETRIES = [
    {"short_side": 36},
    {"short_side": 28},
    {"cover": (40, 60), "crop_rounding": "down"},
    {"squash": (50, 50), "interpolation": "lanczos"},
    {"interpolation": "nearest"},
    {"letterbox": "centre", "padding": "grey", "antialias": "none"},
    {"letterbox": "corner", "padding": "mean"},
    {"margin": "square", "antialias": "gaussian", "interpolation": "bilinear"},
    {"margin": "mirror", "antialias": "none", "align_corners": True},
    {"short_side": 36, "normalise_in_graph": True},
]


@pytest.mark.parametrize(("seed", "geometry"), list(enumerate(GEOMETRIES)))
def test_the_input_is_within_two_grey_levels_of_the_exact_paths(seed, geometry, segmenter):
    usual = {
        "size": (32, 48),
        "short_side": None,
        "interpolation": "bicubic",
        "mean": (0.4, 0.5, 0.6),
        "std": (0.2, 0.3, 0.4),
    }
    steps, random = Preprocessing(**usual | geometry), np.random.default_rng(seed)
    height, width = 2 * random.integers(12, 120, 2)
    graphs = FrameGraphs(segmenter.manifest.model_copy(update={"preprocessing": steps}), (height, width))
    onnx.checker.check_model(content := graphs.onnx(graphs.before), full_check=True)
    assert parsing.parse(content, "", "10.3")[1] == []
    session = onnxruntime.InferenceSession(content)
    for kind, colorspace, color_range in product(["yuv420p", "yuvj420p", "nv12"], [1, 2, 9], [0, 2]):
        # Blocks of any colour, of which most lie outside RGB and are clipped.
        stored = random.integers(0, 256, (height * 3 // 2, width // 2), np.uint8).repeat(2, axis=1)
        decoded = av.VideoFrame.from_ndarray(stored, format=kind)
        decoded.colorspace, decoded.color_range = colorspace, color_range
        frame = VideoFrame(decoded)
        feeds = {it.name: each[None] for it, each in zip(graphs.before.inputs, frame.as_nv12(), strict=True)}
        difference = session.run(None, feeds)[0][0].astype(np.float32) - frame.pixels(steps, EXACT)
        assert np.abs(as_planes(difference, steps) * grey_levels(steps)).max() <= 2.01


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(
        tmp_path_factory.mktemp("frames") / "clip.mp4", [blobs(seed, (128, 96)) for seed in range(6)]
    )


@pytest.fixture
def build(fake_gpu, tmp_path):
    def built(bundle, frame="128x96", **options):
        return vitexport.build_engine(
            shutil.copytree(bundle, tmp_path / "copy"), precision="fp32", frame=frame, **options
        )

    return built


@pytest.fixture
def downloads(fake_gpu):
    """The sizes in bytes of all that is copied from the GPU."""
    return fake_gpu.downloads


def both_ways(bundle, clip, downloads, monkeypatch, **options):
    with vitexport.load(bundle) as model:
        exact = list(model.stream(clip, decode="exact", **options))
        list(model.stream(clip, **options))  # It loads the engines.
        downloads.clear()
        with monkeypatch.context() as patch:
            patch.setattr(decoding, "preprocess", None)
            return list(model.stream(clip, **options)), exact


def test_a_segmenter_copies_back_only_its_mask(segmenter, build, clip, downloads, monkeypatch, fake_gpu, cli):
    engine = build(segmenter)
    assert list(engine.checks)[1:] == [
        "engines/fp16-frame-128x96.engine",
        "engines/fp16-results-128x96.engine",
    ]
    assert "grey levels (at most 2)" in engine.checks["engines/fp16-frame-128x96.engine"].basis
    for ours, exact in zip(*both_ways(engine.bundle, clip, downloads, monkeypatch), strict=True):
        assert (ours.mask == exact.mask).mean() > 0.98 and len(ours.classes) > 1
    assert downloads == {96 * 128, 4}
    assert "--frame 128x96" in (shown := cli("info", engine.bundle.path).out) and "results-128x96" in shown
    fake_gpu.assert_clean()


class Crowded(dense.Detector):
    """It has 408 queries."""

    def forward(self, images):
        found = super().forward(images)
        offsets = torch.linspace(0, 60, 17).repeat_interleave(24)[:, None] * torch.tensor([0, 0, 0, 1])
        return {
            "pred_logits": found["pred_logits"].repeat(1, 17, 1) + offsets,
            "pred_boxes": found["pred_boxes"].repeat(1, 17, 1),
        }


def test_a_detector_copies_back_its_best_queries_or_all_if_more_pass(
    dense_bundle, build, clip, downloads, monkeypatch
):
    bundle = build(dense_bundle("crowded", Crowded, batch="1:2", **dense.AS_DETR)).bundle
    found, exact = both_ways(bundle, clip, downloads, monkeypatch, threshold=0.5)
    assert downloads == {2 * 300 * 16, 2 * 4} and sum(len(each.boxes) for each in exact) > 10
    for ours, theirs in zip(found, exact, strict=True):
        count = min(len(ours.boxes), len(theirs.boxes))
        assert abs(len(ours.boxes) - len(theirs.boxes)) <= 3
        assert ours.detections.scores[:count] == pytest.approx(theirs.detections.scores[:count], abs=0.03)
    assert {len(each.boxes) for each in both_ways(bundle, clip, downloads, monkeypatch, threshold=0)[0]} == {
        408
    }


def test_clips_are_joined_on_the_gpu(exported_once, build, tmp_path, downloads, monkeypatch):
    bundle = build(exported_once("vivit", tiny.VIVITS["encoder"], random_weights=True)).bundle
    clip = scenes.write(tmp_path / "clip.mp4", scenes.crossing())
    found, exact = both_ways(bundle, clip, downloads, monkeypatch)
    assert downloads == {400 * 4}
    assert [it.top[0].score for it in found] == pytest.approx([it.top[0].score for it in exact], rel=0.02)


def test_a_nan_behind_a_mask_still_shows(segmenter, build, clip, fake_gpu):
    with vitexport.load(build(segmenter).bundle) as model, pytest.raises(GateError, match="gave NaN"):
        fake_gpu.spoil = lambda values: values * np.nan if values.shape[1:] == (4, 4, 6) else values
        list(model.stream(clip))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 32, 48), r"within [3-9].* grey levels \(at most 2\)"), ((96, 128), "12 of its shortened")],
)
def test_a_wrong_engine_is_not_kept(shape, message, segmenter, build, fake_gpu, tmp_path):
    step = {3: np.float32(0.055), 2: np.uint8(1)}[len(shape)]
    fake_gpu.spoil = lambda values: (
        (values + step) % 4
        if values.shape[1:] == shape == (96, 128)
        else values + step
        if values.shape[1:] == shape
        else values
    )
    with pytest.raises(GateError, match=message):
        build(segmenter)
    assert not list((tmp_path / "copy").glob("engines/*.engine"))


def test_other_frames_and_stale_engines_go_to_the_cpu_with_a_note(segmenter, build, clip):
    bundle = build(segmenter, ["64x48", (128, 96)]).bundle
    other = write_video(clip.with_name("other.mp4"), [blobs(0)])
    with (
        vitexport.load(bundle) as model,
        pytest.warns(VitexportWarning, match="no engine for frames of 96x80"),
    ):
        assert next(model.stream(other)).mask.shape == (80, 96)
    with editing(bundle) as draft:
        draft.update(
            preprocessing=draft.manifest.preprocessing.model_copy(update={"interpolation": "nearest"})
        )
        draft.commit()
    with vitexport.load(bundle) as model, pytest.warns(VitexportWarning, match="built from another export"):
        assert next(model.stream(clip)).mask.shape == (96, 128)


@pytest.mark.parametrize("frame", ["1080", 1080, "1921x1080", "8000x4000", "wide", "0x0"])
def test_a_bad_size_is_refused(frame, segmenter):
    with pytest.raises(InputError, match="1920x1080"):
        vitexport.build_engine(segmenter, frame=frame)


def test_a_model_with_prompts_is_refused(sam_bundle):
    with pytest.raises(InputError, match="no point or box"):
        vitexport.build_engine(sam_bundle, frame="1920x1080")
