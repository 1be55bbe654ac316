import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino
import pytest

import vitexport
from tests.support.graphs import normal, parse, random_convolution, run
from vitexport import GateError, MachineError
from vitexport.backends import openvino as backend
from vitexport.backends.openvino import core, restore_heads
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import FP32
from vitexport.graph import files
from vitexport.precision.int8.forms import cpu_form, make_integer_model
from vitexport.precision.int8.search import candidates


@pytest.mark.parametrize("fixture", ["vit_bundle", "t2t_bundle"])
def test_every_precision_holds_its_gate(fixture, request):
    report = vitexport.check(request.getfixturevalue(fixture), backend="openvino", threads=1)
    assert [(stage.precision, stage.backend, stage.passed) for stage in report.stages] == [
        (precision, "openvino", True) for precision in ("fp32", "fp16", "int8")
    ]
    assert "in OpenVINO" in report.stages[0].how


@pytest.mark.parametrize("seed", range(4))
def test_integer_convolutions_are_onnx_runtimes(seed, tmp_path):
    convolution, kernel = random_convolution(seed)
    body = f"a = {('Relu', 'Identity')[seed % 2]}(input) c = {convolution}(a, w, b) logits = Neg(c)"
    model = parse(
        f"g (float[1, 17, 16, 16] input) => (logits) {{ {body} }}",
        w=kernel * normal(16, 1, 1, 1),
        b=normal(16),
    )
    *images, x = (normal(1, 17, 16, 16, seed=seed) for seed in range(5))
    feeds = [{"input": each} for each in images]
    for_cpu = cpu_form(make_integer_model(model, next(candidates(model, (feeds[:2], feeds[2:]))).by_site))
    files.save(for_cpu, tmp_path / "int8-cpu.onnx")
    compiled = backend.compile_model(openvino, tmp_path / "int8-cpu.onnx", 1)
    assert backend.count_integer_kernels(compiled) == 1
    assert np.isclose(compiled([x])[0], run(for_cpu, x), atol=1e-4).mean() > 0.99, "but for tipped roundings"


def test_a_released_bundle_runs():
    assert vitexport.check(Path(__file__).parents[1] / "bundle/format_1", backend="openvino").passed


def test_int8_runs_as_integer_kernels_and_float_would_be_refused(vit_bundle, monkeypatch):
    compiled = {
        name: backend.compile_model(openvino, vit_bundle.file(name), 1)
        for name in ("int8-cpu.onnx", "fp32.onnx")
    }
    assert [backend.count_integer_kernels(each) for each in compiled.values()] == [12, 0]
    monkeypatch.setattr(backend, "compile_model", lambda *_: compiled["fp32.onnx"])
    with pytest.raises(MachineError, match="INT8 in float"):
        vitexport.load(vit_bundle, precision="int8", backend="openvino")


def test_wrong_outputs_are_refused_at_loading(vit_bundle, monkeypatch):
    infer = backend.OpenVinoRunner.infer
    monkeypatch.setattr(
        backend.OpenVinoRunner, "infer", lambda *given: {"logits": 1.001 * infer(*given)["logits"]}
    )
    with pytest.raises(GateError, match="Use `backend='cpu'`"):
        vitexport.load(vit_bundle, backend="openvino")


def test_threads_get_the_serial_results(vit_bundle):
    batches = vit_bundle.references()[0][:, None]
    with vitexport.load(vit_bundle, backend="openvino") as model, ThreadPoolExecutor(8) as pool:
        assert np.array_equal(list(pool.map(model.run, batches)), [model.run(batch) for batch in batches])


CLOSED_OUT_OF_ORDER = """
import signal, sys, vitexport
for model in [vitexport.load(sys.argv[1], backend="openvino") for _ in range(2)]:
    model.close()
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""


def test_a_signal_is_handled_after_two_models_are_closed(vit_bundle):
    child = subprocess.run([sys.executable, "-c", CLOSED_OUT_OF_ORDER, vit_bundle.path], capture_output=True)
    assert (child.returncode, child.stdout) == (0, b"handled\n")


def test_a_file_that_it_cannot_read_gives_its_reason(vit_bundle, tmp_path):
    (path := tmp_path / "fp32.onnx").write_bytes(b"not a model")
    with pytest.raises(MachineError, match=r"OpenVINO cannot load fp32\.onnx: (?!Exception|Check)\w"):
        backend.OpenVinoRunner(vit_bundle.manifest.graph, RunSpec(FP32, "openvino", 1), path)


def test_without_it_nothing_else_runs_in_its_place(vit_bundle, photos, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    outcome = cli("predict", vit_bundle.path, photos, "--backend", "openvino")
    assert (outcome.code, outcome.out, "vitexport[openvino]" in outcome.err) == (3, "", True)


@pytest.mark.parametrize(
    ("module", "name", "variable"),
    [("openvino", "openvino", "OPENVINO_TELEMETRY_OPTOUT"), ("onnxruntime", "cpu", "ORT_DISABLE_TELEMETRY")],
)
def test_telemetry_is_off_before_the_runtime_is_imported(module, name, variable, vit_bundle, tmp_path):
    (tmp_path / f"{module}.py").write_text(
        f"import os; print(os.environ.get({variable!r}), flush=True); os._exit(0)"
    )
    environment = {key: value for key, value in os.environ.items() if key != variable}
    command = [sys.executable, "-m", "vitexport", "check", vit_bundle.path, "--backend", name]
    # The fake in the working folder is found first.
    assert subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stdout == b"1\n"


def test_heads_are_given_their_usual_transposes(vit_bundle):
    import openvino

    model = core(openvino).read_model(vit_bundle.file("fp32.onnx"))
    assert (restore_heads(model), restore_heads(model)) == (vit_bundle.manifest.rewrites["stride_heads"], 0)
