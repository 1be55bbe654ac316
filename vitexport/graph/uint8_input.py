"""`uint8_input`: the graph takes the image's own bytes, channels last, and normalises them itself."""

import numpy as np
import onnx_ir as ir

from vitexport.bundle import Preprocessing
from vitexport.graph import editing
from vitexport.graph.editing import FP32, Emitter, dims

LAYER = "normalise"


def use_uint8_input(model: ir.Model, preprocessing: Preprocessing) -> None:
    floats = model.graph.inputs[0]
    name, floats.name = floats.name, None
    leading = dims(floats)[:-3]  # The batch, and a clip's frames.
    shape = ir.Shape([*leading, *preprocessing.size, preprocessing.channels])
    pixels = ir.val(name, ir.DataType.UINT8, shape)
    *others, height, width, colour = range(len(leading) + 3)
    emit = Emitter(model.graph[0], LAYER)
    # TensorRT takes uint8 only straight into a Cast. The arithmetic is the host's, so the results are too.
    values = emit.transpose(emit.op("Cast", pixels, to=FP32), [*others, colour, height, width])
    values = emit.op("Div", values, emit.constant(255, "levels"))
    values = emit.op("Sub", values, emit.constant(np.reshape(preprocessing.mean, (-1, 1, 1)), "mean"))
    values = emit.op("Div", values, emit.constant(np.reshape(preprocessing.std, (-1, 1, 1)), "std"))
    editing.replace(floats, values)
    model.graph.inputs[0] = pixels
    editing.tidy(model)
