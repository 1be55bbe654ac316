"""An ONNX file to a checked engine, by other settings if the first ones fail."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from vitexport import __version__
from vitexport.backends.choice import open_runner
from vitexport.backends.gpu import Gpu
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.build import BuildError, ParseError, build, build_log
from vitexport.backends.tensorrt.kernels import Kernel, from_inspector
from vitexport.backends.tensorrt.library import Library, Listener
from vitexport.backends.tensorrt.manifest import EngineManifest, FailedAttempt
from vitexport.backends.tensorrt.plan import Layers, Network, read_layers
from vitexport.backends.tensorrt.run import TensorRtRunner
from vitexport.backends.tensorrt.settings import Settings, what_to_try
from vitexport.bundle.names import TIMING_CACHE, Precision
from vitexport.bundle.reading import sha256
from vitexport.bundle.variants import Form, Variant
from vitexport.bundle.writing import Draft
from vitexport.errors import GateError, warn
from vitexport.verify.checks import check_on_references, describe_failure


@dataclass(frozen=True)
class EngineJob:
    draft: Draft
    library: Library
    gpu: Gpu | None
    precision: Precision
    retry: bool
    form: Form | None = None

    @property
    def _whole(self) -> Variant:
        return Variant(self.precision, form=self.form)

    def add(self, settings: Settings) -> dict[str, EngineManifest]:
        """By file name: the whole model's engine, and then its two encoders' if it streams."""
        built: dict[str, EngineManifest] = {}
        with self._logged() as log:
            for variant in self.draft.manifest.variants(self.precision, self.form):
                manifests = self._first_that_works(variant, settings, log)
                built |= dict(zip((part.engine for part in variant.parts), manifests, strict=True))
                settings = manifests[0].settings
        return built

    @contextmanager
    def _logged(self) -> Iterator[Listener]:
        """The log has the name of a failure until all has passed, so an earlier engine keeps its own."""
        path = self.draft.path / self._whole.engine_log(failed=True)
        try:
            with build_log(self.library, path) as log:
                log(logging.INFO, f"vitexport {__version__}, {self.library}, on {self.gpu or 'no GPU'}")
                yield log
        except GateError as error:
            raise GateError(error.cause, f"TensorRT's log is {path}. {error.fix}") from error
        path.replace(self.draft.stage(self._whole.engine_log()))

    def _first_that_works(self, variant: Variant, first: Settings, log: Listener) -> list[EngineManifest]:
        # Weakly typed FP16 is built from fp32.onnx, which knows nothing of `keep_float`.
        is_typed = self.precision == "fp8" or (
            self.precision == "fp16" and self.draft.manifest.keep_float.get("fp16")
        )
        may_weaken = self.library.has_weak_typing and not is_typed
        has_file = self._has_fallback_file(variant)
        settings = first = first.model_copy(update={"fallback_file": first.fallback_file and has_file})
        target, failed = self.library.target(self.gpu), list[FailedAttempt]()
        untried = first.fallbacks(target, may_weaken=may_weaken, has_fallback_file=has_file)
        while True:
            log(logging.INFO, f"Building {self.precision} with {settings}")
            try:
                manifests = self._attempt(variant, settings)
                break
            except BuildError as error:
                log(logging.ERROR, str(error))
                failed.append(FailedAttempt(settings=settings, cause=str(error)))
                if isinstance(error, ParseError):  # The parser knows of no optimization level.
                    untried = [each for each in untried if each.weak_typing != settings.weak_typing]
                if not (self.retry and untried):
                    raise self._giving_up(failed, untried) from error
                settings = untried.pop(0)
                warn(f"{error} Trying again with {settings}.")
        if failed:
            warn(f"It worked with {settings}. The engine may be slower for it: time it with `bench()`.")
        for part, manifest in zip(variant.parts, manifests, strict=True):
            self.draft.write_json(
                part.engine_manifest, manifest.model_copy(update={"failed_attempts": tuple(failed)})
            )
        return manifests

    def _giving_up(self, failed: Sequence[FailedAttempt], untried: Sequence[Settings]) -> GateError:
        wider = None
        if self.precision != "fp32":
            wider = self.draft.call_to_build("fp32" if self.precision == "fp16" else "fp16")
        others = "; ".join(str(each.settings) for each in failed[1:])
        fix = what_to_try(self.library.target(self.gpu), wider, untried)
        if self._whole.name == "int8" and not self._has_fallback_file(self._whole):
            fix += f" If an earlier release made this INT8, make it again: {self.draft.call_to_add('int8')}"
        return GateError(
            f"{failed[0].cause}{f' It also failed with: {others}.' * bool(others)} No engine was written.",
            fix,
        )

    def _has_fallback_file(self, variant: Variant) -> bool:
        return replace(variant, fallback=True).onnx in self.draft.manifest.files

    def _attempt(self, variant: Variant, settings: Settings) -> list[EngineManifest]:
        """One for each of its parts, which are verified together."""
        manifests, networks, plans = zip(
            *(self._build(part, settings) for part in variant.parts), strict=True
        )
        check = None
        if self.gpu:
            with open_runner(self.draft, RunSpec(variant, "tensorrt")) as runner:
                check = check_on_references(self.draft, runner)
                engines = (each for each in runner.parts if isinstance(each, TensorRtRunner))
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

    def _build(self, part: Variant, settings: Settings) -> tuple[EngineManifest, Network, list[Kernel]]:
        draft, source = self.draft, settings.source(part).onnx
        timings = cache.read_bytes() if (cache := draft.locate(TIMING_CACHE)).is_file() else b""
        takes, _ = draft.manifest.tensors(part)
        built = build(self.library, self.gpu, draft.file(source), takes, self.precision, settings, timings)
        (plan := draft.stage(part.engine)).write_bytes(built.plan)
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
            half=part.encoder,
            settings=settings,
        )
        draft.write_json(part.engine_manifest, manifest)
        return manifest, built.network, built.kernels

    def _require_sound(self, layers: Sequence[Layers]) -> None:
        if unscaled := sum(each.unscaled_sums for each in layers):
            raise BuildError(
                f"{self.library} stores the unscaled sums of {unscaled} INT8 products in FP16, "
                "where they can overflow."
            )
        if self.form == "attention" and layers[0].kernels and not layers[0].quantized_attention:
            raise BuildError(f"{self.library} did not fuse the attention in INT8. {layers[0]}")
        # FP32 is left to its gate, which nothing narrower passes. A temporal encoder may have no INT8.
        if self.precision != "fp32" and layers[0].lacks(self.precision):
            raise BuildError(f"{self.library} built no layer in {self.precision.upper()}. {layers[0]}")
