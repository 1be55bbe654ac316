"""What is raced: making each entry's files, and opening it."""

import logging
import sys
import warnings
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
from vitexport.graph import files
from vitexport.precision.int8.sites import multiply_adds

T2T, VIT = "t2t_vit_14", "vit_base_patch16_224"
PLAIN, OWN_PLAIN = "Plain export", "Plain export of vitexport's module"
DYNAMIC, OWN_DYNAMIC = "`quantize_dynamic`", "`quantize_dynamic` of vitexport's module"
TUNED_NNCF = "NNCF, tuned"
FP32, INT8, TUNED = "vitexport FP32", "vitexport INT8", "vitexport tune"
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


def make_files(model: str, folder: Path, calib: Path, threads: int) -> None:
    """All but our INT8, whose making is measured. What the folder holds already is kept."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # T2T-ViT is raced for speed alone, so it needs no download.
    random_weights = model == T2T

    def make(name: str, maker: Callable[[Path], object]) -> None:
        if not (folder / name).exists():
            print(f"Making {model}/{name}", file=sys.stderr, flush=True)
            with redirect_stdout(sys.stderr):
                maker(folder / name)

    own_bundle(model, folder)
    plain = folder / "plain.onnx"
    make(plain.name, lambda target: rivals.plain_export(rivals.pytorch_module(model, random_weights), target))
    make("dynamic.onnx", lambda target: rivals.quantize_dynamic(plain, target))
    if model == T2T:
        module = rivals.pytorch_module(model, random_weights, as_published=False)
        make("own.onnx", lambda target: rivals.plain_export(module, target))
        make("own-dynamic.onnx", lambda target: rivals.quantize_dynamic(folder / "own.onnx", target))
        return
    # The rivals calibrate on all of the images, those that vitexport holds out included.
    data = calibration_data(calib, open_bundle(folder / "bundle").manifest.preprocessing)
    images = [*data.calibration, *data.held_out]
    make("static.onnx", lambda target: rivals.quantize_static(plain, target, images))
    make("nncf.xml", lambda target: rivals.quantize_nncf(plain, target, images, tuned=False))
    make("nncf-tuned.xml", lambda target: rivals.quantize_nncf(plain, target, images, tuned=True))
    make(
        "tuned",
        lambda target: vitexport.tune(model, calib=calib, output=target, threads=threads, candidates=False),
    )
    make("scheduled", partial(export_scheduled, model, calib))


def export_scheduled(model: str, calib: Path, target: Path) -> None:
    """With merging's default budget, which is wider than the one that `tune` is given."""
    try:
        vitexport.export(model, output=target, int8=True, calib=calib, merge_schedule=SCHEDULE)
    except vitexport.GateError as error:  # It lies at the edge of that budget.
        print(f"Its row is left out. {error.cause}")
        target.mkdir()


def open_entries(model: str, folder: Path, threads: int) -> list[Entry]:
    torch.set_num_threads(threads)
    module = rivals.pytorch_module(model, model == T2T)

    @torch.inference_mode()
    def eager(batch: np.ndarray) -> np.ndarray:
        return module(torch.from_numpy(batch)).numpy()

    def in_ort(name: str, file: str, q_dq: bool = False) -> Entry:
        session = rivals.session(folder / file, threads, q_dq=q_dq)
        return Entry(model, name, ORT, lambda batch: session.run(None, {"input": batch})[0])

    def in_openvino(name: str, file: str) -> Entry:
        request = compile_model(openvino, folder / file, threads).create_infer_request()
        return Entry(model, name, OPENVINO, lambda batch: request.infer([batch])[0])

    def on_its_defaults(name: str, file: str) -> list[Entry]:
        """Where the CPU has bfloat16, OpenVINO computes in that whatever is not INT8."""
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        compiled = core(openvino).compile_model(folder / file, "CPU", settings)
        request, floats = compiled.create_infer_request(), compiled.get_property("INFERENCE_PRECISION_HINT")
        entry = Entry(
            model, f"{name}, with {floats.get_type_name()}", OPENVINO, lambda batch: request.infer([batch])[0]
        )
        return [] if floats == openvino.Type.f32 else [entry]

    def ours(name: str, bundle: str, **options: str) -> Entry:
        loaded, merging = (
            vitexport.load(folder / bundle, threads=threads, **options),
            open_bundle(folder / bundle).manifest.merging,
        )
        detail = f": {loaded.precision.upper()}, merging {merging or 'nothing'}" if bundle != "bundle" else ""
        return Entry(model, name, ORT if loaded.backend == "cpu" else OPENVINO, loaded.run, detail)

    def limit(precision: str, dtype: type) -> Entry:
        session, feed = (
            rivals.product_session(dtype, _LIMIT_SIDE, threads),
            {"input": np.ones([_LIMIT_SIDE] * 2, dtype)},
        )
        scale = multiply_adds(files.load(folder / "bundle/fp32.onnx")) / _LIMIT_SIDE**3
        return Entry(
            model, f"The {precision} limit", ORT, lambda _: session.run(None, feed)[0], limit_scale=scale
        )

    entries = [
        Entry(model, "PyTorch eager", "PyTorch", eager),
        in_ort(PLAIN, "plain.onnx"),
        in_openvino(PLAIN, "plain.onnx"),
        *([in_ort(OWN_PLAIN, "own.onnx")] if model == T2T else []),
        *(ours(FP32, "bundle", precision="fp32", backend=backend) for backend in ("cpu", "openvino")),
        limit("FP32", np.float32),
        in_ort(DYNAMIC, "dynamic.onnx"),
    ]
    if model == T2T:
        entries.append(in_ort(OWN_DYNAMIC, "own-dynamic.onnx"))
    else:
        entries += [
            in_ort("`quantize_static`", "static.onnx", q_dq=True),
            in_openvino("NNCF, default", "nncf.xml"),
            in_openvino(TUNED_NNCF, "nncf-tuned.xml"),
            *on_its_defaults(TUNED_NNCF, "nncf-tuned.xml"),
        ]
    entries += [ours(INT8, "bundle", precision="int8", backend=backend) for backend in ("cpu", "openvino")]
    entries.append(limit("INT8", np.uint8))
    if model == VIT:
        entries += [
            ours(name, bundle, precision="int8", backend=backend)
            for name, bundle in ((TUNED, "tuned"), (SCHEDULED, "scheduled"))
            if any((folder / bundle).iterdir())
            for backend in ("cpu", "openvino")
        ]
    return entries
