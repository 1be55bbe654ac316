"""An ONNX file to a checked engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from vitexport.bundle.names import TIMING_CACHE, Half, Precision, engine_manifest_name, engine_name, onnx_name
from vitexport.bundle.reading import sha256
from vitexport.bundle.writing import Draft
from vitexport.engine.builder import build
from vitexport.engine.device import Gpu
from vitexport.engine.inspection import Layers, read_layers
from vitexport.engine.library import Library
from vitexport.engine.manifest import EngineManifest
from vitexport.engine.settings import Settings
from vitexport.errors import GateError
from vitexport.pipeline.verification import check_on_references, enforce
from vitexport.runtime.choice import open_runner
from vitexport.runtime.tensorrt import engines_in


@dataclass(frozen=True)
class EngineJob:
    draft: Draft
    library: Library
    gpu: Gpu | None
    precision: Precision
    settings: Settings

    def add(self, parts: Sequence[Half | None]) -> list[EngineManifest]:
        """`parts` are the whole model, or its halves, which are verified together."""
        manifests, softmaxes = zip(*map(self._build, parts), strict=True)
        if self.gpu is None:
            return list(manifests)
        with open_runner(self.draft, self.precision, "tensorrt", streams=None not in parts) as runner:
            check = enforce(check_on_references(self.draft, runner), self._what_to_try())
            layers = list(map(read_layers, (each.information() for each in engines_in(runner)), softmaxes))
        self._require_precision(layers[0])  # The temporal half may have too few rows for INT8.
        return [
            self._write(manifest.model_copy(update={"verified": True, "check": check, "layers": found}))
            for manifest, found in zip(manifests, layers, strict=True)
        ]

    def _build(self, half: Half | None) -> tuple[EngineManifest, int]:
        draft, source = self.draft, onnx_name(self.settings.source(self.precision), half)
        timings = cache.read_bytes() if (cache := draft.locate(TIMING_CACHE)).is_file() else b""
        takes = draft.manifest.of_half(half).input
        built = build(self.library, draft.file(source), takes, self.precision, self.settings, timings)
        (plan := draft.stage(engine_name(self.precision, half))).write_bytes(built.plan)
        if built.timing_cache is not None:
            draft.stage(TIMING_CACHE).write_bytes(built.timing_cache)
        manifest = EngineManifest(
            precision=self.precision,
            library=self.library.name,
            version=self.library.version,
            gpu=self.gpu,
            source=source,
            source_sha256=draft.manifest.files[source].sha256,
            sha256=sha256(plan),
            random_weights=draft.manifest.random_weights,
            half=half,
            settings=self.settings,
        )
        return self._write(manifest), built.softmaxes

    def _require_precision(self, layers: Layers) -> None:
        """FP32 is left to its gate, which nothing narrower passes."""
        if self.precision != "fp32" and layers.lacks(self.precision):
            raise GateError(
                f"{self.library} built no layer in {self.precision.upper()}. {layers} Nothing was written.",
                self._what_to_try(),
            )

    def _what_to_try(self) -> str:
        return self.settings.what_to_try(self.library, self.precision)

    def _write(self, manifest: EngineManifest) -> EngineManifest:
        path = self.draft.stage(engine_manifest_name(manifest.precision, manifest.half))
        path.write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
        return manifest
