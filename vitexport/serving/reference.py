"""What a pack carries so that the model can be checked where it is served, without the bundle."""

from pathlib import Path

from pydantic import ValidationError, model_validator

from vitexport.bundle.graphs import MODEL, Graph
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import PACK_CHECK, PackTarget, Precision
from vitexport.bundle.reading import Bundle
from vitexport.bundle.records import Record, first_fault
from vitexport.bundle.variants import Form, Variant
from vitexport.errors import InputError, call


class Packed(Record):
    """Which of a bundle's models a pack serves. The manifest holds the limits of its gate."""

    target: PackTarget
    precision: Precision
    form: Form | None
    for_tensorrt: bool
    manifest: Manifest
    graph: str = MODEL

    @property
    def served(self) -> Graph:
        return next(each for each in self.manifest.graphs if each.name == self.graph)

    @property
    def reference(self) -> str:
        return self.manifest.at(self.served.size).graph.reference

    @model_validator(mode="after")
    def _has_its_graph(self) -> "Packed":
        if self.graph not in (each.name for each in self.manifest.graphs):
            raise ValueError("the manifest has no such graph")
        return self

    @property
    def variant(self) -> Variant:
        return Variant(self.precision, self.form)

    def files(self, bundle: Bundle) -> dict[str, str | Path]:
        return {
            PACK_CHECK: self.model_dump_json(indent=1) + "\n",
            self.reference: bundle.file(self.reference),
        }


def read_pack(folder: Path) -> tuple[Packed, Bundle]:
    """With the pack as a bundle that has only its reference."""
    again = f"Copy it again, or write it again with {call('pack', 'BUNDLE')}."
    try:
        packed = Packed.model_validate_json((folder / PACK_CHECK).read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(
            f"{folder} is not a pack with a reference: it has no {PACK_CHECK}.",
            f"Name a folder that {call('pack', 'BUNDLE')} wrote. "
            "A pack of an earlier release must be written again.",
        ) from error
    except ValidationError as error:
        raise InputError(f"{folder / PACK_CHECK} is wrong at {first_fault(error)}.", again) from error
    bundle = Bundle(folder, packed.manifest)
    if problem := bundle.damage(packed.reference):
        raise InputError(f"The pack {folder} is damaged: {problem}.", again)
    return packed, bundle
