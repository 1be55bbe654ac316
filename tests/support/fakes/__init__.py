"""A fake for a GPU, the CUDA runtime and TensorRT. It is no evidence about real hardware.

It moves real bytes, holds work back until its stream is synchronized, and computes through ONNX Runtime
what NVIDIA's parser would have made of the file.
What would crash or corrupt on a GPU raises `Misuse`, and is also recorded, since clean-up may swallow that.
"""

import sys

from tests.support.fakes.cuda import Gpu, Misuse, Status, cuda_module
from tests.support.fakes.tensorrt import tensorrt_module

__all__ = ["Gpu", "Misuse", "Status", "cuda_module", "install", "modules", "tensorrt_module"]


def modules(gpu, version="10.3.0"):
    """A version of 1.x is TensorRT-RTX."""
    tensorrt = tensorrt_module(gpu, version)
    return {"cuda.bindings.runtime": cuda_module(gpu), "tensorrt": None, tensorrt.__name__: tensorrt}


def install(monkeypatch, version="10.3.0"):
    gpu = Gpu()
    if version.startswith("1."):
        gpu.capability = (8, 9)  # TensorRT-RTX does not serve a Jetson.
    for name, module in modules(gpu, version).items():
        monkeypatch.setitem(sys.modules, name, module)
    return gpu
