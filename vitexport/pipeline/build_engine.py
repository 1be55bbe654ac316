"""`vitexport.build_engine`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitexport.bundle.names import (
    TIMING_CACHE,
    Half,
    Precision,
    engine_manifest_name,
    engine_name,
    onnx_name,
)
from vitexport.bundle.reading import Bundle, StrPath, require_known, sha256
from vitexport.bundle.records import Check
from vitexport.bundle.writing import Draft, editing
from vitexport.engine.builder import build
from vitexport.engine.device import Gpu, find_gpu
from vitexport.engine.library import Library, library_for_building
from vitexport.engine.manifest import EngineManifest
from vitexport.errors import InputError, MachineError, warn
from vitexport.media.calibration import calibration_data
from vitexport.pipeline import tooling
from vitexport.pipeline.verification import check_on_references, enforce
from vitexport.runtime.choice import open_runner


@dataclass(frozen=True)
class Engine:
    path: Path
    bundle: Bundle
    check: Check | None
    """None where there was no GPU to run it on."""
    added_precision: bool
    """Whether its ONNX file had to be made first."""

    @property
    def verified(self) -> bool:
        return self.check is not None


def build_engine(bundle: StrPath, *, precision: Precision = "fp16", calib: StrPath | None = None) -> Engine:
    """Add a TensorRT engine to a bundle, first making the precision if the bundle lacks it.

    With a GPU, the engine is kept only if it agrees with PyTorch on the stored pictures.
    """
    require_known(precision)
    if calib is not None and precision == "fp32":
        raise InputError("FP32 needs no calibration pictures.", "Use --int8 or --fp16, or leave out --calib.")
    with editing(bundle) as draft:
        library, gpu = library_for_building(), find_gpu()
        if lacking := draft.manifest.not_in_tensorrt:
            warn(f"TensorRT 10 lacks {'; '.join(lacking)}, so this build will probably fail.")
        added = _provide(draft, precision, None if calib is None else Path(calib))

        check = _build_and_verify(draft, library, gpu, precision, (None,))
        if draft.manifest.halves:
            _build_and_verify(draft, library, gpu, precision, draft.manifest.halves)
        return Engine(draft.path / engine_name(precision), draft.commit(), check, added)


def _build_and_verify(
    draft: Draft, library: Library, gpu: Gpu | None, precision: Precision, parts: Sequence[Half | None]
) -> Check | None:
    """`parts` are the whole model, or its halves, which are verified together."""
    manifests = [_build(draft, library, gpu, precision, half) for half in parts]
    if gpu is None:
        return None
    with open_runner(draft, precision, "tensorrt", streams=None not in parts) as runner:
        check = enforce(check_on_references(draft, runner), "Try another precision, or a newer TensorRT.")
    for manifest in manifests:
        _write(draft, manifest.model_copy(update={"verified": True, "check": check}))
    return check


def _build(
    draft: Draft, library: Library, gpu: Gpu | None, precision: Precision, half: Half | None
) -> EngineManifest:
    source, plan = onnx_name(precision, half), draft.stage(engine_name(precision, half))
    timings = cache.read_bytes() if (cache := draft.locate(TIMING_CACHE)).is_file() else b""
    built = build(library, draft.file(source), draft.manifest.of_half(half).input, timings)
    plan.write_bytes(built.plan)
    if built.timing_cache is not None:
        draft.stage(TIMING_CACHE).write_bytes(built.timing_cache)
    manifest = EngineManifest(
        precision=precision,
        library=library.name,
        version=library.version,
        gpu=gpu,
        source=source,
        source_sha256=draft.manifest.files[source].sha256,
        sha256=sha256(plan),
        random_weights=draft.manifest.random_weights,
        half=half,
    )
    _write(draft, manifest)
    return manifest


def _provide(draft: Draft, precision: Precision, calib: Path | None) -> bool:
    """Make the ONNX file if it is missing, or was calibrated on other pictures than these."""
    if precision in draft.manifest.precisions and calib is None:
        return False
    form = draft.manifest.preprocessing, draft.manifest.input.shape[0]
    data = calibration_data(calib, *form) if calib else None
    earlier = draft.manifest.quantization
    if precision == "int8" and earlier and data and earlier.calibration_sha256 == data.sha256:
        return False
    if not tooling.has_onnx_tooling():
        command = (
            "vitexport quantize BUNDLE --calib DIR" if precision == "int8" else "vitexport onnx MODEL --fp16"
        )
        raise MachineError(
            f"{onnx_name(precision)} has to be made first, and this machine lacks the tools.",
            f"Run `{command}` on the workstation, or install them with: pip install 'vitexport[export]'",
        )
    from vitexport.pipeline import fp16_stage, int8_stage

    if precision == "fp16":
        fp16_stage.add_fp16(draft, data)
    else:
        data = data or calibration_data(None, *form)
        int8_stage.add_int8(
            draft, data, earlier.min_agreement if earlier else draft.manifest.default_agreement
        )
    return True


def _write(draft: Draft, manifest: EngineManifest) -> None:
    text = manifest.model_dump_json(indent=1) + "\n"
    draft.stage(engine_manifest_name(manifest.precision, manifest.half)).write_text(text, encoding="utf-8")
