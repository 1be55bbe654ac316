"""docs/architecture.md: a new precision, back end, task or pass is one new file and one line."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import vitexport
from vitexport.bundle.names import TASKS

PRECISION = """
from vitexport.bundle.variants import Variant
from vitexport.stages.held_out import HeldOut
from vitexport.graph.files import load_fp32
from vitexport.stages.staging import write_model
from vitexport.verify.checks import enforce

def add(draft, conversion):
    variant = Variant("copy")
    write_model(draft, variant.onnx, load_fp32(draft))
    held_out = HeldOut(draft, conversion.data, draft.manifest.default_agreement)
    enforce(held_out.check_files(draft, variant, for_cpu=True), "Use FP32.")
"""
BACKEND = """
from onnx.reference import ReferenceEvaluator
from vitexport.backends.runner import Runner

class RUNNER(Runner):
    where = "ONNX's reference evaluator"

    def __init__(self, manifest, spec, path):
        super().__init__(manifest, spec, path)
        self._model = ReferenceEvaluator(str(path))

    def _infer(self, batch):
        return self._model.run(None, {self.input.name: batch})[0]
"""
TASK = """
from dataclasses import replace
from vitexport.tasks.regress import CloseValues
from vitexport.tasks.task import Task

class TASK(Task):
    def decode(self, output, into, top):
        return replace(into, values=[float(output.sum())])

    def agreement(self, anchors):
        return CloseValues(anchors)

    def captions(self, prediction):
        return [f"{prediction.values[0]:.1f} in all"]
"""
PASS = """
def count_nodes(model):
    return len(model.graph)
"""
ADDITIONS = {
    "stages/precisions/copy.py": (PRECISION, "bundle/names.py", '"int8", "fp8"', ', "copy"'),
    "backends/reference.py": (BACKEND, "bundle/names.py", '"tensorrt", "openvino"', ', "reference"'),
    "tasks/total.py": (TASK, "bundle/names.py", '"depth", "raw"', ', "total"'),
    "graph/passes/count_nodes.py": (PASS, "graph/optimize.py", '"add_norm_biases",', ' "count_nodes",'),
}
USE = """
import json, numpy, torch, vitexport
from vitexport.bundle.writing import editing
from vitexport.stages.precision import Conversion, add_precision

torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8, 8), torch.nn.Flatten())
bundle = vitexport.export(module, size=16, task="total", output="bundle")
with editing(bundle) as draft:
    add_precision(draft, "copy", Conversion())
    draft.commit()
report = vitexport.check(bundle, backend="reference")
model = vitexport.load(bundle, precision="copy", backend="reference")
image = numpy.zeros((16, 16, 3), "uint8")
wanted = module(torch.tensor(model.preprocess(image)[None])).sum().item()
print(json.dumps({
    "nodes": bundle.manifest.rewrites["count_nodes"],
    "checks": [(each.how, each.passed) for each in report.stages],
    "total": model.predict(image).values[0] / wanted,
}))
"""


def test_one_file_and_one_line_add_each(tmp_path):
    package = Path(shutil.copytree(Path(vitexport.__file__).parent, tmp_path / "vitexport"))
    shutil.copytree(Path(__file__).parents[1] / "calibration", tmp_path / "calibration")
    for name, (code, registry, after, entry) in ADDITIONS.items():
        (package / name).write_text(code)
        (package / registry).write_text((package / registry).read_text().replace(after, after + entry, 1))
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    child = subprocess.run([sys.executable, "-c", USE], capture_output=True, text=True, **there)
    assert child.returncode == 0, child.stderr
    found = json.loads(child.stdout)
    assert found["checks"] == [
        [f"{name}.onnx, in ONNX's reference evaluator", True] for name in ("fp32", "copy")
    ]
    assert (found["nodes"] >= 2, round(found["total"], 4)) == (True, 1)


def test_no_other_package_branches_on_a_task():
    """Where a model comes from, its task is named. Everywhere else, the task's class says what to do."""
    package, names = Path(vitexport.__file__).parent, "|".join(TASKS)
    branch = re.compile(rf"""(task\w* (==|!=|in|not in) [(\[]?.*|case )["']({names})["']""")
    files = (
        each
        for each in package.rglob("*.py")
        if each.relative_to(package).parts[0] not in ("tasks", "models")
    )
    assert [str(each) for each in files if branch.search(each.read_text())] == []
    assert branch.search('if manifest.task == "detect":')
