"""What is raced: making each entry's files, and opening it."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import openvino
import torch

import vitexport
from benchmarking import rivals
from vitexport.backends.openvino import compile_model, core
from vitexport.bundle.reading import open_bundle
from vitexport.data.calibration import calibration_data
from vitexport.extras import quiet
from vitexport.graph import files
from vitexport.precision.int8.sites import multiply_adds

T2T, VIT = "t2t_vit_14", "vit_base_patch16_224"
PLAIN, OWN_PLAIN = "Plain export", "Plain export of vitexport's module"
DYNAMIC, OWN_DYNAMIC = "`quantize_dynamic`", "`quantize_dynamic` of vitexport's module"
TUNED_NNCF = "NNCF, tuned"
FP32, INT8, TUNED = "vitexport FP32", "vitexport INT8", "vitexport tune"
UNMERGED = "vitexport tune without merging"
SCHEDULED, SCHEDULE = "vitexport INT8 and a schedule", "3:128,5:80,7:48"
ORT, OPENVINO = "ONNX Runtime", "OpenVINO"
_LIMIT_SIDE = 1536


@dataclass(frozen=True)
class Entry:
    model: str
    name: str
    runtime: str
    run: Callable[[np.ndarray], np.ndarray]
    detail: str = ""
    limit_scale: float | None = None
    """For a limit, which runs one large product: the model's multiply-adds over that product's."""

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("vitexport")


def own_bundle(model: str, folder: Path) -> Path:
    if not (folder / "bundle").exists():
        vitexport.export(model, output=folder / "bundle", random_weights=model == T2T)
    return folder / "bundle"


def make_once(target: Path, maker: Callable[[Path], object]) -> Path:
    """Quietly, and only if it is not there."""
    if not target.exists():
        print(f"Making {target.parent.name}/{target.name}", file=sys.stderr, flush=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        with redirect_stdout(sys.stderr), quiet():
            maker(target)
    return target


def make_plain(model: str, folder: Path) -> Path:
    """T2T-ViT is raced for speed alone, so it needs no download."""
    return make_once(
        folder / "plain.onnx",
        lambda target: rivals.plain_export(rivals.pytorch_module(model, model == T2T), target),
    )


def rivals_images(folder: Path, calib: Path) -> list[np.ndarray]:
    """They calibrate on all of the images, those that vitexport holds out included."""
    data = calibration_data(calib, open_bundle(folder / "bundle").manifest.preprocessing)
    return [*data.calibration, *data.held_out]


def make_tuned(folder: Path, calib: Path, threads: int) -> None:
    """ViT-B by NNCF, and by `tune` with and without merging."""
    bundle, plain = own_bundle(VIT, folder), make_plain(VIT, folder)
    make_once(
        folder / "nncf-tuned.xml",
        lambda target: rivals.quantize_nncf(plain, target, rivals_images(folder, calib), tuned=True),
    )
    tune = partial(vitexport.tune, bundle, calib=calib, threads=threads, candidates=False)
    make_once(folder / "unmerged", lambda target: tune(output=target, merge=False))
    make_once(folder / "tuned", lambda target: tune(output=target))


def make_files(model: str, folder: Path, calib: Path, threads: int) -> None:
    """All but our INT8, whose making is measured. What the folder holds already is kept."""

    def make(name: str, maker: Callable[[Path], object]) -> None:
        make_once(folder / name, maker)

    own_bundle(model, folder)
    plain = make_plain(model, folder)
    make("dynamic.onnx", lambda target: rivals.quantize_dynamic(plain, target))
    if model == T2T:
        module = rivals.pytorch_module(model, random_weights=True, as_published=False)
        make("own.onnx", lambda target: rivals.plain_export(module, target))
        make("own-dynamic.onnx", lambda target: rivals.quantize_dynamic(folder / "own.onnx", target))
        return
    images = rivals_images(folder, calib)
    make("static.onnx", lambda target: rivals.quantize_static(plain, target, images))
    make("nncf.xml", lambda target: rivals.quantize_nncf(plain, target, images, tuned=False))
    make_tuned(folder, calib, threads)
    make("scheduled", partial(export_scheduled, model, calib))


def export_scheduled(model: str, calib: Path, target: Path) -> None:
    """With merging's default budget, which is wider than the one that `tune` is given."""
    try:
        vitexport.export(model, output=target, int8=True, calib=calib, merge_schedule=SCHEDULE)
    except vitexport.GateError as error:  # It lies at the edge of that budget.
        print(f"Its row is left out. {error.cause}")
        target.mkdir()


