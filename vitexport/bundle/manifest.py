"""The whole of bundle.json. Released bundles must keep opening: add fields only with defaults."""

import math
from itertools import product
from typing import Any

from pydantic import Field, PositiveInt, computed_field, model_validator

from vitexport import names
from vitexport.bundle import records
from vitexport.bundle.graphs import MODEL, Graph, TensorSpec, TextTower, weights_name
from vitexport.bundle.migration import VECTOR_KEYS, migrated
from vitexport.bundle.preprocessing import Preprocessing, format_size, nearest
from vitexport.bundle.records import Check, File, Fp8, Merging, Quantization, Record, Size, Step, Streaming
from vitexport.bundle.reuse import Reuse
from vitexport.bundle.variants import BUILDABLE, CANDIDATES, FP32, INT8, UNMERGED, Variant
from vitexport.names import Medium, PipelineName, Precision, Scores, TaskName
from vitexport.targets import OLDEST

FORMAT_VERSION = 4
METADATA_KEY = "vitexport"


def size_key(task: TaskName) -> str:
    """The key of bundle.json that holds the length of a task's one vector."""
    return VECTOR_KEYS.get(task, f"{task}_size")


class Description(Record):
    """What each ONNX file of the whole model says about itself, as JSON in its metadata."""

    task: TaskName
    preprocessing: Preprocessing
    postprocessing: records.Postprocessing | None = None
    scores: Scores
    classes: PositiveInt | None = None
    labels: tuple[str, ...] | None = None
    class_ids: tuple[str, ...] | None = None


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    vitexport_version: str
    model: str
    weights: records.Weights
    graphs: tuple[Graph, ...] = Field(min_length=1)
    """Size by size. The first of each size takes the image."""
    preprocessing: Preprocessing
    """For the first size."""
    task: TaskName
    classes: PositiveInt | None
    embedding_size: PositiveInt | None = None
    """In place of `classes`, for a model without a classifier."""
    value_count: PositiveInt | None = None
    """In place of `classes`, for a regression model."""
    postprocessing: records.Postprocessing | None = None
    scores: Scores = "softmax"
    prompts: tuple[str, ...] | None = None
    """The texts that a zero-shot model's head was made from."""
    text: TextTower | None = None
    probes: tuple[tuple[int, ...], ...] = ()
    """The points and boxes with which the gates ask SAM about each image, as its decoder takes them."""
    labels: tuple[str, ...] | None = None
    class_ids: tuple[str, ...] | None = None
    """WordNet ids, in the order of the labels."""
    kept_output: str | None = None
    """Which of the module's outputs `keep_output` named."""
    opset: int = OLDEST.opset
    rewrites: dict[str, int] = Field(default_factory=dict)
    not_in_tensorrt: tuple[str, ...] = ()
    """Operators of the model that TensorRT lacks."""
    quantization: Quantization | None = None
    fp8: Fp8 | None = None
    keep_float: dict[Precision, tuple[str, ...]] = Field(default_factory=dict)
    """The names that `keep_float` gave, for each precision that had any."""
    merging: Merging | None = None
    reuse: dict[records.FileName, Reuse] = Field(default_factory=dict)
    """By the ONNX file that it stands in for on videos and cameras."""
    pruning: records.Pruning | None = None
    tuning: records.Tuning | None = None
    candidate_agreement: records.Fraction | None = None
    """The budget that the candidates for TensorRT were held to."""
    candidate_fingerprints: tuple[records.Fingerprint, ...] = ()
    """Of their images, where `quantization` is not there to hold them."""
    sampled_frames: PositiveInt | None = None
    """For a ViViT with uniform frame sampling, how many of a clip's frames it embeds."""
    fast_decoding: dict[Medium, Check] = Field(default_factory=dict)
    """How the model's outputs after fast decoding compared with those after exact decoding."""
    answer: records.AnswerCheck | None = None
    """None where the source brings no preprocessing of its own to run."""
    origins: dict[str, str] = Field(default_factory=dict)
    """Where each setting came from."""
    transform: str | None = None
    """The FILE.py:CALLABLE that states the preprocessing."""
    steps: tuple[Step, ...] = ()
    """How it was made, where its release recorded that."""
    files: dict[records.FileName, File] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        current = content if "graphs" in content else migrated(content)
        return {key: each for key, each in current.items() if key not in cls.model_computed_fields}

    @model_validator(mode="after")
    def _parts_agree(self) -> "Manifest":
        count = self.classes or self.value_count
        if any(each is not None and len(each) != count for each in (self.labels, self.class_ids)):
            raise ValueError(f"the labels do not number {count}")
        if len({each.name for each in self.graphs}) < len(self.graphs):
            raise ValueError("two graphs have one name")
        for graph in self.graphs:
            shapes = [each.shape for each in (*graph.inputs, *graph.outputs)]
            if len(shapes[0]) < 2 or not all(shapes):
                raise ValueError("a tensor lacks an axis")
            if not 0 < len(graph.batches) <= graph.batches[-1] <= records.MAX_BATCH:
                raise ValueError(f"the batch is not from 1 to {records.MAX_BATCH}")
        for sized in map(self.at, self.sizes):
            takes, preprocessing = sized.input, sized.preprocessing
            if (takes.shape[1:], takes.dtype) != (preprocessing.sample_shape, preprocessing.dtype):
                raise ValueError("the input's shape is not the preprocessing's size")
            if sized.graph.pipeline != "whole" or len(sized.graphs_of("streaming")) not in (0, 2):
                raise ValueError("a pipeline lacks a graph")
        key = size_key(self.task)
        if key in type(self).model_fields and getattr(self, key) != self.output_size:
            raise ValueError(f"{key} is not the {self.output_size} values that its graph gives")
        if self.streaming and (self.preprocessing.frames or 0.5) % self.streaming.step_frames:
            raise ValueError("a clip is not a whole number of time steps")
        return self

    @property
    def sizes(self) -> list[Size | None]:
        """The input sizes, by which graphs are told apart. With only one, that is None."""
        return list(dict.fromkeys(each.size for each in self.graphs))

    def at(self, size: Size | None) -> "Manifest":
        """As if the bundle had only that size, or by default its first."""
        graphs = tuple(each for each in self.graphs if each.size == (size or self.graph.size))
        preprocessing = graphs[0].preprocessing or self.preprocessing
        return self.model_copy(update={"graphs": graphs, "preprocessing": preprocessing})

    def takes_image(self, graph: Graph) -> bool:
        """Whether it is the first graph of its size, which stands for the model."""
        return graph == self.at(graph.size).graph

    def nearest(self, image: Size) -> "Manifest":
        """At the size whose proportions are nearest an image's."""
        choices = [each.preprocessing for each in self.graphs if each.preprocessing]
        return self.at(nearest(choices, image).size if choices else None)

    @property
    def graph(self) -> Graph:
        """The one that takes the image, at the first size. For most models it is the whole."""
        return self.graphs[0]

    @property
    def signature(self) -> Graph:
        """The whole model as its callers see it, without the tensors that stay inside."""
        graphs = self.graphs_of("whole") or [self.graph]
        inner = {each.name for graph in graphs for each in graph.outputs if each.on_device}
        inputs = tuple(each for graph in graphs for each in graph.inputs if each.name not in inner)
        outputs = tuple(each for graph in graphs for each in graph.outputs if not each.on_device)
        name = (
            self.graph.name if len(graphs) == 1 else format_size(size) if (size := self.graph.size) else MODEL
        )
        return self.graph.model_copy(update={"name": name, "inputs": inputs, "outputs": outputs})

    def graphs_of(self, pipeline: PipelineName, size: Size | None = None) -> list[Graph]:
        """In the order in which it calls them."""
        return [each for each in self.at(size).graphs if each.pipeline == pipeline]

    @property
    def pipelines(self) -> list[tuple[PipelineName, Size | None]]:
        """Each way to get from an input to the outputs."""
        return list(dict.fromkeys((each.pipeline, each.size) for each in self.graphs))

    # These three repeat the first graphs, for readers of bundle.json that want no more.
    @computed_field  # type: ignore[prop-decorator]
    @property
    def input(self) -> TensorSpec:
        return self.graph.inputs[0]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Without the batch. There are none where the model gives one vector, `logits`."""
        is_vector = getattr(self, size_key(self.task), None)
        return () if is_vector else tuple(each.of_a_sample() for each in self.signature.outputs)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def streaming(self) -> Streaming | None:
        for spatial in self.graphs_of("streaming")[:1]:
            return Streaming(step_frames=spatial.inputs[0].shape[1], width=spatial.outputs[0].shape[-1])
        return None

    @property
    def description(self) -> Description:
        return Description(**{name: getattr(self, name) for name in Description.model_fields})

    @property
    def output_size(self) -> int:
        """How many values the model gives for one sample."""
        return sum(math.prod(each.shape[1:]) for each in self.signature.outputs)

    def without_lossy_files(self) -> "Manifest":
        """It lists no files at all, until the exact ones are recorded again."""
        lossy = {"quantization", "fp8", "keep_float", "merging", "pruning", "reuse", "tuning"}
        lossy |= {"candidate_agreement", "candidate_fingerprints"}
        return Manifest.model_validate(self.model_dump(exclude={*lossy, "files", "format_version"}))

    def reuse_graphs(self, graph: Graph, variant: Variant = FP32) -> list[Graph]:
        reuse = self.reuse.get(graph.onnx(variant))
        return reuse.graphs(graph) if reuse else []

    def reuse_files(self, name: str) -> list[str]:
        """Those of the graphs that were made from that ONNX file."""
        return self.reuse[name].files(name) if name in self.reuse else []

    def merging_of(self, variant: Variant) -> Merging | None:
        return None if variant.form else self.merging

    def pruning_of(self, variant: Variant) -> records.Pruning | None:
        return None if variant.form else self.pruning

    def calibration_of(self, variant: Variant) -> Quantization | Fp8 | None:
        made: dict[str, Quantization | Fp8 | None] = {"int8": self.quantization, "fp8": self.fp8}
        return made.get(variant.name)

    @property
    def candidates(self) -> list[Variant]:
        return [each for each in CANDIDATES if self.has(each)]

    def has(self, variant: Variant) -> bool:
        return self.graph.onnx(variant) in self.files

    @property
    def possible_engines(self) -> list[tuple[Graph, Variant]]:
        graphs = [*self.graphs, *(each for graph in self.graphs for each in self.reuse_graphs(graph))]
        own = [(graph, variant) for variant in BUILDABLE for graph in graphs]
        return own + ([(self.text.graph, FP32)] if self.text else [])

    @property
    def class_names(self) -> tuple[str, ...]:
        """The labels, or without any the indices."""
        return self.labels or tuple(map(str, range(self.classes or 0)))

    @property
    def precisions(self) -> list[Precision]:
        return [precision for precision in names.PRECISIONS if self.has(Variant(precision))]

    @property
    def exact(self) -> Variant:
        """The one that gives PyTorch's outputs."""
        return UNMERGED if self.merging or self.pruning else FP32

    @property
    def default_agreement(self) -> float:
        """The budget for INT8 or FP8 where none is given: the one that was asked for before."""
        lossy = self.quantization or self.fp8 or self.merging or self.pruning
        return lossy.min_agreement if lossy else names.DEFAULT_MIN_AGREEMENT

    @property
    def has_fp16_scales(self) -> bool:
        """With them TensorRT stores a product's integer sums in FP16, where they overflow."""
        return self.quantization is not None and self.quantization.scale_type == "fp16"

    @property
    def random_weights(self) -> bool:
        return self.weights.origin == "random"

    @property
    def was_a_module(self) -> bool:
        """So its name does not say where to find it."""
        return self.weights.origin == "module" and ".py:" not in self.model

    @property
    def checkpoint(self) -> str | None:
        """The file of weights, if it was named beside the model, and is not the model's own folder."""
        weights = self.weights
        model = weights.started_from.model if weights.started_from else self.model
        is_own = weights.source == model.removeprefix("hf:")
        return weights.source if weights.origin == "checkpoint" and not is_own else None

    def size_of(self, name: str) -> int:
        """With external weights that it does not share."""
        return sum(self.files[each].size for each in (name, weights_name(name)) if each in self.files)

    @property
    def shown_files(self) -> list[str]:
        """Without weights that count towards one file's size. Shared ones follow their readers."""
        order, own = list(self.files), set(map(weights_name, self.files))
        shown = (name for name in order if name not in own)
        return sorted(shown, key=lambda it: (order.index(self.with_weights(it)[-1]), it.endswith(".data")))

    def with_weights(self, name: str) -> list[str]:
        """That file, and the one of its external weights if it has any."""
        weights = self.files[name].weights if name in self.files else None
        return [name, weights] if weights else [name]

    def after(self, step: Step) -> "Manifest":
        return self if self.steps[-1:] == (step,) else self.model_copy(update={"steps": (*self.steps, step)})

    @property
    def original(self) -> str:
        """What the model was before it was exported, and so what every check goes back to."""
        return "the original ONNX file" if self.weights.origin == "onnx" else "PyTorch"

    @property
    def untrained(self) -> tuple[str, ...]:
        """Parts of a model whose other weights are real."""
        return self.weights.started_from.untrained if self.weights.started_from else ()

    @property
    def complete(self) -> bool:
        variants = (FP32, self.exact, *map(Variant, self.precisions))
        needed = {self.at(size).graph.reference for size in self.sizes}
        files = product(self.graphs, variants, (False, True))
        needed |= {graph.onnx(variant, for_cpu=for_cpu) for graph, variant, for_cpu in files}
        needed |= {names.ANSWERS} if self.answer else set()
        needed |= set(self.text.files if self.text else ())
        needed |= {each for name in self.reuse for each in (name, *self.reuse_files(name))}
        needed |= {each.weights for each in self.files.values() if each.weights}
        int8_parts = {self.graph.onnx(INT8, for_cpu=each) in self.files for each in (False, True)}
        return needed <= set(self.files) and int8_parts == {bool(self.quantization)}
