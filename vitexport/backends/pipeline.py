"""How a model's graphs are called, and what is kept between calls. Gates, timing and predictors run one."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vitexport.backends.reuse import ReuseGraphs, TokenCache
from vitexport.backends.runner import Closable, Feeds, Runner, RunSpec, Tensor, closed
from vitexport.backends.tensorrt.cuda import DeviceArray
from vitexport.bundle import Array, Graph, Manifest, Pixels, Tensors, filled
from vitexport.errors import InputError
from vitexport.media.changes import by_patch, cell_means
from vitexport.names import PROMPT, PipelineName

Batch = ArrayLike | Mapping[str, ArrayLike]
"""Preprocessed samples, or the graph's inputs by name. One that has a default may be left out."""
_IMAGES_KEPT = 4


class State(NamedTuple):
    """What is kept between the frames or clips of one video or camera."""

    run: Callable[[Any, float], Tensors]
    """It is given each in order, with its time, and gives its outputs."""
    tokens: TokenCache | None = None


def stacked(samples: Sequence[Any]) -> Any:
    """Along a new first axis. A clip is a list of frames. What is all on the GPU stays there."""
    parts = [stacked(each) if isinstance(each, list) else each for each in samples]
    if not all(isinstance(each, DeviceArray) for each in parts):
        return np.array(list(map(np.asarray, parts)))
    blocks = [block for each in parts for block in each.blocks]
    return DeviceArray(blocks, (len(parts), *parts[0].shape), parts[0].dtype)


def _feeds(graph: Graph, inputs: Mapping[str, Any]) -> Feeds:
    first, *others = graph.inputs
    if not isinstance(pixels := inputs[first.name], DeviceArray):
        return graph.feeds(inputs)
    rows = max(len(pixels), graph.batches[0])  # Those that only fill the batch keep what they last held.
    defaults = {each.name: filled(each.usual[None], rows) for each in others}
    return {first.name: replace(pixels, shape=first.batched(rows)), **defaults}


