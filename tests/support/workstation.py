"""The fixtures of every test but those of `-m gpu`, which must run without PyTorch."""

import gc
import math
import shutil
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path

import onnxruntime
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from torch._export import utils as export_utils
from torch.onnx._internal.exporter import _registration, _schemas

import vitexport
from tests.support import dense, drawing, fakes, scenes, tiny, traffic
from tests.support.broker import Broker
from tests.support.optional import absent
from tests.support.server import Server
from vitexport.bundle.reading import open_bundle
from vitexport.cli.app import main
from vitexport.media import images
from vitexport.models import registry
from vitexport.verify import decoding

# The same examples on every run, and no time limit, which a busy machine would miss.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Tiny models join the registry, and no test reaches the user's cache or the authors' releases."""
    with pytest.MonkeyPatch.context() as patch, Server() as empty_mirror:
        for spec in (tiny.T2T, tiny.T2T_TRANSFORMER, tiny.VIT, *tiny.VIVITS.values()):
            patch.setitem(registry.MODELS, spec.name, spec)
        patch.setenv("VITEXPORT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("VITEXPORT_WEIGHTS_URL", empty_mirror.url)
        for name in ("VITEXPORT_TOKEN", "VITEXPORT_CAMERAS", "VITEXPORT_MQTT"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _sharing_the_cores():
    """ONNX Runtime's waiting threads would spin on the cores that the other test processes need."""

    class Polite(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.add_session_config_entry("session.intra_op.allow_spinning", "0")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "SessionOptions", Polite)
        yield


@pytest.fixture(scope="session", autouse=True)
def _parsing_and_listing_operators_once():
    """PyTorch does both for every trace, and they take longer than a tiny model."""
    source, collect = _registration.onnxscript_apis, export_utils._collect_all_valid_cia_ops_for_namespace
    while_unchanged = cache(lambda namespace, operators: collect(namespace))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "get_torchlib_ops", cache(source.get_torchlib_ops))
        patch.setattr(_schemas, "op_signature_from_function", cache(_schemas.op_signature_from_function))
        patch.setattr(export_utils, collect.__name__, lambda each: while_unchanged(each, tuple(each)))
        yield


@pytest.fixture(scope="session", autouse=True)
def _sparing_the_collector():
    """It would walk all that PyTorch and transformers hold, about once in every export."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _decoding_the_built_in_photos_once():
    """Every export reads each of them many times."""
    read, once = images.read_image, cache(images.read_image)

    def read_image(path, bit_depth=None, shrink_for=None):
        is_built_in = getattr(path, "parent", None) == images.built_in_folder() and shrink_for is None
        return once(path, bit_depth).copy() if is_built_in else read(path, bit_depth, shrink_for)

    both_ways, remembered = decoding._both_ways, lru_cache(400)(decoding._both_ways)

    def decoded_both_ways(path, preprocessing, media):
        is_small = math.prod(preprocessing.sample_shape) <= 3 * 64 * 64
        is_kept = is_small and path.parent == images.built_in_folder()
        return (remembered if is_kept else both_ways)(path, preprocessing, media)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "read_image", read_image)
        patch.setattr(decoding, "_both_ways", decoded_both_ways)
        yield


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[3] / "shared"
    if not (folder / "images").is_dir():
        absent("the photos and clips in ../shared are absent")
    return folder


@pytest.fixture
def step(request):
    """The slower comparisons take every eighth evaluation photo, and with --full-size every one."""
    return 1 if request.config.getoption("--full-size") else 8


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with Server() as server:
        monkeypatch.setenv("VITEXPORT_WEIGHTS_URL", server.url)
        monkeypatch.setenv("VITEXPORT_CACHE", str(tmp_path / "cache"))
        yield server


@pytest.fixture(scope="session")
def photos(made_once):
    return made_once("photos", lambda folder: drawing.write_folder(folder, 40))


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Twelve of twenty frames, in the folders of classes 0 and 1."""
    folder = tmp_path_factory.mktemp("videos")
    for seed in range(12):
        (folder / str(seed % 2)).mkdir(exist_ok=True)
        frames = [drawing.blobs(1000 * seed + index // 4) for index in range(20)]
        drawing.write_video(folder / str(seed % 2) / f"{seed}.mp4", frames)
    return folder


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, request):
    """For all the test processes together: `make` is given a new path, and this returns it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if hasattr(request.config, "workerinput") else root

    def once(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return once


@pytest.fixture(scope="session")
def exported_once(made_once):
    """In every precision. These bundles are shared, so never changed."""

    def export(name, spec, **options):
        make = partial(vitexport.export, spec.name, fp16=True, int8=True, **options)
        return open_bundle(made_once(name, lambda folder: make(output=folder / "bundle")) / "bundle")

    return export


@pytest.fixture(scope="session")
def sam_bundle(made_once):
    """In FP32. The model itself is beside it, in `model`."""

    def make(folder):
        from tests.support import segmenting

        segmenting.saved("sam", folder / "model")
        vitexport.export(f"hf:{folder / 'model'}", output=folder / "bundle")

    return open_bundle(made_once("sam", make) / "bundle")


@pytest.fixture(scope="session")
def owl_bundle(made_once):
    """Likewise."""

    def make(folder):
        from tests.support import families

        families.saved("OwlViTForObjectDetection", folder / "model")
        vitexport.export(f"hf:{folder / 'model'}", output=folder / "bundle", prompts=families.PROMPTS)

    return open_bundle(made_once("owl", make) / "bundle")


@pytest.fixture(scope="session")
def t2t_bundle(exported_once):
    return exported_once("t2t", tiny.T2T, random_weights=True)


@pytest.fixture(scope="session")
def vit_bundle(made_once, exported_once, photos):
    checkpoint = made_once("best.pth", partial(torch.save, tiny.module(tiny.VIT, classes=10).state_dict()))
    return exported_once("vit", tiny.VIT, checkpoint=checkpoint, preprocessing="inception", calib=photos)


@pytest.fixture(scope="session")
def reuse_videos(made_once):
    return made_once(
        "crossings", lambda folder: [scenes.write(folder / f"{it}.mp4", scenes.crossing(it)) for it in (0, 1)]
    )


@pytest.fixture(scope="session")
def reuse_bundle(exported_once, reuse_videos):
    options = {"features": True, "size": scenes.SIZE, "crop": "squash", "min_agreement": 0.985}
    return exported_once("reuse", tiny.VIT, random_weights=True, reuse=True, calib=reuse_videos, **options)


@pytest.fixture(scope="session")
def merging_bundle(exported_once, photos):
    return exported_once("merging", tiny.VIT, random_weights=True, calib=photos, batch="1:3", merge_tokens=3)


@pytest.fixture(scope="session")
def scheduled_bundle(exported_once, photos):
    options = {"batch": "1:3", "merge_schedule": "0:13,1:8", "min_agreement": 0.8, "fp8": True}
    return exported_once("scheduled", tiny.VIT, random_weights=True, calib=photos, **options)


@pytest.fixture(scope="session")
def dense_bundle(made_once):
    """For a module of `dense`. These are shared too."""

    def export(name, make, **options):
        def write(folder):
            stated = {"preprocessing": "imagenet"} | options
            vitexport.export(make(), size=dense.SIZE, output=folder / "bundle", **stated)

        return open_bundle(made_once(name, write) / "bundle")

    return export


@pytest.fixture(scope="session")
def detector(dense_bundle, photos):
    options = {"labels": ["cat", "dog; big", "<bus>"], "crop": "letterbox", "batch": "1:2", "opset": 17}
    options |= dense.AS_DETR
    return dense_bundle(
        "detector", dense.Detector, fp16=True, int8=True, calib=photos, min_agreement=0.9, **options
    )


@pytest.fixture(scope="session")
def squares_bundle(dense_bundle):
    stated = {"preprocessing": "unit", "crop": "squash", "scores": "sigmoid", "box_format": "cxcywh"}
    return dense_bundle("squares", dense.Squares, labels=traffic.COLOURS, **stated)


@pytest.fixture(scope="session")
def squares_clip(made_once):
    return made_once("squares.mp4", lambda path: drawing.write_video(path, traffic.passing_squares()))


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as own:
        yield own


@pytest.fixture(scope="session")
def segmenter(dense_bundle):
    return dense_bundle("segmenter", partial(dense.Mapper, 4), task="segment", fp16=True)


@pytest.fixture(scope="session")
def raw_bundle(dense_bundle):
    return dense_bundle("raw", dense.Many, task="raw", fp16=True)


@pytest.fixture
def bundle(vit_bundle, tmp_path):
    """A copy of `vit_bundle` that a test may change."""
    return replace(vit_bundle, path=Path(shutil.copytree(vit_bundle.path, tmp_path / "copy")), _intact=set())


@pytest.fixture
def old_bundle(tmp_path):
    """A copy of the frozen bundle of format 1, whose INT8 has FP16 scales."""
    return Path(shutil.copytree(Path(__file__).parents[1] / "bundle/format_1", tmp_path / "old"))


@pytest.fixture
def fake_gpu(monkeypatch):
    gpu = fakes.install(monkeypatch)
    yield gpu
    assert gpu.misuses == []


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
