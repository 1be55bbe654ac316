"""Real inputs for a factorised encoder's halves, on which FP16's ranges are measured."""

import math
from collections.abc import Sequence

from vitexport import progress
from vitexport.bundle.names import Half, onnx_name
from vitexport.bundle.reading import Bundle, Pixels
from vitexport.runtime.choice import open_file

_MOST_STEPS = 32


def inputs_of_halves(bundle: Bundle, batches: Sequence[Pixels]) -> dict[Half, list[Pixels]]:
    """What each half gets when the whole gets these: some of the time steps, and all of the vectors."""
    if not bundle.manifest.streaming:
        return {}
    spatial = bundle.manifest.of_half("spatial")
    clips = [clip.reshape(-1, *spatial.input.shape[1:]) for batch in batches for clip in batch]
    with open_file(spatial, "fp32", "cpu", bundle.file(onnx_name("fp32", "spatial")), None) as runner:
        vectors = [runner.run(steps)[None] for steps in progress.track(clips, "Encoding time steps")]
    stride = math.ceil(len(clips) * len(clips[0]) / _MOST_STEPS)
    return {"spatial": [step[None] for steps in clips for step in steps[::stride]], "temporal": vectors}