class Pipeline(Closable):
    """One graph, called once for each batch. A subclass calls several."""

    def __init__(
        self, manifest: Manifest, spec: RunSpec, runners: Sequence[Runner], signature: Graph | None = None
    ) -> None:
        """It takes over the runners, of which there is one for each of its graphs."""
        self.manifest, self.spec, self.runners = manifest.at(spec.size), spec, runners
        self.signature = signature or self.manifest.signature
        """What it takes and gives."""
        self.input, self.merging = self.manifest.input, manifest.merging_of(spec.variant)
        self.overlaps = runners[0].overlaps and len(runners) == 1
        self.fix_if_it_drifts = next(filter(None, (each.fix_if_it_drifts for each in runners)), None)
        self._is_closed = False

    @property
    def how(self) -> str:
        """What really runs, in words."""
        files, last = " and ".join(each.what for each in self.runners), self.runners[-1]
        pruning = self.manifest.pruning_of(self.spec.variant)
        less = f", merging {self.merging}" if self.merging else f", pruned to {pruning}" if pruning else ""
        return f"{files}{last.note}, in {last.where}{less}"

    @property
    def usual_hop(self) -> int:
        """The frames between one clip and the next: half a clip."""
        return (self.manifest.preprocessing.frames or 1) // 2 or 1

    def run(self, batch: Batch) -> dict[str, Array]:
        """Any number of samples, whatever batch size the model was exported with."""
        inputs, largest = self._accept(batch), self.input.batches[-1]
        parts = [
            self._infer({name: each[first : first + largest] for name, each in inputs.items()})
            for first in range(0, len(inputs[self.input.name]), largest)
        ]
        empty = {each.name: np.empty(each.batched(0), each.dtype) for each in self.signature.outputs}
        return {name: np.concatenate([each[name] for each in (empty, *parts)]) for name in empty}

    def probe(self, batch: Batch) -> dict[str, Array]:
        """What the gates compare, for a batch of images."""
        return self.run(batch)

    def start(self, batch: Batch) -> Callable[[], dict[str, Array]]:
        """Up to the largest batch. What it returns waits for the outputs."""
        inputs = self._accept(batch)
        if not self.overlaps:
            outputs = self._infer(inputs)
            return lambda: outputs
        wait = self.runners[0].start(_feeds(self.manifest.graph, inputs))
        return lambda: self._first(wait(), len(inputs[self.input.name]))

    def new_state(self, reuse: ReuseGraphs | None = None) -> State | None:
        """None where nothing is kept between calls, so that samples of any source may share a batch."""
        if reuse is None:
            return None
        tokens = TokenCache(reuse, self.runners[0])

        def run(sample: Any, time: float) -> Tensors:
            outputs = self._first(self._reusing(tokens, sample, time), 1)
            return {name: each[0, ...].copy() for name, each in outputs.items()}  # They may be given again.

        return State(run, tokens)

    def by_graph(self) -> list["Pipeline"]:
        """Itself, and where it calls several graphs, one for each of them alone. They share its runners."""
        return [self, *map(self.alone, self.runners)] if len(self.runners) > 1 else [self]

    def alone(self, runner: Runner) -> "Pipeline":
        """One of its graphs, with all of that one's outputs."""
        own = self.manifest.model_copy(update={"graphs": (runner.graph,)})
        return Pipeline(own, self.spec, [runner], runner.graph)

    def close(self) -> None:
        self._is_closed = True
        for runner in self.runners:
            runner.close()

    def _infer(self, inputs: Tensors) -> dict[str, Array]:
        outputs = self.runners[0].infer(_feeds(self.manifest.graph, inputs))
        return self._first(outputs, len(inputs[self.input.name]))

    def _reusing(self, tokens: TokenCache, sample: Any, time: float) -> Feeds:
        """The outputs of the first graph."""
        if self._is_closed:
            raise closed()
        graph, patch, preprocessing = (
            self.runners[0].graph,
            tokens.settings.patch,
            self.manifest.preprocessing,
        )
        means = [
            cell_means(each, preprocessing, patch) if isinstance(each, np.ndarray) else each.cells
            for each in (sample if isinstance(sample, list) else [sample])
        ]
        feeds = _feeds(graph, {graph.inputs[0].name: stacked([sample])})
        return tokens.infer(feeds, by_patch(np.concatenate(means), patch), time)

    def _first(self, outputs: Feeds, count: int) -> dict[str, Array]:
        """On the host, and without the samples that only filled the batch."""
        return {each.name: np.asarray(outputs[each.name])[:count] for each in self.signature.outputs}

    def _accept(self, batch: Batch) -> dict[str, Any]:
        if self._is_closed:
            raise closed()
        takes, names = self.signature.inputs, [each.name for each in self.signature.inputs]
        given = batch if isinstance(batch, Mapping) else {self.input.name: batch}
        if isinstance(batch, DeviceArray):  # Only our own engine gives one.
            return {self.input.name: batch}
        inputs = {name: np.asarray(each) for name, each in given.items()}
        if not {each.name for each in takes if each.default is None} <= set(inputs) <= set(names):
            raise InputError(f"The model takes {', '.join(names)}, not {list(inputs)}.", "Use those names.")
        for each in (each for each in takes if each.name in inputs):
            values, kind = inputs[each.name], {"float32": "f", "int64": "i"}.get(each.dtype)
            is_of_its_type = values.dtype.kind == kind or values.dtype == each.dtype
            if values.shape != (*inputs[names[0]].shape[:1], *each.shape[1:]) or not is_of_its_type:
                shape, role = ", ".join(map(str, each.shape[1:])), f" as {each.name}" * (len(names) > 1)
                raise InputError(
                    f"The model takes {'float' if kind == 'f' else each.dtype} batches "
                    f"of shape (N, {shape}){role}, not {values.dtype} of shape {values.shape}.",
                    "Stack the results of preprocess(), or pass images to predict().",
                )
        return inputs


