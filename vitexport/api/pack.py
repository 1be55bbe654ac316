"""`vitexport.pack`."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

from vitexport.backends.choice import choose
from vitexport.backends.tensorrt.manifest import (
    built_engines,
    fastest_engine,
    has_engine,
    read_engine,
    require_whole,
    unusable,
)
from vitexport.backends.tensorrt.respelling import respelled
from vitexport.bundle import INT8, Bundle, Graph, StrPath, Variant, open_bundle
from vitexport.errors import InputError, opt, require_choice, warn
from vitexport.names import PRECISIONS, BackendOption, PackTarget, Precision
from vitexport.results import Result
from vitexport.serving import contents, deepstream, triton
from vitexport.serving.contents import Model, Packed, model_name
from vitexport.targets import OLDEST, STANDARD

_BACKENDS = {"triton": ("auto", "cpu", "cuda", "tensorrt"), "deepstream": ("auto", "tensorrt")}
_PREFERRED = {"triton": PRECISIONS, "deepstream": (*deepstream.PREFERRED, *PRECISIONS)}


@dataclass(frozen=True)
class Pack(Result):
    path: Path
    config: Path
    precision: Precision
    source: str
    """The bundle's file that it serves."""
    caveats: list[str]
    """Where the server will not do what vitexport does."""


def pack(
    bundle: StrPath,
    target: PackTarget,
    *,
    output: StrPath | None = None,
    name: str | None = None,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    graph: str | None = None,
) -> Pack:
    """Write the folder `output/name` for Triton or DeepStream: by default `target/` and the bundle's name.

    It holds a verified engine if the bundle has one, and otherwise the ONNX file. Without `precision`, Triton
    gets the most exact, and DeepStream the first of FP16, INT8 and FP32, unless `tune` has chosen an engine.
    It also holds the reference that `check_pack` needs. `graph` names one of a bundle's several, such as a
    size, and is added to the name.
    """
    require_choice("target", target, get_args(PackTarget))
    if backend not in _BACKENDS[target]:
        raise InputError(
            f"{target} is not packed for {backend}.", f"Choose from {', '.join(_BACKENDS[target])}."
        )
    opened = open_bundle(bundle)
    stem, chosen = model_name(name, opened.path), _graph(opened, graph)
    name, asked = stem + chosen.suffix, (opened, chosen, target, precision, backend)

    model = _engine(*asked) or _onnx_file(*asked)
    if model.precision == "fp8" and not model.engine:
        raise InputError(
            "FP8 is packed only as a verified engine.", f"Run {opened.call_to_build('fp8')} first."
        )
    on_cpu = target == "triton" and model.precision == "int8" and not model.engine
    if model.precision == "int8" and not on_cpu and opened.manifest.has_fp16_scales:
        raise InputError(
            f"{opened.path / chosen.onnx(INT8)} has FP16 scales, which overflow in TensorRT.",
            f"Run {opened.call_to_build('int8')} where vitexport[export] is installed.",
        )
    if target == "triton":
        packed = triton.contents(model, name, "tensorrt" if model.engine else "cpu" if on_cpu else backend)
    else:
        if (lacking := opened.manifest.not_in_tensorrt) and not model.engine:
            raise InputError(
                f"{OLDEST} lacks {'; '.join(lacking)}, so nvinfer would build no engine, or a wrong one.",
                f"On the board, run {opened.call_to_build(model.precision)}, and pack there if it passes.",
            )
        packed = deepstream.contents(model)
        if precision is None and model.precision == "fp32":
            warn(
                f"{opened.path} has no FP16 or INT8 {'engine' if model.engine else 'file'}, so DeepStream "
                f"gets FP32, the slowest. For FP16, run: {opened.call_to_build('fp16')}"
            )
    folder = Path(target if output is None else output) / name
    if folder.resolve().is_relative_to(opened.path.resolve()):
        raise InputError(f"{folder} is the bundle, or inside it.", f"Choose another place with {opt.output}.")
    served = Packed(
        target=target,
        precision=model.precision,
        form=model.form,
        for_tensorrt=target == "deepstream" or model.engine is not None,
        manifest=opened.manifest,
        graph=chosen.name,
    )
    files = {**packed.files, **served.files(opened)}
    # Triton too can hand an ONNX file to TensorRT.
    if not model.engine and (edited := respelled(model.files[0], keep_valid=not served.for_tensorrt)):
        files |= {name: edited for name, content in files.items() if content == model.files[0]}
    contents.write(replace(packed, files=files), folder)
    source = model.files[0].relative_to(opened.path).as_posix()
    return Pack(folder, folder / packed.config, model.precision, source, packed.caveats)


def _graph(bundle: Bundle, name: str | None) -> Graph:
    graphs = {each.name: each for each in bundle.manifest.graphs}
    if name is None and len(bundle.manifest.sizes) == 1:
        return bundle.manifest.graph
    if name not in graphs:
        problem = "has several sizes, and a pack serves one" if name is None else f"has no graph {name!r}"
        raise InputError(f"{bundle.path} {problem}.", f"Pass one of {', '.join(graphs)} as {opt.graph}.")
    return graphs[name]


def _engine(
    bundle: Bundle, graph: Graph, target: PackTarget, precision: Precision | None, backend: BackendOption
) -> Model | None:
    """The one that the server prefers, among those that it can load."""
    if backend not in ("auto", "tensorrt"):
        return None
    fastest, rank = fastest_engine(bundle), _PREFERRED[target].index
    built = (each for each in built_engines(bundle, precision) if has_engine(bundle, each, graph.size))
    for each in sorted(built, key=lambda one: (one != fastest, rank(one.precision))):
        path, manifest = read_engine(bundle, graph, each)
        if manifest.library == STANDARD and manifest.verified:
            require_whole(path, manifest, partial(unusable, bundle, graph, each))
            return Model(bundle.manifest.at(graph.size), graph, each.precision, [path], manifest, each.form)
        warn(f"{path} is passed over: only an engine of TensorRT itself, verified on a GPU, is packed.")
    if backend == "tensorrt":
        call = bundle.call_to_build(precision or "fp16", size=graph.size)
        raise InputError(
            f"{bundle.path} has no engine to pack.", f"On the machine that will serve it, run: {call}"
        )
    return None


def _onnx_file(
    bundle: Bundle, graph: Graph, target: PackTarget, precision: Precision | None, backend: BackendOption
) -> Model:
    specs = choose(bundle, precision, "cuda" if backend == "cuda" else "cpu")
    chosen = min((each.precision for each in specs), key=_PREFERRED[target].index)
    names = bundle.manifest.with_weights(graph.onnx(Variant(chosen), for_cpu=target == "triton"))
    return Model(bundle.manifest.at(graph.size), graph, chosen, list(map(bundle.file, names)), None)
