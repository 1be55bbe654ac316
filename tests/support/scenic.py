"""ViViT in plain numpy, on parameters with scenic's names and shapes, and a writer of Flax's format.

It shares nothing with the package: the factorised attentions are masks over all tokens, not reshapes.
"""

import msgpack
import numpy as np

PATCH = 16
ATTENTION = "MultiHeadDotProductAttention"


def parameters(kind, *, width=64, heads=2, depths=(3, 1), steps=4, side=4, tubelet=2, classes=10):
    """Without a `tubelet`, frames are embedded one by one."""
    random = np.random.default_rng(0)

    def normal(*shape, scale=0.1):
        return (scale * random.standard_normal(shape)).astype(np.float32)

    def dense(inputs, outputs):
        return {"kernel": normal(*inputs, *outputs, scale=np.prod(inputs) ** -0.5), "bias": normal(*outputs)}

    def norm():
        return {"scale": 1 + normal(width), "bias": normal(width)}

    def attention():
        split = heads, width // heads
        projections = {name: dense([width], split) for name in ("query", "key", "value")}
        return projections | {"out": dense(split, [width])}

    def block():
        mlp = {"Dense_0": dense([width], [4 * width]), "Dense_1": dense([4 * width], [width])}
        if kind != "self-attention":
            norms = {"LayerNorm_0": norm(), "LayerNorm_1": norm()}
            return norms | {f"{ATTENTION}_0": attention(), "MlpBlock_0": mlp}
        norms = {f"LayerNorm_{name}": norm() for name in ("space", "time", "mlp")}
        return norms | {f"{ATTENTION}_space": attention(), f"{ATTENTION}_time": attention(), "MlpBlock": mlp}

    def encoder(tokens, depth):
        blocks = {f"encoderblock_{index}": block() for index in range(depth)}
        table = {"pos_embedding": normal(1, tokens, width, scale=0.5)}
        return blocks | {"posembed_input": table, "encoder_norm": norm()}

    window = [tubelet, PATCH, PATCH, 3] if tubelet else [PATCH, PATCH, 3]
    tree = {"embedding": dense(window, [width]), "output_projection": dense([width], [classes])}
    if kind == "encoder":
        for name, tokens, depth in zip(("Spatial", "Temporal"), (side**2, steps), depths, strict=True):
            tree[f"cls_{name}Transformer"] = normal(1, 1, width)
            tree[f"{name}Transformer"] = encoder(tokens + 1, depth)
        return tree
    first = {"cls": normal(1, 1, width)} if kind == "none" else {}
    return tree | first | {"Transformer": encoder(steps * side**2 + len(first), depths[0])}


def checkpoint(tree, wrappers=("optimizer", "target")):
    def pack(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    for wrapper in reversed(wrappers):
        tree = {"state": {"momentum": np.zeros(3, np.float32)}, wrapper: tree}
    step = msgpack.ExtType(3, msgpack.packb(((), "int32", bytes(4))))
    return msgpack.packb({"global_step": step, **tree}, default=pack)


def logits(kind, tree, clip, picks=None):
    """Of one clip (frames, 3, height, width). `picks` are the frames to embed, where there is no tubelet."""
    kernel, clip = tree["embedding"]["kernel"], clip.transpose(0, 2, 3, 1).astype(np.float64)
    length = len(kernel) if picks is None else 1
    tokens, times, places = [], [], []
    for time, first in enumerate(range(0, len(clip), length) if picks is None else picks):
        for top in range(0, clip.shape[1], PATCH):
            for left in range(0, clip.shape[2], PATCH):
                window = clip[first : first + length, top : top + PATCH, left : left + PATCH]
                tokens.append(window.ravel() @ kernel.reshape(window.size, -1) + tree["embedding"]["bias"])
                times.append(time)
                places.append(top * clip.shape[2] + left)
    tokens, times = np.array(tokens), np.array(times)

    def by_class_token(rows, name, token):
        return _encode(np.concatenate([tree[token][0], rows]), tree[name], "none", None)[0]

    if kind == "none":
        vector = by_class_token(tokens, "Transformer", "cls")
    elif kind == "encoder":
        steps = [
            by_class_token(tokens[times == time], "SpatialTransformer", "cls_SpatialTransformer")
            for time in np.unique(times)
        ]
        vector = by_class_token(steps, "TemporalTransformer", "cls_TemporalTransformer")
    else:
        masks = {"space": np.equal.outer(times, times), "time": np.equal.outer(places, places)}
        vector = _encode(tokens, tree["Transformer"], kind, masks).mean(axis=0)
    return _dense(vector, tree["output_projection"])


def _encode(x, encoder, kind, masks):
    x = x + encoder["posembed_input"]["pos_embedding"][0]
    for block in (encoder[f"encoderblock_{index}"] for index in range(len(encoder) - 2)):
        if kind == "self-attention":
            for axis in ("space", "time"):
                normed = _norm(x, block[f"LayerNorm_{axis}"])
                x = x + _attend(normed, block[f"{ATTENTION}_{axis}"], [masks[axis]])
            x = x + _mlp(_norm(x, block["LayerNorm_mlp"]), block["MlpBlock"])
        else:
            halves = [masks["time"], masks["space"]] if kind == "dot-product" else [True]
            x = x + _attend(_norm(x, block["LayerNorm_0"]), block[f"{ATTENTION}_0"], halves)
            x = x + _mlp(_norm(x, block["LayerNorm_1"]), block["MlpBlock_0"])
    return _norm(x, encoder["encoder_norm"])


def _attend(x, layer, masks):
    """The heads are shared out among the masks in order."""
    total, (heads, size) = layer["out"]["bias"], layer["query"]["bias"].shape
    for head in range(heads):
        q, k, v = (
            x @ layer[n]["kernel"][:, head] + layer[n]["bias"][head] for n in ("query", "key", "value")
        )
        weights = np.exp(q @ k.T / size**0.5) * masks[head * len(masks) // heads]
        total = total + weights / weights.sum(axis=1, keepdims=True) @ v @ layer["out"]["kernel"][head]
    return total


def _mlp(x, layer):
    x = _dense(x, layer["Dense_0"])
    return _dense(x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), layer["Dense_1"])


def _dense(x, layer):
    return x @ layer["kernel"] + layer["bias"]


def _norm(x, layer):
    centred = x - x.mean(axis=1, keepdims=True)
    return centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-6) * layer["scale"] + layer["bias"]
