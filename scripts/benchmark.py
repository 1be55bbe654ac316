"""Speed at batch 1 beside the plain export and quantize_dynamic, and what quantizing costs.

Each table is one interleaved run, so only the ratios within a table mean anything.
"""

import argparse
import logging
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import vitexport
from vitexport.bundle.reading import open_bundle
from vitexport.evaluate.timing import time_interleaved
from vitexport.runtime.cpu import create_session

T2T, VIT = "t2t_vit_14", "vit_base_patch16_224"
PLAIN, OURS_FP32, OURS_INT8 = "plain export", "vitexport FP32", "vitexport INT8"
THROUGH_HF = "vitexport INT8, through hf:"
DYNAMIC, DYNAMIC_RAW = "quantize_dynamic", "quantize_dynamic, without onnxsim"


def make_files(name: str, folder: Path) -> None:
    """Our FP32 bundle, and the rivals' files from the same PyTorch module."""
    import onnx
    import onnxsim
    import torch
    from onnxruntime.quantization import quantize_dynamic

    from vitexport.models import built_in
    from vitexport.models.request import Request, Source

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Speed does not depend on the weights' values, so T2T-ViT needs no download.
    vitexport.export(name, output=folder, random_weights=name == T2T)
    module = built_in.load(Request(Source.parse(name), random_weights=name == T2T)).module
    example = (torch.zeros(1, 3, 224, 224),)
    program = torch.onnx.export(module, example, input_names=["input"], verbose=False)
    onnx.save(program.model_proto, folder / "raw.onnx")
    onnx.save(onnxsim.simplify(program.model_proto)[0], folder / "plain.onnx")
    if name == VIT:
        vitexport.export("hf:google/vit-base-patch16-224", output=folder / "hf")
        for source in ("plain", "raw"):
            model = onnx.load(folder / f"{source}.onnx")
            del model.graph.value_info[:]  # It transposes Gemm's weights and trips over their old shapes.
            target = folder / f"{source}-dynamic.onnx"
            quantize_dynamic(model, target, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)


def run_quantize(folder: Path, calib: Path | None) -> tuple[float, float]:
    """Seconds, and peak memory in GB."""
    command = [
        sys.executable,
        "-m",
        "vitexport",
        "quantize",
        str(folder),
        *(["--calib", str(calib)] if calib else []),
    ]
    start = time.perf_counter()
    child = os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit("vitexport quantize failed.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def race(title: str, folder: Path, files: dict[str, str], options: argparse.Namespace) -> dict[str, float]:
    feed = {"input": np.ascontiguousarray(open_bundle(folder).references()[0][:1])}
    sessions = [create_session(folder / file, options.threads) for file in files.values()]
    times = time_interleaved([partial(session.run, None, feed) for session in sessions], options.runs)
    medians = dict(zip(files, map(median, times), strict=True))
    print(f"\n| {title} | ms | speed |\n|---|--:|--:|")
    for name, milliseconds in medians.items():
        print(f"| {name} | {milliseconds:.1f} | {medians[PLAIN] / milliseconds:.2f}x |", flush=True)
    return medians


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    return f"{name[1] if name else platform.machine()}, {'with' if 'vnni' in info else 'without'} VNNI"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calib", type=Path, help="calibration pictures (default: the built-in photos)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{describe_cpu()}; {options.threads} threads; medians of {options.runs} runs", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        t2t, vit = Path(scratch, T2T), Path(scratch, VIT)
        # In a process of its own: a child's peak memory starts at its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.starmap(make_files, [(T2T, t2t), (VIT, vit)])
        run_quantize(t2t, options.calib)
        run_quantize(vit / "hf", options.calib)
        seconds, gigabytes = run_quantize(vit, options.calib)

        common = {PLAIN: "plain.onnx", OURS_FP32: "fp32.onnx", OURS_INT8: "int8-cpu.onnx"}
        rivals = {DYNAMIC: "plain-dynamic.onnx", DYNAMIC_RAW: "raw-dynamic.onnx"}
        small = race("T2T-ViT-14", t2t, common, options)
        base = race("ViT-B", vit, common | {THROUGH_HF: "hf/int8-cpu.onnx"} | rivals, options)

    results = [
        ("T2T-ViT-14 FP32 against the plain export", small[PLAIN] / small[OURS_FP32], ">=", 1.15),
        (
            "ViT-B INT8 against quantize_dynamic",
            min(base[DYNAMIC], base[DYNAMIC_RAW]) / base[OURS_INT8],
            ">=",
            1,
        ),
        ("ViT-B INT8 through hf: against the built-in", base[OURS_INT8] / base[THROUGH_HF], ">=", 0.9),
        ("Quantizing ViT-B, in FP32 inferences", 1000 * seconds / base[OURS_FP32], "<=", 2000),
        ("Quantizing ViT-B, peak GB", gigabytes, "<=", 3),
    ]
    met = [value >= target if sense == ">=" else value <= target for _, value, sense, target in results]
    print("\n| | measured | target | |\n|---|--:|--:|---|")
    for (name, value, sense, target), good in zip(results, met, strict=True):
        print(f"| {name} | {value:.3g} | {sense} {target} | {'met' if good else 'MISSED'} |")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
