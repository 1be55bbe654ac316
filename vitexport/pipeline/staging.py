"""Putting a graph into a draft."""

import onnx_ir as ir

from vitexport.bundle.writing import Draft
from vitexport.graph import files


def write_model(draft: Draft, name: str, model: ir.Model) -> None:
    files.save(model, draft.stage(name))
    del model  # Validation loads a copy of its own.
    files.validate(draft.stage(name))
    draft.record(name)
