"""Ways to break a model, from hardly to wholly, as a faulty exporter, quantizer or compiler might."""

from dataclasses import dataclass
from fnmatch import fnmatch

import numpy as np

from vitexport.graph import files
from vitexport.graph.editing import Emitter, constant


@dataclass(frozen=True)
class Damage:
    precision: str
    changes: tuple
    """Each is a pattern for the names of nodes, the place of a constant input, and what becomes of it."""

    def do(self, draft, name):
        """The file keeps its record, as if it had been spoilt on its way into an engine."""
        model, record = files.load(draft.file(name)), draft.manifest.files[name]
        for pattern, place, change in self.changes:
            nodes = [node for node in model.graph if fnmatch(node.name, pattern)]
            assert nodes, pattern
            for node in nodes:
                values = constant(node.inputs[place])
                node.replace_input_with(
                    place, Emitter(node).constant(change(values), "damaged", values.dtype)
                )
        files.save(model, draft.stage(name))
        draft.record(name)
        draft.annotate([name], record.check, record.reference_noise)


def times(factor):
    return lambda values: values * factor


def int8(*changes):
    return Damage("int8", changes)


def ranges(factor, layers="blocks.*"):
    """The scale is wrong on both sides alike, so that activations are only clipped or coarse."""
    return int8(
        (f"{layers}/QuantizeLinear", 1, times(factor)), (f"{layers}/MatMulInteger*", 2, times(factor))
    )


def dropped(layer):
    return int8((f"{layer}/MatMulInteger*", 3, times(0)), (f"{layer}/MatMulInteger*", 6, times(0)))


def on_steps_of(step):
    return lambda weights: (np.rint(weights / step) * step).clip(-127, 127)


def rounded_to(step):
    return int8(("*/MatMulInteger*", 1, on_steps_of(step)))


def swapped(count):
    def swap(values):
        return np.concatenate([values[:count][::-1], values[count:]])

    return swap


def without_a_head(weights):
    return np.concatenate([0 * weights[:64], weights[64:]])


DAMAGES = {
    "activation ranges 20% too narrow": ranges(0.8),
    "activation ranges halved": ranges(0.5),
    "activation ranges 1.3 times too wide": ranges(1.3),
    "activation ranges doubled": ranges(2),
    "weight scales 1% too large": int8(("*/MatMulInteger*", 3, times(1.01))),
    "weight scales 5% too large": int8(("*/MatMulInteger*", 3, times(1.05))),
    "one layer's scale doubled": int8(("blocks.5.mlp.fc2/MatMulInteger*", 2, times(2))),
    "one layer's weight scales in reverse order": int8(("blocks.3.mlp.fc1/MatMulInteger*", 3, np.flip)),
    "one layer's zero point lost": int8(("blocks.4.mlp.fc2/MatMulInteger*", 4, times(0))),
    "weights one bit short": rounded_to(2),
    "weights two bits short": rounded_to(4),
    "red and blue swapped": int8(("patch_embed.proj/Conv*", 1, lambda weights: weights[:, ::-1])),
    "two channels of a layer swapped": int8(("blocks.2.mlp.fc1/MatMulInteger*", 1, swapped(2))),
    "16 channels of a layer swapped": int8(("blocks.2.mlp.fc1/MatMulInteger*", 1, swapped(16))),
    "a middle MLP dropped": dropped("blocks.5.mlp.fc2"),
    "a late attention dropped": dropped("blocks.10.attn.proj"),
    "one attention head dropped": int8(("blocks.1.attn.proj/MatMulInteger*", 1, without_a_head)),
    "one bias dropped": int8(("blocks.6.attn.proj/MatMulInteger*", 6, times(0))),
    "FP16: attention scores overflow": Damage(
        "fp16",
        (("blocks.8.attn.qkv.[qk]/MatMul", 1, times(200)), ("blocks.8.attn.qkv.[qk]/Add", 1, times(200))),
    ),
    "FP16: a layer's weights underflow": Damage(
        "fp16", (("blocks.3.norm2/Layer*", 1, times(1e3)), ("blocks.3.mlp.fc1/MatMul*", 1, times(1e-7)))
    ),
    "FP32: red and blue swapped": Damage(
        "fp32", (("patch_embed.proj/Conv*", 1, lambda weights: weights[:, ::-1]),)
    ),
}

# The search decides which of DETR's layers are INT8, so most of these name many at once.
DETR_DAMAGES = {
    "the transformer's activation ranges halved": ranges(0.5, "model.??coder.*"),
    "the transformer's activation ranges three times too wide": ranges(3, "model.??coder.*"),
    "the transformer's weight scales 3% too large": int8(("*/MatMulInteger*", 3, times(1.03))),
    "the transformer's weights two bits short": rounded_to(4),
    "the backbone's weight scales 2% too large": int8(("*/QLinearConv*", 4, times(1.02))),
    "the backbone's weights one bit short": int8(("*/QLinearConv*", 3, on_steps_of(2))),
    "the backbone's weights two bits short": int8(("*/QLinearConv*", 3, on_steps_of(4))),
    "red and blue swapped": int8(("model.backbone.model.conv1/Conv*", 1, lambda weights: weights[:, ::-1])),
    "boxes a little off": int8(("bbox_predictor.layers.2/MatMul*", 1, times(1.02))),
}
