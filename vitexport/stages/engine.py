"""An ONNX file to a checked engine, by other settings if the first ones fail."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from vitexport import __version__
from vitexport.backends.choice import open_pipeline
from vitexport.backends.gpu import Gpu
from vitexport.backends.reuse import open_reuse
from vitexport.backends.runner import RunSpec, specs_of
from vitexport.backends.tensorrt.build import BuildError, ParseError, build, build_log
from vitexport.backends.tensorrt.frame_graphs import FrameGraphs
from vitexport.backends.tensorrt.frames import FrameEngines
from vitexport.backends.tensorrt.kernels import Kernel, from_inspector
from vitexport.backends.tensorrt.library import Library, Listener
from vitexport.backends.tensorrt.manifest import EngineManifest, FailedAttempt, whole_engine
from vitexport.backends.tensorrt.plan import Layers, Network, read_layers
from vitexport.backends.tensorrt.run import TensorRtRunner
from vitexport.backends.tensorrt.settings import Settings, what_to_try
from vitexport.backends.text import TextEncoder
from vitexport.bundle import FP16, FP32, INT8, INT8_FALLBACK, Check, Draft, Graph, Size, Variant, sha256
from vitexport.errors import GateError, InputError, call, opt, warn
from vitexport.names import TIMING_CACHE, Precision
from vitexport.verify.checks import check_on_references, describe_failure
from vitexport.verify.frames import check_frame_engines
from vitexport.verify.reuse import check_graphs
from vitexport.verify.text import check_text


@dataclass(frozen=True)
class EngineJob:
    draft: Draft
    library: Library
    gpu: Gpu | None
    variant: Variant
    retry: bool

    @property
    def precision(self) -> Precision:
        return self.variant.precision

    def add(
        self, settings: Settings, sizes: Sequence[Size | None], frames: Sequence[Size] = ()
    ) -> dict[str, EngineManifest]:
        """By file name, an engine for each graph of those sizes, and for each size of frame."""
        built: dict[str, EngineManifest] = {}
        with self._logged() as log:
            for spec in specs_of(self.draft.manifest, self.variant, "tensorrt"):
                if spec.size in sizes:
                    manifests = self._first_that_works(spec, settings, log)
                    names = (each.engine(self.variant) for each in spec.graphs(self.draft.manifest))
                    built |= dict(zip(names, manifests, strict=True))
                    settings = manifests[0].settings
                    built |= self._add_reuse(spec, settings)
            if (tower := self.draft.manifest.text) and not self._has_text_engine(tower.graph):
                built |= replace(self, variant=FP32)._add_text(tower.graph, settings)
            for frame in frames:
                built |= self._add_frames(frame, Settings(workspace_mb=settings.workspace_mb))
        return built

    def _has_text_engine(self, graph: Graph) -> bool:
        """One serves every precision."""
        with suppress(InputError):
            found = whole_engine(self.draft, graph, FP32)[1]
            return found.fits(self.library, self.gpu) if self.gpu else found.library == self.library.name
        return False

    def _add_text(self, graph: Graph, settings: Settings) -> dict[str, EngineManifest]:
        """The exported prompts need no text tower, so its failure leaves the other engines."""

        def check() -> Check:
            with TextEncoder(self.draft, RunSpec(FP32, "tensorrt")) as encoder:
                return check_text(self.draft, encoder)

        try:
            return self._add_together([graph], settings, check)
        except BuildError as error:
            warn(f"{error} So the engine takes only the prompts that the bundle was exported with.")
            return {}

    def _add_reuse(self, spec: RunSpec, settings: Settings) -> dict[str, EngineManifest]:
        """The model's own engine needs none of these either."""
        manifest = self.draft.manifest
        graphs = manifest.reuse_graphs(spec.graphs(manifest)[0], settings.source(self.variant))

        def check() -> Check:
            with open_pipeline(self.draft, spec) as pipeline, ExitStack() as cleanup:
                reuse = open_reuse(self.draft, pipeline.runners[0])
                assert reuse
                return check_graphs(self.draft, pipeline, cleanup.enter_context(reuse))

        try:
            return self._add_together(graphs, settings, check) if graphs else {}
        except BuildError as error:
            warn(f"{error} So the engine will run every frame whole.")
            return {}

    def _add_frames(self, frame: Size, settings: Settings) -> dict[str, EngineManifest]:
        graphs = FrameGraphs(self.draft.manifest, frame)
        spec = RunSpec(self.variant, "tensorrt", size=graphs.manifest.graph.size)

        def check() -> Check:
            with open_pipeline(self.draft, spec) as pipeline, FrameEngines.open(self.draft, frame) as engines:
                return check_frame_engines(self.draft, pipeline, engines, frame)

        try:
            return replace(self, variant=FP16)._add_together(graphs.graphs, settings, check)
        except BuildError as error:
            raise GateError(f"{error} No engine was written.", f"Leave out {opt.frame}.") from error

    def _add_together(
        self, graphs: Sequence[Graph], settings: Settings, checking: Callable[[], Check]
    ) -> dict[str, EngineManifest]:
        """Engines beside the model's own, which share one check. If that fails, none is kept."""
        try:
            built = [self._build(each, settings) for each in graphs]
            if (check := checking() if self.gpu else None) and not check.passed:
                raise BuildError(describe_failure(check))
        except BuildError:
            for graph in graphs:
                for name in (graph.engine(self.variant), graph.engine_record(self.variant)):
                    self.draft.stage(name).unlink(missing_ok=True)
            raise
        added = {}
        for graph, (manifest, network, kernels) in zip(graphs, built, strict=True):
            found = {"verified": check is not None, "check": check, "layers": read_layers(kernels, network)}
            added[graph.engine(self.variant)] = record = manifest.model_copy(update=found)
            self.draft.write_json(graph.engine_record(self.variant), record)
        return added

    @contextmanager
    def _logged(self) -> Iterator[Listener]:
        """The log has the name of a failure until all has passed, so an earlier engine keeps its own."""
        path = self.draft.path / self.variant.engine_log(failed=True)
        try:
            with build_log(self.library, path) as log:
                log(logging.INFO, f"vitexport {__version__}, {self.library}, on {self.gpu or 'no GPU'}")
                yield log
        except GateError as error:
            raise GateError(error.cause, f"TensorRT's log is {path}. {error.fix}") from error
        path.replace(self.draft.stage(self.variant.engine_log()))

    def _first_that_works(self, spec: RunSpec, first: Settings, log: Listener) -> list[EngineManifest]:
        # Weakly typed FP16 is built from fp32.onnx, which knows nothing of `keep_float`.
        keeps_float = self.precision == "fp16" and self.draft.manifest.keep_float.get("fp16")
        may_weaken = self.library.has_weak_typing and not (keeps_float or self.precision == "fp8")
        has_file = self._has_fallback_file(spec)
        settings = first = first.model_copy(update={"fallback_file": first.fallback_file and has_file})
        target, failed = self.library.target(self.gpu), list[FailedAttempt]()
        untried = first.fallbacks(target, may_weaken=may_weaken, has_fallback_file=has_file)
        while True:
            log(logging.INFO, f"Building {self.precision} with {settings}")
            try:
                manifests = self._attempt(spec, settings)
                break
            except BuildError as error:
                log(logging.ERROR, str(error))
                failed.append(FailedAttempt(settings=settings, cause=str(error)))
                if isinstance(error, ParseError):  # The parser knows of no optimization level.
                    untried = [each for each in untried if each.weak_typing != settings.weak_typing]
                if not (self.retry and untried):
                    raise self._giving_up(spec, failed, untried) from error
                settings = untried.pop(0)
                warn(f"{error} Trying again with {settings}.")
        if failed:
            warn(f"It worked with {settings}. The engine may be slower for it: time it with {call('bench')}.")
        for graph, manifest in zip(spec.graphs(self.draft.manifest), manifests, strict=True):
            record = manifest.model_copy(update={"failed_attempts": tuple(failed)})
            self.draft.write_json(graph.engine_record(self.variant), record)
        return manifests

    def _giving_up(
        self, spec: RunSpec, failed: Sequence[FailedAttempt], untried: Sequence[Settings]
    ) -> GateError:
        wider = None
        if self.precision != "fp32":
            wider = self.draft.call_to_build("fp32" if self.precision == "fp16" else "fp16", size=spec.size)
        others = "; ".join(str(each.settings) for each in failed[1:])
        fix = what_to_try(self.library.target(self.gpu), wider, untried)
        if self.variant == INT8 and not self._has_fallback_file(spec):
            fix += f" If an earlier release made this INT8, make it again: {self.draft.call_to_add('int8')}"
        return GateError(
            f"{failed[0].cause}{f' It also failed with: {others}.' * bool(others)} No engine was written.",
            fix,
        )

    def _has_fallback_file(self, spec: RunSpec) -> bool:
        first = spec.graphs(self.draft.manifest)[0]
        return self.variant == INT8 and first.onnx(INT8_FALLBACK) in self.draft.manifest.files

    def _attempt(self, spec: RunSpec, settings: Settings) -> list[EngineManifest]:
        """One for each of its graphs, which are verified together."""
        manifests, networks, plans = zip(
            *(self._build(each, settings) for each in spec.graphs(self.draft.manifest)), strict=True
        )
        check = None
        if self.gpu:
            with open_pipeline(self.draft, spec) as pipeline:
                check = check_on_references(self.draft, pipeline)
                engines = (each for each in pipeline.runners if isinstance(each, TensorRtRunner))
                inspected = [from_inspector(each.information()) for each in engines]
            plans = tuple(shown or logged for shown, logged in zip(inspected, plans, strict=True))
        layers = list(map(read_layers, plans, networks))
        self._require_sound(layers)
        if check and not check.passed:
            raise BuildError(describe_failure(check))
        return [
            manifest.model_copy(update={"verified": check is not None, "check": check, "layers": found})
            for manifest, found in zip(manifests, layers, strict=True)
        ]

    def _build(self, graph: Graph, settings: Settings) -> tuple[EngineManifest, Network, list[Kernel]]:
        draft, source = self.draft, graph.onnx(settings.source(self.variant))
        timings = cache.read_bytes() if (cache := draft.locate(TIMING_CACHE)).is_file() else b""
        if graph.frame:  # It is not listed, so the commit drops it.
            (path := draft.stage(source)).write_bytes(FrameGraphs(draft.manifest, graph.frame).onnx(graph))
        else:
            path = draft.file(source)
        built = build(self.library, self.gpu, path, graph, self.precision, settings, timings)
        (plan := draft.stage(graph.engine(self.variant))).write_bytes(built.plan)
        if built.timing_cache is not None:
            draft.stage(TIMING_CACHE).write_bytes(built.timing_cache)
        manifest = EngineManifest(
            precision=self.precision,
            library=self.library.name,
            version=self.library.version,
            gpu=self.gpu,
            source=source,
            source_sha256=str(draft.source_sha256(graph, settings.source(self.variant))),
            sha256=sha256(plan),
            random_weights=draft.manifest.random_weights,
            settings=settings,
        )
        draft.write_json(graph.engine_record(self.variant), manifest)
        return manifest, built.network, built.kernels

    def _require_sound(self, layers: Sequence[Layers]) -> None:
        if unscaled := sum(each.unscaled_sums for each in layers):
            raise BuildError(
                f"{self.library} stores the unscaled sums of {unscaled} INT8 products in FP16, "
                "where they can overflow."
            )
        if self.variant.form == "attention" and layers[0].kernels and not layers[0].quantized_attention:
            raise BuildError(f"{self.library} did not fuse the attention in INT8. {layers[0]}")
        # FP32 is left to its gate, which nothing narrower passes. A temporal encoder may have no INT8.
        if self.precision != "fp32" and layers[0].lacks(self.precision):
            raise BuildError(f"{self.library} built no layer in {self.precision.upper()}. {layers[0]}")
