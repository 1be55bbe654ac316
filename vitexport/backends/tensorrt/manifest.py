"""The JSON beside each engine. TensorRT cannot say why a plan does not load, so this is compared first."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from vitexport.backends.gpu import Gpu
from vitexport.backends.tensorrt.library import Library, load_library
from vitexport.backends.tensorrt.plan import Layers
from vitexport.backends.tensorrt.settings import Settings
from vitexport.bundle import BUILDABLE, Bundle, Check, Form, Graph, Record, Size, Variant, sha256
from vitexport.errors import InputError, call, warn
from vitexport.names import FASTEST, Precision
from vitexport.targets import BLACKWELL, RTX, STANDARD, Target


class FailedAttempt(Record):
    settings: Settings
    cause: str


class EngineManifest(Record):
    precision: Precision
    library: str
    version: str
    gpu: Gpu | None
    """None where TensorRT-RTX built it without one."""
    source: str
    source_sha256: str
    sha256: str
    random_weights: bool
    verified: bool = False
    check: Check | None = None
    settings: Settings = Settings()
    """Those that worked."""
    failed_attempts: tuple[FailedAttempt, ...] = ()
    layers: Layers | None = None

    @property
    def maker(self) -> str:
        return f"{Target(self.library, self.version)} on {self.gpu or 'no GPU'}"

    def library_here(self) -> Library:
        """The one that built it, or else whichever this machine has."""
        return load_library(*dict.fromkeys((self.library, STANDARD, RTX)))

    def fits(self, library: Library, gpu: Gpu) -> bool:
        generation = self.gpu.compute_capability if self.gpu else None
        is_for_one = (self.precision, self.library) == ("fp8", RTX)
        if is_for_one and gpu.compute_capability != (generation or BLACKWELL):
            return False
        builder = Target(self.library, self.version, generation)
        return library.target(gpu).loads_engines_of(builder)


class Fastest(Record):
    """The engine that won `tune` on this machine, which then runs by default."""

    precision: Precision
    form: Form | None = None
    gpu: Gpu
    milliseconds: dict[str, float]
    """Of each engine in the race."""


def fastest_engine(bundle: Bundle) -> Variant | None:
    try:
        found = Fastest.model_validate_json(bundle.locate(FASTEST).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        warn(f"{bundle.path / FASTEST} cannot be read. Write it again: {call('tune', str(bundle.path))}")
        return None
    return Variant(found.precision, form=found.form)


def has_engine(bundle: Bundle, variant: Variant, size: Size | None) -> bool:
    return bundle.locate(bundle.manifest.at(size).graph.engine(variant)).exists()


def built_sizes(bundle: Bundle, variant: Variant) -> list[Size | None]:
    return [size for size in bundle.manifest.sizes if has_engine(bundle, variant, size)]


def built_engines(bundle: Bundle, precision: Precision | None) -> list[Variant]:
    """Those that have an engine of some size: in any precision, or only in the one given."""
    return [each for each in BUILDABLE if precision in (None, each.precision) and built_sizes(bundle, each)]


def own_engines(bundle: Bundle, gpu: Gpu) -> list[Variant]:
    """Without those that came along from another machine, unless there are no others."""
    built = built_engines(bundle, None)
    foreign = {}
    for variant in built:
        graphs = [bundle.manifest.at(size).graph for size in built_sizes(bundle, variant)]
        with suppress(InputError):  # Loading it says what is wrong.
            records = [read_engine(bundle, each, variant)[1] for each in graphs]
            if not any(each.fits(each.library_here(), gpu) for each in records):
                foreign[variant] = graphs[0], records[0]
    if len(foreign) == len(built):
        return built
    for variant, (graph, manifest) in foreign.items():
        warn(
            f"{graph.engine(variant)} is passed over, since {manifest.maker} built it. "
            f"Rebuild it here: {bundle.call_to_build(variant.precision, variant.form)}"
        )
    return [each for each in built if each not in foreign]


def read_engine(bundle: Bundle, graph: Graph, variant: Variant) -> tuple[Path, EngineManifest]:
    """An engine that was built from the bundle's present ONNX file. Its own hash is not yet compared."""
    path, record = bundle.locate(graph.engine(variant)), bundle.locate(graph.engine_record(variant))
    if not path.exists():
        bundle.require(variant.precision)
        raise InputError(
            f"{bundle.path} has no {path.stem} engine.",
            f"Build it with: {call_to_build(bundle, graph, variant)}",
        )
    try:
        manifest = EngineManifest.model_validate_json(record.read_bytes())
    except (OSError, ValidationError) as error:
        raise unusable(bundle, graph, variant, "has no readable JSON beside it") from error
    if bundle.source_sha256(graph, manifest.settings.source(variant)) != manifest.source_sha256:
        raise unusable(
            bundle, graph, variant, f"was built from another {'export' if graph.frame else manifest.source}"
        )
    return path, manifest


def whole_engine(bundle: Bundle, graph: Graph, variant: Variant) -> tuple[Path, EngineManifest]:
    path, manifest = read_engine(bundle, graph, variant)
    if sha256(path) != manifest.sha256:
        raise unusable(bundle, graph, variant, "is damaged, or is not the engine that was built")
    return path, manifest


def call_to_build(bundle: Bundle, graph: Graph, variant: Variant) -> str:
    return bundle.call_to_build(variant.precision, variant.form, graph.size, graph.frame)


def unusable(bundle: Bundle, graph: Graph, variant: Variant, problem: str, detail: str = "") -> InputError:
    return InputError(
        f"{bundle.path / graph.engine(variant)} {problem}.{detail}",
        f"Rebuild it here: {call_to_build(bundle, graph, variant)}",
    )