class Streaming(Pipeline):
    """ViViT's spatial and temporal encoders, run apart so that a time step is encoded once for all clips."""

    @property
    def usual_hop(self) -> int:
        """One time step, which costs hardly more than any other hop."""
        return self.runners[0].graph.inputs[0].shape[1]

    def new_state(self, reuse: ReuseGraphs | None = None) -> State:
        # A frame is known by its identity. Steps hold their frames, or the ids could be given to others.
        encoded: dict[tuple[int, ...], tuple[Sequence[Pixels], Tensor]] = {}
        tokens = TokenCache(reuse, self.runners[0]) if reuse else None
        (vector,) = self.runners[0].graph.outputs

        def encode(step: list[Pixels], time: float) -> Tensor:
            return self._reusing(tokens, step, time)[vector.name] if tokens else self._encode(step)

        def run(frames: Sequence[Pixels], time: float) -> Tensors:
            if self._is_closed:
                raise closed()
            present, length = set(map(id, frames)), self.usual_hop
            for key in [key for key in encoded if not present.issuperset(key)]:
                del encoded[key]
            vectors = []
            for step in (frames[first : first + length] for first in range(0, len(frames), length)):
                if (key := tuple(map(id, step))) not in encoded:
                    encoded[key] = step, encode(list(step), time)
                vectors.append(encoded[key][1])
            return self._classify(vectors)

        return State(run, tokens)

    def _infer(self, inputs: Tensors) -> dict[str, Array]:
        clips = (np.split(clip, len(clip) // self.usual_hop) for clip in inputs[self.input.name])
        found = [self._classify(list(map(self._encode, steps))) for steps in clips]
        return {name: np.stack([each[name] for each in found]) for name in found[0]}

    def _encode(self, step: Pixels | list[Pixels]) -> Tensor:
        spatial = self.runners[0]
        (vector,) = spatial.infer(_feeds(spatial.graph, {self.input.name: stacked([step])})).values()
        return vector

    def _classify(self, vectors: Sequence[Tensor]) -> Tensors:
        temporal = self.runners[1]
        (takes,) = temporal.graph.inputs
        outputs = temporal.infer({takes.name: temporal.concatenate(vectors, takes.shape)})
        return {name: each[0] for name, each in outputs.items()}


class Prompted(Pipeline):
    """SAM's encoder and decoder. The last few images' embeddings are kept for their next prompts."""

    def __init__(self, manifest: Manifest, spec: RunSpec, runners: Sequence[Runner]) -> None:
        super().__init__(manifest, spec, runners)
        self._recent = deque[tuple[Pixels, Feeds]](maxlen=_IMAGES_KEPT)

    def probe(self, batch: Batch) -> dict[str, Array]:
        """With an axis for the bundle's probes."""
        probes = np.array(self.manifest.probes, np.float32).reshape(-1, *self.signature.inputs[1].shape)
        found = [
            [self._infer({self.input.name: image[None], PROMPT: each}) for each in probes]
            for image in self._accept(batch)[self.input.name]
        ]
        return {name: np.array([[each[name][0] for each in row] for row in found]) for name in found[0][0]}

    def close(self) -> None:
        self._recent.clear()
        super().close()

    def _infer(self, inputs: Tensors) -> dict[str, Array]:
        """Without a prompt it is only being timed, so nothing is reused."""
        pixels, decoder = inputs[self.input.name], self.runners[1]
        embeddings = self._embeddings(pixels) if PROMPT in inputs else self._encode(pixels)
        prompt = np.ascontiguousarray(inputs.get(PROMPT, self.signature.inputs[1].usual[None]), np.float32)
        return self._first(decoder.infer({PROMPT: prompt, **embeddings}), 1)

    def _embeddings(self, pixels: Pixels) -> Feeds:
        for known, embeddings in self._recent.copy():  # Another thread may add one meanwhile.
            if np.array_equal(known, pixels):
                return embeddings
        self._recent.appendleft((pixels.copy(), embeddings := self._encode(pixels)))
        return embeddings

    def _encode(self, pixels: Pixels) -> Feeds:
        return self.runners[0].infer(self.manifest.graph.feeds(pixels))


def pipeline_class(manifest: Manifest, name: PipelineName) -> type[Pipeline]:
    return Streaming if name == "streaming" else Prompted if manifest.probes else Pipeline
