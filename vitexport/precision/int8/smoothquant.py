"""SmoothQuant (Xiao et al. 2023, arXiv:2211.10438), here with a shift as well as a scale.

Each channel of a site's input is shifted and scaled, and the weights undo that, so the output is unchanged.
"""

from collections.abc import Mapping

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, dims, operand
from vitexport.graph.layers import BY_HEAD, Convolution, Heads, Linear, averaging_softmax, norm_parameters
from vitexport.precision.int8.scales import QuantParams
from vitexport.precision.int8.sites import Layer, Site, find_sites


def smooth(model: ir.Model, by_site: Mapping[str, QuantParams]) -> int:
    """In place. Returns the number of sites at which it cost no extra operator."""
    sites = find_sites(model, with_small=True)
    folded = 0
    for name, params in by_site.items():
        if params.is_plain:
            continue
        site = sites[name]
        for layer in site.layers:
            weight = layer.weight
            if params.shift.any():
                layer.set_bias(layer.bias + params.shift @ weight)
            layer.set_weight(params.smooth(weight))
        target = fold_target(site)
        if target is None:
            _insert(site, params)
        elif isinstance(target, ir.Node):
            _scale_norm(target, params)
        else:
            target.set_bias((target.bias - params.shift) * params.gain)
            target.set_weight(target.weight * params.gain)
        folded += target is not None
    editing.tidy(model)
    return folded


def fold_target(site: Site) -> ir.Node | Layer | None:
    """The norm or layer whose own parameters can shift and scale the site's input, with no operator."""
    if len(site.input.uses()) != len(site.layers) or site.input.is_graph_output():
        return None
    if site.convolutions:
        return _convolution_before(site)
    norm = _norm_before(site)
    return _values_before(site) if norm is None else norm


def _norm_before(site: Site) -> ir.Node | None:
    """Between the norm and the layers, tokens may be rearranged, as Swin shifts and cuts its windows."""
    values, norms, pending = {site.input}, set(), [site.input]
    while pending:
        node = pending.pop().producer()
        if node is not None and node.op_type == "LayerNormalization":
            norms.add(node)
        elif node is not None and (sources := _token_sources(node)):
            pending += [source for source in sources if source not in values]
            values.update(sources)
        else:
            return None
    makers = {value.producer() for value in values}
    inner = values - {site.input}
    if len(norms) != 1 or any(each.is_graph_output() or set(each.consumers()) - makers for each in inner):
        return None
    norm = norms.pop()
    return None if norm_parameters(norm) is None else norm


def _scale_norm(norm: ir.Node, params: QuantParams) -> None:
    parameters = norm_parameters(norm)
    assert parameters is not None
    scale, bias = parameters
    emit = Emitter(norm)
    editing.set_operand(norm, 1, emit.constant(scale * params.gain, "scale"))
    editing.set_operand(norm, 2, emit.constant((bias - params.shift) * params.gain, "bias"))


def _token_sources(node: ir.Node) -> list[ir.Value]:
    """The inputs of a node that moves whole tokens, and so leaves each channel where it is."""
    sources = [operand(node, slot) for slot in range(len(node.inputs) if node.op_type == "Concat" else 1)]
    shape = dims(node.outputs[0]) if node.op_type in ("Reshape", "Transpose", "Concat", "Slice") else []
    if not shape or any(dims(source)[-1:] != shape[-1:] for source in sources):
        return []
    if node.op_type == "Transpose" and editing.permutation(node)[-1] != len(shape) - 1:
        return []
    steps = editing.optional(node, 4) if node.op_type == "Slice" else None
    is_forward = steps is None or ((known := editing.constant(steps)) is not None and known.min() > 0)
    return sources if is_forward else []


def _values_before(site: Site) -> Linear | None:
    """Attention averages each channel of the values with weights that sum to 1, so both pass through it."""
    joined = editing.producer(site.input, "Reshape")
    by_token = editing.private_producer(operand(joined), "Transpose") if joined else None
    context = editing.private_producer(operand(by_token), "MatMul") if by_token else None
    if by_token is None or context is None or tuple(editing.permutation(by_token))[2:] != BY_HEAD[2:]:
        return None
    heads = Heads.making(operand(context, 1), BY_HEAD)
    if heads is None or averaging_softmax(context) is None or heads.linear.shape[1] != site.channels:
        return None
    return heads.linear


def _convolution_before(site: Site) -> Convolution | None:
    """A positive factor passes through ReLU."""
    relu = editing.producer(site.input, "Relu")
    source = editing.private_producer(operand(relu), "Conv") if relu else site.input.producer()
    return Convolution.at(source)


def _insert(site: Site, params: QuantParams) -> None:
    emit = Emitter(site.layers[0].node, site.name)
    value = site.input
    if params.shift.any():
        value = emit.op("Sub", value, emit.constant(params.shift, "shift"))
    gain = params.gain[:, None, None] if site.convolutions else params.gain
    value = emit.op("Mul", value, emit.constant(gain, "gain"))
    for layer in site.layers:
        layer.node.replace_input_with(0, value)
