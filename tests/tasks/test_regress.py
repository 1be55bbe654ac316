"""A regression head gives its values, and every other head the scores of transformers' own pipeline."""

import json
import pickle
import shutil

import numpy as np
import pytest
import transformers

import vitexport
from tests.support import tiny
from tests.support.damage import int8
from tests.support.drawing import blobs, write_video
from tests.support.graphs import Function
from tests.support.loading import opened, opened_with_notes
from vitexport import InputError
from vitexport.bundle.writing import editing
from vitexport.media.preprocess import preprocess
from vitexport.stages import describing
from vitexport.tasks import drawing, task_of
from vitexport.tasks.prediction import Prediction

# At the model's size, since the pipeline resizes with torchvision, which rounds otherwise than Pillow.
IMAGE = blobs(5, (64, 64))


def saved(folder, names, **settings):
    model = tiny.transformers_model("ViTForImageClassification", id2label=dict(enumerate(names)), **settings)
    if settings.get("problem_type") == "regression":
        model.classifier.bias.data[0] = 36.05
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=64).save_pretrained(folder)
    return f"hf:{folder}"


def from_the_pipeline(folder):
    results = transformers.pipeline("image-classification", str(folder))(IMAGE)
    return {each["label"]: each["score"] for each in results}


@pytest.fixture(scope="module")
def regressor(made_once):
    def make(folder):
        source = saved(folder / "model", ["age", "height"], problem_type="regression")
        vitexport.export(source, output=folder / "bundle")
        IMAGE.save(folder / "face.png")

    return made_once("regressor", make)


def test_values_are_the_pipelines(regressor, cli):
    wanted, bundle, image = (
        from_the_pipeline(regressor / "model"),
        regressor / "bundle",
        regressor / "face.png",
    )
    model = vitexport.load(bundle)
    prediction = model.predict(IMAGE)
    assert dict(zip(model.labels, prediction.values, strict=True)) == pytest.approx(wanted, abs=1e-4)
    assert (prediction.top, prediction.values[0] > 30) == ([], True)
    assert pickle.loads(pickle.dumps(prediction)) == prediction, "as Ray sends it back"
    assert json.loads(cli("predict", bundle, image, "--json").out) == {
        "source": str(image),
        "values": prediction.values,
    }
    age, height = prediction.values
    assert cli("predict", bundle, image).out == f"{image}  age {age:.7g} | height {height:.7g}\n"
    assert cli("predict", bundle, image, "-o", "values.npy").code == 2


def test_values_are_drawn_on_a_video(regressor, monkeypatch, tmp_path):
    drawn = []
    monkeypatch.setattr(drawing, "captioned", lambda image, caption: drawn.append(caption) or image)
    write_video(tmp_path / "in.mp4", [IMAGE, blobs(6, (64, 64))])
    frames = list(
        vitexport.load(regressor / "bundle").stream(tmp_path / "in.mp4", annotate=tmp_path / "out.mp4")
    )
    assert [caption[0] for caption in drawn] == [f"age {each.values[0]:.7g}" for each in frames]


def test_its_lossy_files_are_judged_by_each_values_spread(regressor, photos, tmp_path):
    bundle = vitexport.quantize(shutil.copytree(regressor / "bundle", tmp_path / "copy"), calib=photos)
    (sound,) = vitexport.check(bundle, precision="int8").stages
    assert (sound.verdict, "outputs' spread" in sound.basis) == ("inconclusive", True)
    with editing(bundle) as draft:  # Beside an age of 36, the cosine hardly sees the height.
        int8(("classifier/*", 2, lambda bias: np.add(bias, [0, 0.1]))).do(draft, "int8-cpu.onnx")
        draft.commit()
    (spoilt,) = vitexport.check(bundle, precision="int8").stages
    assert (spoilt.verdict, spoilt.cosine > 0.9999) == ("fail", True)


def test_servers_get_the_tensor_and_no_classes(regressor, tmp_path):
    triton, deepstream = (
        vitexport.pack(regressor / "bundle", target, output=tmp_path / target)
        for target in ("triton", "deepstream")
    )
    assert "dims: [1, 2]" in triton.config.read_text()
    assert "network-type=100" in deepstream.config.read_text()
    assert list(tmp_path.rglob("labels.txt")) == []


@pytest.mark.parametrize(
    ("problem", "names"),
    [
        (None, "a"),
        (None, "abc"),
        ("single_label_classification", "ab"),
        ("multi_label_classification", "abc"),
    ],
)
def test_scores_are_the_pipelines(problem, names, tmp_path):
    model, notes = opened_with_notes(saved(tmp_path, names, problem_type=problem, initializer_range=0.1))
    manifest = describing.manifest(model, model.preprocessing, range(1, 2), np.zeros((1, len(names))), None)
    output = model.run(preprocess(IMAGE, model.preprocessing)[None])[0]
    top = task_of(manifest).decode({"logits": output}, Prediction(None, []), 5).top
    assert {each.label: each.score for each in top} == pytest.approx(from_the_pipeline(tmp_path), abs=1e-5)
    assert (notes, model.doubts) == ("", ()), "the pipeline's reading settles even a lone output"


def test_a_lone_outputs_no_is_another_answer_than_its_yes(tmp_path):
    model = opened(saved(tmp_path, "a"))
    task = task_of(describing.manifest(model, model.preprocessing, range(1, 2), np.zeros((1, 1)), None))
    yes, no = (task.decode({"logits": np.array([it])}, Prediction(None, []), 1) for it in (0.1, -0.1))
    assert (task.accuracy(yes, 0), task.accuracy(no, 0)) == (1, 0)
    assert [task.likeness(task.answer(yes), task.answer(it)).agreed for it in (yes, no)] == [1, 0]


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_a_training_wrapper_does_not_hide_the_problem_type(problem):
    inner = tiny.transformers_model("ViTForImageClassification", problem_type=problem)
    model = opened(Function(lambda m, x: m.model(x).logits, model=inner), size=(64, 64))
    assert (model.task == "regress", model.multi_label) == (problem == "regression", problem != "regression")
    assert opened(inner, task="classify").task == "classify"


def test_any_head_regresses_when_asked():
    model = opened(tiny.VIT.name, random_weights=True, task="regress")
    manifest = describing.manifest(model, model.preprocessing, range(1, 2), np.zeros((1, 1000)), None)
    assert (manifest.task, manifest.value_count, manifest.labels) == ("regress", 1000, None)
    with pytest.raises(InputError, match="has 2 labels"):
        describing.manifest(model, model.preprocessing, range(1, 2), np.zeros((1, 1000)), ["a", "b"])
    embedder = opened(tiny.VIT.name, random_weights=True, task="embed")
    assert embedder.run(np.zeros((1, 3, 64, 64), np.float32)).shape == (1, 64)
