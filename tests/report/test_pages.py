"""The pages, in a real Chromium."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

import vitexport
from tests.support.browser import PHONE, chromium
from tests.support.damage import int8
from tests.support.drawing import blobs, write_folder
from vitexport import InputError
from vitexport.bundle.reading import open_bundle
from vitexport.bundle.writing import editing
from vitexport.errors import call

HOSTILE = '<script>alert(1)<script> "$x$" &amp;'


@pytest.fixture(scope="module")
def visit():
    """Opens a page at a phone's width, fails on what no page may do, and gives its text."""

    def visit(path):
        page, events = browser.new_page(viewport=PHONE), []
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert (events, page.locator("script").count()) == ([], 0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0 && each.alt)")
        sizes = "all => all.map(each => parseFloat(getComputedStyle(each).fontSize))"
        assert min(page.locator("main *").evaluate_all(sizes)) >= 12
        return page.inner_text("main")

    with chromium() as browser:
        yield visit


@pytest.fixture
def hostile(bundle):
    labels = tuple(f"{HOSTILE}{index}" for index in range(10))
    (bundle.path / "bundle.json").write_text(
        bundle.manifest.model_copy(update={"labels": labels}).model_dump_json()
    )
    return open_bundle(bundle.path.rename(bundle.path.with_name(HOSTILE)))


def test_the_check_page(visit, hostile, cli, tmp_path, monkeypatch):
    advice = partial(call, "quantize", "BUNDLE", calib="DIR")
    monkeypatch.setattr("vitexport.verify.checks.caveat", lambda *_: f"Make it again with {advice()}.")
    for label in (0, 1):
        for path in write_folder(tmp_path / "data" / str(label), 3, 100 + 50 * label).iterdir():
            path.rename(path.with_name(f"{HOSTILE}{path.name}"))
    (tmp_path / "data/0/<b>empty.png").touch()
    outcome = cli(
        "check", hostile.path, "--data", "data", "--html", "new/report.html", "--threads", 1, "--json"
    )
    assert outcome.code == 0
    text = visit(tmp_path / "new/report.html")
    assert text.startswith(f"Inconclusive: in {HOSTILE}, INT8 cannot be judged yet; FP32 and FP16 passed\n")
    assert "100.0% of the images, and the target is 97%" in text and "About 116 more images" in text
    assert all(f"\n{word}\n" in text.partition("words mean")[2] for word in ("Gate", "Top-1", "Cosine"))
    assert "--keep-float" in text and "keep_float" not in text
    assert "with vitexport quantize BUNDLE --calib DIR." in text
    assert "Unreadable files: 1 left out\ndata/0/<b>empty.png is empty." in text
    wrong = text.partition("Wrong against their labels")[2].partition("What changed")[0]
    stages = json.loads(outcome.out)["stages"]
    for stage in stages:
        assert len(stage["wrong"]) == round(6 * (1 - stage["top1"])) > 0
        assert all(each["source"] in wrong for each in stage["wrong"])
    order = [
        "Accuracy, size",
        "What changed",
        "Drift by layer",
        "blocks.1.mlp.fc2",
        "65,504",
        "drifted most",
        "Where it came",
    ]
    assert sorted(order, key=text.index) == order
    for expected in (
        f"1/{HOSTILE}150.png",
        f"Reference: {HOSTILE}",
        f"INT8: {HOSTILE}",
        "100.0% (54.1% to 100.0%)",
    ):
        assert expected in text
    assert hostile.manifest.weights.sha256 in text and hostile.manifest.quantization.calibration in text


def test_the_page_shows_the_flipped_images(visit, hostile, tmp_path, monkeypatch):
    with editing(hostile) as draft:
        int8(("head/*", 1, np.flip)).do(draft, "int8-cpu.onnx")
        draft.commit()
    monkeypatch.setattr("vitexport.extras.has_onnx_tooling", lambda: False)
    data = write_folder(tmp_path / HOSTILE / "data", 40, 100)
    (stage,) = vitexport.check(hostile, data=data, precision="int8", html=tmp_path / "r.html").stages
    text = visit(tmp_path / "r.html")
    assert len(stage.flipped) > 24 and all(each.source in text for each in stage.flipped)
    assert f"INT8 changes {len(stage.flipped)} of 40" in text and "Each class" in text


def test_a_failure_comes_first_and_needs_no_onnx_tooling(visit, bundle, cli, tmp_path, monkeypatch):
    file = bundle.manifest.files["int8-cpu.onnx"].model_copy(update={"reference_noise": 1e-6})
    strict = replace(
        bundle,
        manifest=bundle.manifest.model_copy(
            update={"files": bundle.manifest.files | {"int8-cpu.onnx": file}}
        ),
    )
    (bundle.path / "bundle.json").write_text(strict.manifest.model_dump_json())
    monkeypatch.setattr("vitexport.extras.has_onnx_tooling", lambda: False)
    for _ in range(2):  # The second replaces the first.
        assert cli("check", bundle.path, "--html", "report.html", "--precision", "int8").code == 1
    text = visit(tmp_path / "report.html")
    assert text.startswith("Failed: in copy, INT8 failed\n") and "It drifts too far" in text
    assert "needs the extra" in text and ".jpg" in text and "pass --data DIR" in text
    with pytest.raises(InputError, match="would be lost"):
        vitexport.check(bundle, html=bundle.path / "bundle.json")


def test_the_inspect_page(visit, hostile, cli, tmp_path, monkeypatch):
    heights, draw = set(), Text.draw

    def measuring(text, renderer):
        if text.get_visible() and text.get_text():
            heights.add(text.get_size() / 72 / text.figure.get_figwidth() * (PHONE["width"] - 32))
        draw(text, renderer)

    monkeypatch.setattr(Text, "draw", measuring)
    blobs(0).save(tmp_path / f"{HOSTILE}.png")
    options = ("--random-weights", "--merge-tokens", 2, "--image", f"{HOSTILE}.png", "-o", "out")
    outcome = cli("inspect", hostile.path, "tiny_t2t", *options, "--json")
    result = json.loads(outcome.out)
    assert (outcome.code, outcome.err, result["models"][1]["name"]) == (0, "", "tiny_t2t")
    text = visit(tmp_path / result["page"])
    assert text.startswith(f"What the models see in {HOSTILE}.png") and text.count(HOSTILE) == 4
    assert min(heights) >= 12, "pixels, for the smallest text in a figure"
    assert "Random weights" in text and "Merged patches" in text
    sizes = {path.stem: Image.open(path).size for path in tmp_path.glob("out/*.png")}
    assert set(sizes) == {"features", "channels", "positions", "attention", "merging"}
    assert sizes["features"][1] > 1.9 * sizes["merging"][1], "a row for each model"
