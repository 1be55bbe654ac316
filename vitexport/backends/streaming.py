"""ViViT's spatial and temporal encoders, run apart so that a time step is encoded once for all its clips."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from vitexport.backends.runner import Runner, RunSpec
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.reading import Floats, Pixels


class StreamingRunner(Runner):
    def __init__(self, manifest: Manifest, spec: RunSpec, open_part: Callable[[RunSpec], Runner]) -> None:
        super().__init__(manifest, spec, Path())
        with ExitStack() as cleanup:
            self.spatial, self.temporal = (cleanup.enter_context(open_part(part)) for part in spec.parts)
            self._cleanup = cleanup.pop_all()
        self.what, self.where = f"{self.spatial.what} and {self.temporal.what}", self.temporal.where
        self.fix_if_it_drifts = self.spatial.fix_if_it_drifts or self.temporal.fix_if_it_drifts
        self.step_frames = self.spatial.input.shape[1]

    @property
    def parts(self) -> list[Runner]:
        return [self.spatial, self.temporal]

    def _infer(self, batch: Pixels) -> Floats:
        vectors = self.spatial.run(batch.reshape(self.spatial.input.batched(-1)))
        return self.temporal.run(vectors.reshape(len(batch), -1, vectors.shape[-1]))

    def close(self) -> None:
        super().close()
        self._cleanup.close()


class StepCache:
    """For one run of overlapping clips. A frame is known by its identity, so the same arrays must recur."""

    def __init__(self, runner: StreamingRunner) -> None:
        self._runner = runner
        # Each step's frames are held too, or their ids could be given to others.
        self._steps: dict[tuple[int, ...], tuple[Sequence[Pixels], Floats]] = {}

    def run(self, frames: Sequence[Pixels]) -> Floats:
        """One clip's output. Only the time steps that no earlier clip had are encoded."""
        present, length = set(map(id, frames)), self._runner.step_frames
        self._steps = {key: step for key, step in self._steps.items() if present.issuperset(key)}
        vectors = []
        for step in (frames[start : start + length] for start in range(0, len(frames), length)):
            if (key := tuple(map(id, step))) not in self._steps:
                self._steps[key] = step, self._runner.spatial.run(np.stack(step)[None])[0]
            vectors.append(self._steps[key][1])
        return self._runner.temporal.run(np.stack(vectors)[None])[0]
