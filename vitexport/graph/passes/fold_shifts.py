"""A constant that is added to each of a convolution's channels goes into its bias.

A detector's frozen BatchNorm is a Mul and an Add, of which onnxsim folds only the first. The second would
stand between the convolution and its ReLU, which integer kernels apply for nothing.
"""

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, constant, dims, operand


@editing.for_each("Conv")
def fold_shifts(convolution: ir.Node) -> bool:
    maps, kernel = convolution.outputs[0], dims(operand(convolution, 1))
    add = editing.sole_consumer(maps, "Add")
    shift = constant(next((each for each in add.inputs if each is not maps), None)) if add else None
    if add is None or shift is None or not kernel or not editing.has_constant_arguments(convolution):
        return False
    sides = (1,) * (len(kernel) - shift.ndim) + shift.shape
    if sides != (1, kernel[0], *(1,) * (len(kernel) - 2)):
        return False
    bias = constant(editing.optional(convolution, 2))
    convolution.resize_inputs(3)
    folded = np.ravel(shift) + (0 if bias is None else bias)
    convolution.replace_input_with(2, Emitter(convolution).constant(folded, "bias"))
    editing.replace(add.outputs[0], maps)
    return True
