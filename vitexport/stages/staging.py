"""Steps that the stages share: putting a graph into a draft, and checking it there."""

import math
import shutil
from pathlib import Path

import onnx_ir as ir

from vitexport import progress
from vitexport.backends.choice import Opener, open_runner
from vitexport.backends.runner import RunSpec
from vitexport.bundle.names import REFERENCE
from vitexport.bundle.reading import Bundle, Pixels
from vitexport.bundle.variants import FP32, Variant
from vitexport.bundle.writing import Draft, creating
from vitexport.graph import files, opsets
from vitexport.graph.tensorrt_support import respell_attributes
from vitexport.verify.checks import check_on_references, enforce

OUR_FAULT = "This is a fault in the exporter or in vitexport: please report it."
_MOST_STEPS = 32


def write_model(draft: Draft, name: str, model: ir.Model) -> None:
    model = opsets.lowered(model, draft.manifest.opset)
    respell_attributes(model)
    files.save(model, draft.stage(name))
    del model  # Validation loads a copy of its own.
    files.validate(draft.stage(name))
    draft.record(name)


def check_file(draft: Draft, variant: Variant, fix: str, open_with: Opener = open_runner) -> None:
    """On the stored images, by a fixed gate. A pass is recorded with the file, and a failure is raised."""
    with open_with(draft, RunSpec(variant)) as runner:
        draft.annotate(variant.onnx, enforce(check_on_references(draft, runner), fix))


def exact_copy(bundle: Bundle, folder: Path) -> Bundle:
    """As it was first exported, with nothing lossy."""
    with creating(folder, bundle.manifest.without_lossy_files()) as draft:
        shutil.copyfile(bundle.file(REFERENCE), draft.stage(REFERENCE))
        draft.record(REFERENCE)
        for variant in draft.manifest.variants("fp32"):
            for part in variant.parts:
                write_model(
                    draft, part.onnx, files.load_fp32(bundle, bundle.manifest.exact if part == FP32 else part)
                )
            check_file(draft, variant, OUR_FAULT)
        return draft.commit()


def inputs_by_part(bundle: Bundle, variant: Variant, batches: list[Pixels]) -> dict[Variant, list[Pixels]]:
    """What each part gets. Of two encoders, that is some of the time steps, and all of the vectors."""
    if not variant.streaming:
        return {variant: batches}
    with open_runner(bundle, RunSpec(Variant("fp32", "spatial"))) as runner:
        clips = [clip.reshape(runner.input.batched(-1)) for batch in batches for clip in batch]
        vectors = [runner.run(steps)[None] for steps in progress.track(clips, "Encoding time steps")]
    stride = math.ceil(len(clips) * len(clips[0]) / _MOST_STEPS)
    some_steps = [step[None] for steps in clips for step in steps[::stride]]
    return dict(zip(variant.parts, (some_steps, vectors), strict=True))
