"""The memory that one stage needs, measured in a process that holds nothing else."""

import json
import re
import subprocess
import sys
from dataclasses import astuple, replace
from pathlib import Path

from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, Variant, filled, open_bundle
from vitexport.crashes import BESIDE_THE_PACKAGE, PYTHON, Crash
from vitexport.errors import warn


def peak_megabytes(bundle: Bundle, spec: RunSpec, batch: int) -> float | None:
    """Resident host memory, over starting Python, loading the model and running a batch."""
    work = json.dumps([str(bundle.path.absolute()), batch, *astuple(spec)])
    child = subprocess.run([*PYTHON, __name__, work], cwd=BESIDE_THE_PACKAGE, capture_output=True, text=True)
    if child.returncode:
        crash = Crash(child.returncode, child.stderr)
        warn(f"The peak memory of {spec.precision} could not be measured ({crash}).")
        return None
    return int(child.stdout.split()[-1]) / 1e6


def own_peak_bytes() -> int:
    if sys.platform == "linux":  # Here getrusage would start from the parent's peak.
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        if found:
            return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    path, batch, variant, *rest, size = json.loads(sys.argv[1])
    spec = replace(RunSpec(Variant(*variant), *rest), size=size and tuple(size))
    with open_pipeline(bundle := open_bundle(path), spec) as pipeline:
        pipeline.run(filled(bundle.references(spec.size)[0][:batch], batch))
    sys.stdout.write(f"\n{own_peak_bytes()}\n")
