"""The fake's builder. A plan is a line of JSON, and then the ONNX file."""

import json
from pathlib import Path
from types import SimpleNamespace

try:
    from tests.support.fakes import parsing
except ImportError:  # The trial installs for a board have no onnx, so there a file is taken as it is.
    parsing = None


def fails(gpu, step, logger):
    if step in gpu.failing:
        logger.log(1, f"fake refuses to {step}")
    return step in gpu.failing


def start(gpu, logger):
    if fails(gpu, "initialize CUDA", logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")


class IOptimizationProfile:
    __slots__ = ("_batches",)

    def set_shape(self, name, smallest, usual, largest):
        if not (smallest <= usual <= largest and smallest[1:] == largest[1:]):
            raise RuntimeError("Shape provided for profile is inconsistent")
        self._batches = smallest[0], usual[0], largest[0]


class IBuilderConfig:
    __slots__ = (
        "_cache",
        "_flags",
        "_gpu",
        "_profiles",
        "_target",
        "_workspace",
        "builder_optimization_level",
        "num_compute_capabilities",
        "profiling_verbosity",
        "progress_monitor",
    )

    def __init__(self, gpu):
        self._gpu, self._flags, self._profiles, self._cache, self._workspace = gpu, {"TF32"}, [], None, None
        self._target, self.num_compute_capabilities = None, 0
        self.builder_optimization_level, self.profiling_verbosity = 3, None

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._batches)
        return -1 if "profile" in self._gpu.failing else len(self._profiles) - 1

    def set_compute_capability(self, target, index):
        self._target = target
        return index < self.num_compute_capabilities

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def set_memory_pool_limit(self, pool, size):
        self._workspace = size

    def create_timing_cache(self, blob):
        self._gpu.caches_offered.append(blob)
        return SimpleNamespace(blob=blob, serialize=lambda: b"timed")

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache if cache.blob in (b"", b"timed") or ignore_mismatch else None
        return self._cache is not None

    def get_timing_cache(self):
        return self._cache


class INetworkDefinition:
    __slots__ = ("_file", "_model", "_strong", "num_layers")

    def get_layer(self, index):
        if index:
            return SimpleNamespace(type="SOFTMAX")
        return SimpleNamespace(
            type="MATRIX_MULTIPLY", name="linear_0", get_input=self.get_input, get_output=self.get_input
        )

    def get_input(self, index):
        return SimpleNamespace(shape=(1, 16, 16))


class OnnxParser:
    __slots__ = ("_faults", "_network")

    def __init__(self, network, logger):
        self._network, self._faults = network, []

    @property
    def num_errors(self):
        return len(self._faults)

    def parse_from_file(self, path):
        return self.parse(Path(path).read_bytes(), path)

    def parse(self, model, path):
        network = self._network
        network._file, network.num_layers = Path(path), 1 + model.count(b'"\x07Softmax')
        network._model, self._faults = parsing.parse(model, path, self._version) if parsing else (model, [])
        self._faults += ["fake refuses to parse"] * ("parse" in self._gpu.failing)
        return not self._faults

    def get_error(self, index):
        return self._faults[index]


class Builder:
    __slots__ = ("_logger",)

    def __init__(self, logger):
        self._logger = logger
        start(self._gpu, logger)

    def create_network(self, flags):
        self._gpu.require(
            flags in ((0, 2) if self._major == 10 else (1,)), "a flag that means something else"
        )
        network = INetworkDefinition()
        network._strong = bool(flags)
        return None if fails(self._gpu, "make a network", self._logger) else network

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig(self._gpu)

    def build_serialized_network(self, network, config):
        gpu, flags, precision = self._gpu, config._flags, network._file.name[:4].rstrip(".")
        gpu.require(not (network._strong and flags & {"FP16", "INT8"}), "precision flags with strong typing")
        gpu.require(network._strong or precision != "int8" or "INT8" in flags, "Q/DQ without the INT8 flag")
        if not network._strong and precision != "int8":
            precision = "fp16" if "FP16" in flags else "fp32"
        gpu.builds.append(
            SimpleNamespace(
                file=network._file.name,
                strong=network._strong,
                flags=flags,
                workspace=config._workspace,
                level=config.builder_optimization_level,
                profiles=config._profiles,
                target=config._target,
            )
        )
        config.progress_monitor.phase_start("build", None, 2)
        self._logger.log(4, "fake chooses kernels")
        for severity, message in gpu.messages:
            self._logger.log(severity, message)
        gpu.during_build()
        if not config.progress_monitor.step_complete("build", 0) or fails(gpu, "build", self._logger):
            return None
        config.progress_monitor.phase_finish("build")
        header = {
            "profiles": config._profiles,
            "precision": precision,
            "attentions": network.num_layers - 1,
            "attention": "int8" if "attention" in network._file.name else "fp16",
            "detailed": config.profiling_verbosity == "DETAILED",
        }
        return json.dumps(header).encode() + b"\n" + network._model
