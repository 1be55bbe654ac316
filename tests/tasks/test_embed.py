import json
import signal

import numpy as np
import pytest

import vitexport
from tests.support import tiny
from tests.support.drawing import blobs, write_folder, write_video
from tests.support.graphs import assert_same, in_torch, normal
from vitexport import InputError
from vitexport.tasks.embed import NearestNeighbour, NeighbourVote
from vitexport.verify.drift import Drift
from vitexport.verify.gates import Budget, judge_fp16


@pytest.fixture(scope="module")
def embedder(vit_bundle, photos, tmp_path_factory):
    return vitexport.export(
        tiny.VIT.name,
        output=tmp_path_factory.mktemp("embedder"),
        checkpoint=vit_bundle.manifest.weights.source,
        preprocessing="inception",
        features=True,
        fp16=True,
        int8=True,
        calib=photos,
    )


def test_the_embedding_is_what_the_head_reads(embedder, vit_bundle):
    inputs, logits = vit_bundle.references()
    model = vitexport.load(embedder)
    assert_same(in_torch(tiny.module(tiny.VIT, classes=10).head, model.run(inputs)), logits)
    assert (model.embedding_size, model.labels, model.predict(blobs(0)).top) == (64, (), [])


def test_predict_writes_a_row_for_each_image_and_frame(embedder, cli, tmp_path):
    (write_folder(tmp_path / "in", 3) / "001a.png").touch()
    write_video(tmp_path / "in" / "clip.mp4", [blobs(7)] * 2)
    outcome = cli("predict", embedder.path, "in", "--json")
    lines = [json.loads(line) for line in outcome.out.splitlines()]
    assert (outcome.code, [line.get("row") for line in lines]) == (2, [0, 1, None, 2, 3, 4])
    assert lines[0] == {"source": "in/000.png", "row": 0}
    rows = np.load("embeddings.npy")
    assert (rows.shape, rows.dtype) == ((5, 64), np.float32)
    assert_same(rows[2], vitexport.load(embedder).predict("in/002.png").embedding)

    assert "Wrote embeddings-2.npy" in cli("predict", embedder.path, "in/000.png").err
    assert cli("predict", embedder.path, "in/001a.png", "-o", "embeddings.npy").code == 2
    assert np.array_equal(np.load("embeddings.npy"), rows)


def test_a_run_that_starts_during_another_gets_a_file_of_its_own(
    embedder, photos, cli, monkeypatch, tmp_path
):
    def start_another(text):
        monkeypatch.setattr("vitexport.cli.predict.show", print)
        assert cli("predict", embedder.path, photos / "001.png", photos / "002.png").code == 0

    monkeypatch.setattr("vitexport.cli.predict.show", start_another)
    assert cli("predict", embedder.path, photos / "000.png").code == 0
    assert cli("predict", embedder.path, "absent.png").code == 2
    assert {path.name: len(np.load(path)) for path in tmp_path.iterdir()} == {
        "embeddings.npy": 1,
        "embeddings-2.npy": 2,
    }


def test_sigterm_leaves_no_partial_file(embedder, photos, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("vitexport.cli.predict.show", lambda text: signal.raise_signal(signal.SIGTERM))
    assert (cli("predict", embedder.path, photos).code, list(tmp_path.iterdir())) == (143, [])


def test_a_stream_that_is_broken_off_leaves_the_earlier_file(embedder, photos, tmp_path):
    (tmp_path / "e.npy").write_text("earlier")
    stream = vitexport.load(embedder).stream(photos, output=tmp_path / "e.npy")
    next(stream)
    stream.close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_only_embeddings_go_to_only_npy(embedder, vit_bundle, photos, tmp_path):
    with pytest.raises(InputError, match="`features=True`"):
        list(vitexport.load(vit_bundle).stream(photos, output=tmp_path / "e.npy"))
    with pytest.raises(InputError, match=r"not the name of a \.npy file"):
        list(vitexport.load(embedder).stream(photos, output=tmp_path / "dog.jpg"))


def test_check_ignores_class_folders_and_judges_by_cosine_and_neighbours(embedder, tmp_path):
    report = vitexport.check(embedder, data=write_folder(tmp_path / "any name", 12, 200).parent)
    assert (report.passed, report.reference, report.reference_top1) == (True, "PyTorch", None)
    assert all("cosine" in stage.basis and "neighbour" in stage.basis for stage in report.stages[1:])


def pairs(count):
    """Each image has one near twin."""
    return np.repeat(normal(count // 2, 64), 2, axis=0) + 0.3 * normal(count, 64, seed=1)


def drift_of(got, wanted):
    drift = Drift(NearestNeighbour())
    for index in range(0, len(got), 2):
        drift.add(got[index : index + 2], wanted[index : index + 2])
    return drift


def test_neighbour_agreement_counts_the_images_that_find_another_neighbour(monkeypatch):
    monkeypatch.setattr("vitexport.tasks.embed.GALLERY", 8)
    wanted = pairs(20)
    got = wanted.copy()
    got[[0, 9]] = wanted[4], np.full(64, np.nan)
    drift = drift_of(got, wanted)
    assert (drift.top1_agreement, drift.clear_samples, drift.clear_agreement) == (0.9, 20, 0.9)


def test_the_gates_of_embeddings():
    wanted, budget = pairs(400), Budget(0.97, random_weights=False)
    close, far = (drift_of(wanted + size * normal(400, 64, seed=2), wanted) for size in (0.02, 0.16))
    assert judge_fp16(close).passed and budget.judge_new(close).passed
    assert (far.top1_agreement, far.relative_error < 0.18, far.cosine < 0.99) == (1, True, True)
    assert not budget.judge(far).passed, "on its cosine alone"


def test_the_vote_leaves_each_image_itself_out():
    """Three near 0 degrees are of class 0, and three near 90 of class 1, but for one that strays."""
    vote = NeighbourVote()
    for degrees, truth in ((0, 0), (5, 0), (10, 0), (85, 1), (90, 1), (95, 1), (30, 1)):
        embedding = (1 + truth) * np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
        vote.add(vitexport.Prediction(None, [], embedding=embedding), truth)
    assert vote.metrics() == {"knn_top1": pytest.approx(6 / 7)}


def test_check_reports_that_vote_for_any_folders(embedder, tmp_path):
    for index, name in enumerate(("mine", "yours")):
        (tmp_path / name).mkdir()
        for side in (60, 70, 80):
            blobs(700 + index).crop((0, 0, side + 16, side)).save(tmp_path / name / f"{side}.png")
    report = vitexport.check(embedder, data=tmp_path, precision="fp16")
    assert report.reference_metrics == report.stages[0].metrics == {"knn_top1": 1}
