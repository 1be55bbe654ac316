"""RT-DETR's own kind of file: `orig_target_sizes` beside the image, and labels, boxes and scores out."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import vitexport
from tests.support import dense
from tests.support.drawing import blobs
from vitexport import InputError
from vitexport.bundle.reading import open_bundle
from vitexport.tasks import task_of
from vitexport.tasks.rows import joined
from vitexport.verify.checks import new_drift
from vitexport.verify.gates import judge_fp16, judge_fp32

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
IMAGE = blobs(3, (200, 70))


@pytest.fixture(scope="module")
def file(made_once):
    return made_once("rtdetr.onnx", dense.rt_detr_like().write)


@pytest.fixture(scope="module")
def ranked(made_once, file, photos):
    options = {"fp16": True, "int8": True, "calib": photos, "min_agreement": 0.9, **dense.AS_RT_DETR}
    return open_bundle(made_once("ranked", lambda folder: vitexport.export(file, output=folder, **options)))


def as_its_authors_run_it(file, image):
    pixels = np.asarray(image.resize(dense.SIZE[::-1], Image.BILINEAR), np.float32) / 255
    feeds = {"images": pixels.transpose(2, 0, 1)[None], "orig_target_sizes": np.array([image.size])}
    labels, boxes, scores = (each[0] for each in onnxruntime.InferenceSession(file).run(None, feeds))
    return np.column_stack([labels, scores, boxes])[scores > 0.5]


def table(prediction):
    return [(each.index, each.score, *each.box) for each in prediction.boxes]


def test_with_the_options_that_the_stop_names_it_gives_its_authors_boxes(file, cli):
    IMAGE.save("a.png")
    stop, options = cli("onnx", file, "-o", "b"), "--preprocessing unit --interpolation bilinear"
    assert (stop.code, options in stop.err) == (2, True)
    assert "up to 20 boxes of 4 classes" in cli("onnx", file, "-o", "b", *options.split()).out
    boxes = json.loads(cli("predict", "b", "a.png", "--json", "--decode", "exact").out)["boxes"]
    wanted = as_its_authors_run_it(file, IMAGE)
    assert len(wanted) > 2
    np.testing.assert_allclose([(it["index"], it["score"], *it["box"]) for it in boxes], wanted, atol=0.01)


def test_one_changed_setting_leaves_the_others_as_its_authors_have_them(file, tmp_path):
    steps = vitexport.export(file, mean=0.5, output=tmp_path / "b", **dense.AS_RT_DETR).manifest.preprocessing
    assert (steps.mean, steps.std, steps.interpolation) == ((0.5,) * 3, (1,) * 3, "bilinear")


def test_the_graph_keeps_its_tensors_names_and_types(ranked):
    (graph,), model = ranked.manifest.graphs, vitexport.load(ranked)
    assert [(each.name, each.dtype) for each in (*graph.inputs, *graph.outputs)] == [
        ("input", "float32"),
        ("orig_target_sizes", "int64"),
        ("labels", "int64"),
        ("boxes", "float32"),
        ("scores", "float32"),
    ]
    batch = np.stack([model.preprocess(IMAGE)] * 2)
    usual, own = model.run(batch), model.run({"input": batch, "orig_target_sizes": [[48, 32], [96, 96]]})
    assert own["labels"].dtype == np.int64
    np.testing.assert_allclose(own["boxes"], usual["boxes"] * [[[1] * 4], [[2, 3] * 2]], rtol=1e-5)
    for wrong, says in (
        ({"sizes": [[1, 1]]}, "takes input, orig_target_sizes"),
        ({"orig_target_sizes": [[1, 1]]}, "as orig"),
    ):
        with pytest.raises(InputError, match=says):
            model.run({"input": batch} | wrong)


def test_every_precision_is_gated(ranked, photos):
    report = vitexport.check(ranked, layers=True)
    assert [(each.precision, each.passed) for each in report.stages] == [
        (it, True) for it in ("fp32", "fp16", "int8")
    ]
    assert [each.precision for each in report.layers] == ["fp16", "int8"]


def test_the_gate_ignores_the_order_but_not_the_labels(ranked):
    wanted = ranked.references()[1]
    outputs = task_of(ranked.manifest).flat.split(wanted)

    def drift(**changed):
        found = new_drift(ranked.manifest)
        found.add(joined((outputs | changed).values()), wanted)
        return found

    assert judge_fp32(drift(**{name: each[:, ::-1] for name, each in outputs.items()})).passed
    for changed in (
        {"labels": (outputs["labels"] + 1) % 4},
        {"labels": -outputs["labels"] - 1},
        {"boxes": outputs["boxes"] + 2},
    ):
        assert not judge_fp16(drift(**changed)).passed


def test_an_engine_is_given_both_inputs_in_every_batch(file, fake_gpu, tmp_path):
    bundle = vitexport.export(file, batch="1:3", crop="letterbox", output=tmp_path / "b", **dense.AS_RT_DETR)
    assert vitexport.build_engine(bundle, precision="fp32").verified
    images = [blobs(seed, (50 + 20 * seed, 70)) for seed in range(11)]
    wanted = vitexport.load(bundle, backend="cpu").predict(images, threshold=0.4)
    for backend in ("tensorrt", "openvino"):
        with vitexport.load(bundle, backend=backend) as model:
            for ours, theirs in zip(model.predict(images, threshold=0.4), wanted, strict=True):
                np.testing.assert_allclose(table(ours), table(theirs), atol=0.02)
    fake_gpu.assert_clean()


def test_the_real_compiler_builds_it_without_a_warning(ranked, cli, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    outcome = cli("trt", shutil.copytree(ranked, tmp_path / "copy"), "--int8")
    assert (outcome.code, "in INT8" in outcome.out, "TensorRT:" in outcome.err) == (0, True, False)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (
            lambda run, x, sizes: run(x, sizes.flip(1)),
            "do not scale with orig_target_sizes as a width and a height",
        ),
        (lambda run, x, sizes: (run(x, sizes)[0] // 2, *run(x, sizes)[1:]), "does not say how to read them"),
    ],
)
def test_a_file_that_only_looks_like_it_is_refused(change, says, tmp_path):
    class Other(dense.Ranking):
        def forward(self, images, sizes):
            return change(super().forward, images, sizes)

    torch.manual_seed(0)
    file = Other(dense.Detector(), 20).write(tmp_path / "a.onnx")
    with pytest.raises(InputError, match=says):
        vitexport.export(file, output=tmp_path / "b", **dense.AS_RT_DETR)
