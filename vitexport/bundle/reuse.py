"""What a bundle records of token reuse, for each ONNX file that has held its gate with it."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from vitexport.bundle.graphs import MODEL, Graph, TensorSpec
from vitexport.bundle.records import Check, Fraction, Record, Size
from vitexport.names import NEXT, PATCHES


class Reuse(Record):
    videos: str
    """What it was searched and gated on."""
    min_agreement: Fraction
    patch: Size
    threshold: PositiveFloat
    """The grey levels by which a part of a patch must differ for the patch to have changed."""
    margin: Annotated[float, Field(ge=1)] = 1.0
    """At least so many patches are computed for each that has changed."""
    patches: tuple[PositiveInt, ...] = ()
    """How many each of its graphs computes, the fewest first. With none, it only skips unchanged frames."""
    state: tuple[TensorSpec, ...] = ()
    refusal: str | None = None
    """Why the model has no such graphs."""
    work: float = 1.0
    """The fraction of the patches that were computed on the held-out frames."""
    check: Check | None = None

    def graphs(self, plain: Graph) -> list[Graph]:
        """One for each number of patches, and last the one for all of them, which starts the state."""
        prefix = "" if plain.name == MODEL else f"{plain.name}-"

        def graph(name: object, *inputs: TensorSpec) -> Graph:
            state = (
                each.model_copy(update={"name": NEXT + each.name, "on_device": True, "updates": each.name})
                for each in self.state
            )
            ends = {"inputs": (*plain.inputs, *inputs), "outputs": (*plain.outputs, *state)}
            return plain.model_copy(update={"name": f"{prefix}reuse-{name}", **ends})

        places = [TensorSpec(name=PATCHES, dtype="int64", shape=(1, count)) for count in self.patches]
        return [*(graph(each.shape[1], each, *self.state) for each in places), graph("all")] if places else []

    def files(self, plain: str) -> list[str]:
        """Of those graphs, by the name of the ONNX file that they were made from."""
        counts = [*self.patches, "all"] if self.patches else []
        return [f"{plain.removesuffix('.onnx')}-reuse-{each}.onnx" for each in counts]

    def __str__(self) -> str:
        what = f"{self.margin:g} times the patches that change" if self.patches else "the frames that change"
        return f"{what} by over {self.threshold:g} grey levels"
