"""The fake's TensorRT 10, 11 and RTX. Its classes have the real ones' names, and no other members."""

from types import ModuleType, SimpleNamespace

from tests.support.fakes import building, running


def tensorrt_module(gpu, version):
    major = int(version.split(".")[0])
    flags = ["TF32", *(["FP16", "INT8"] if major in (8, 10) else [])]
    module = ModuleType("tensorrt_rtx" if major == 1 else "tensorrt")

    def with_machine(kind):
        return type(
            kind.__name__, (kind,), {"_gpu": gpu, "_major": major, "_version": version, "__slots__": ()}
        )

    vars(module).update(
        __version__=version,
        ILogger=type("ILogger", (), {"Severity": SimpleNamespace(ERROR=1)}),
        IProgressMonitor=type("IProgressMonitor", (), {}),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=int(major == 10)),
        BuilderFlag=_named(*flags),
        MemoryPoolType=_named("WORKSPACE"),
        ProfilingVerbosity=_named("DETAILED"),
        LayerInformationFormat=_named("JSON"),
        LayerType=_named("SOFTMAX", "MATRIX_MULTIPLY", "CONVOLUTION"),
        init_libnvinfer_plugins=lambda logger, namespace: gpu.calls.update(["init_libnvinfer_plugins"]),
        DataType=_named(*running.TYPES),
        Builder=with_machine(building.Builder),
        OnnxParser=with_machine(building.OnnxParser),
        Runtime=with_machine(running.Runtime),
    )
    if major == 1:
        module.CudaGraphStrategy = _named("WHOLE_GRAPH_CAPTURE")
        module.ComputeCapability = _named("SM75", "SM80", "SM86", "SM89", "SM120", "SM121")
    return module


def _named(*names):
    return SimpleNamespace(**{name: name for name in names})


CLASSES = [
    kind
    for part in (building, running)
    for kind in vars(part).values()
    if isinstance(kind, type) and kind.__module__ == part.__name__
]