@dataclass(frozen=True)
class Opener:
    """Of one model's files."""

    model: str
    folder: Path
    threads: int

    def eager(self) -> Entry:
        torch.set_num_threads(self.threads)
        module = rivals.pytorch_module(self.model, self.model == T2T)

        @torch.inference_mode()
        def run(batch: np.ndarray) -> np.ndarray:
            return module(torch.from_numpy(batch)).numpy()

        return Entry(self.model, "PyTorch eager", "PyTorch", run)

    def in_ort(self, name: str, file: str, q_dq: bool = False) -> Entry:
        session = rivals.session(self.folder / file, self.threads, q_dq=q_dq)
        return Entry(self.model, name, ORT, lambda batch: session.run(None, {"input": batch})[0])

    def in_openvino(self, name: str, file: str) -> Entry:
        request = compile_model(openvino, self.folder / file, self.threads).create_infer_request()
        return Entry(self.model, name, OPENVINO, lambda batch: request.infer([batch])[0])

    def on_its_defaults(self, name: str, file: str) -> list[Entry]:
        """Where the CPU has bfloat16, OpenVINO computes in that whatever is not INT8."""
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_CPU_PINNING": False,
        }
        compiled = core(openvino).compile_model(self.folder / file, "CPU", settings)
        request, floats = compiled.create_infer_request(), compiled.get_property("INFERENCE_PRECISION_HINT")
        entry = Entry(
            self.model,
            f"{name}, with {floats.get_type_name()}",
            OPENVINO,
            lambda batch: request.infer([batch])[0],
        )
        return [] if floats == openvino.Type.f32 else [entry]

    def ours(self, name: str, bundle: str, **options: str) -> Entry:
        loaded = vitexport.load(self.folder / bundle, threads=self.threads, **options)
        detail = f": {loaded.how}" * (bundle != "bundle")
        return Entry(self.model, name, ORT if loaded.backend == "cpu" else OPENVINO, loaded.run, detail)

    def tuned(self) -> list[Entry]:
        """What `make_tuned` made. vitexport's run as they do by default."""
        return [
            self.in_openvino(TUNED_NNCF, "nncf-tuned.xml"),
            *self.on_its_defaults(TUNED_NNCF, "nncf-tuned.xml"),
            self.ours(UNMERGED, "unmerged"),
            self.ours(TUNED, "tuned"),
        ]

    def limit(self, precision: str, dtype: type) -> Entry:
        session = rivals.product_session(dtype, _LIMIT_SIDE, self.threads)
        feed = {"input": np.ones([_LIMIT_SIDE] * 2, dtype)}
        scale = multiply_adds(files.load(self.folder / "bundle/fp32.onnx")) / _LIMIT_SIDE**3
        return Entry(
            self.model, f"The {precision} limit", ORT, lambda _: session.run(None, feed)[0], limit_scale=scale
        )


def open_entries(model: str, folder: Path, threads: int) -> list[Entry]:
    own, backends = Opener(model, folder, threads), ("cpu", "openvino")
    entries = [
        own.eager(),
        own.in_ort(PLAIN, "plain.onnx"),
        own.in_openvino(PLAIN, "plain.onnx"),
        *([own.in_ort(OWN_PLAIN, "own.onnx")] if model == T2T else []),
        *(own.ours(FP32, "bundle", precision="fp32", backend=each) for each in backends),
        own.limit("FP32", np.float32),
        own.in_ort(DYNAMIC, "dynamic.onnx"),
        *(own.ours(INT8, "bundle", precision="int8", backend=each) for each in backends),
        own.limit("INT8", np.uint8),
    ]
    if model == T2T:
        return [*entries, own.in_ort(OWN_DYNAMIC, "own-dynamic.onnx")]
    entries += [
        own.in_ort("`quantize_static`", "static.onnx", q_dq=True),
        own.in_openvino("NNCF, default", "nncf.xml"),
        *own.tuned(),
    ]
    if any((folder / "scheduled").iterdir()):
        entries += [own.ours(SCHEDULED, "scheduled", precision="int8", backend=each) for each in backends]
    return entries
