"""The panels of `inspect`. Each function draws one model's, on axes that it is given."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from PIL import Image

from vitexport.extras import quiet
from vitexport.report.features import Channels, InspectedModel

DEAD, EXTREME = "#1f8bff", "#ff3b30"
_TILES = 6
"""Along each side of a mosaic."""
_MOST_POSITIONS = 16
"""Along a side. Of a larger grid, an even spread of the tiles is drawn."""
_WIDTH, _POINTS = 4, 11
"""In inches, and the text's size. It is then 12 pixels high where a panel fills a phone's width."""
_ABOVE_A_TILE = 0.4
"""For its number."""


@dataclass(frozen=True)
class Panel:
    title: str
    draw: Callable[[Axes], None]
    height: float = 4.3
    dpi: int = 160


def drawn(panel: Panel) -> Image.Image:
    """A Figure of its own needs no display, and leaves a caller's pyplot alone."""
    with quiet(), style.context(["default", {"text.parse_math": False, "font.size": _POINTS}]):
        figure = Figure((_WIDTH, panel.height), panel.dpi, layout="constrained")
        axes = figure.add_subplot()
        figure.suptitle("\n".join(map(_fitted, panel.title.split("\n"))), size=_POINTS)
        panel.draw(axes)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def side_by_side(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    width, height = rows[0][0].width, max(panel.height for row in rows for panel in row)
    whole = Image.new("RGB", (width * max(map(len, rows)), height * len(rows)), "white")
    for down, row in enumerate(rows):
        for across, panel in enumerate(row):
            whole.paste(panel, (across * width, down * height))
    return whole


def png(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()


def features(model: InspectedModel) -> list[Panel]:
    judged = {layer.name: layer for layer in model.layers}
    return [
        Panel(
            f"{model.name}\n{name}",
            partial(_mosaic, model, judged[name]),
            0.9 + 3.65 * (maps.shape[1] / maps.shape[2] + _ABOVE_A_TILE),
        )
        for name, maps in model.maps.items()
    ]


def channels(model: InspectedModel) -> list[Panel]:
    return [Panel(model.name, partial(_counts, model.layers), 1.5 + 0.2 * max(len(model.layers), 6))]


def positions(model: InspectedModel) -> list[Panel]:
    if model.position_similarity is None:
        return []
    return [Panel(model.name, partial(_similarities, model), 4.9, 260)]


def attention(model: InspectedModel) -> list[Panel]:
    blocks = model.class_attention
    return [Panel(f"{model.name}\n{name}", partial(_overlay, model, name), 5) for name in blocks]


def merging(model: InspectedModel) -> list[Panel]:
    if model.merged is None:
        return []
    count = f"{model.merged.size} patches end as {len(np.unique(model.merged))} tokens"
    return [Panel(f"{model.name}\n{count}", partial(_groups, model))]


def shown_channels(layer: Channels) -> list[int]:
    """The first ones, after up to a row each of the extreme and the dead, which are seldom among them."""
    marked = [*layer.extreme[:_TILES], *layer.dead[:_TILES]]
    others = (each for each in range(layer.count) if each not in marked)
    return sorted([*marked, *islice(others, _TILES**2 - len(marked))])


def _mosaic(model: InspectedModel, layer: Channels, axes: Axes) -> None:
    maps = model.maps[layer.name]
    height = maps.shape[1] / maps.shape[2]
    for place, channel in enumerate(shown_channels(layer)):
        left, top = 1.06 * (place % _TILES), (height + _ABOVE_A_TILE) * (place // _TILES)
        # Stretching a dead channel to its own range would make its noise look alive.
        tile = np.zeros_like(maps[channel]) if channel in layer.dead else maps[channel]
        axes.imshow(tile, "gray", extent=(left, left + 1, top + height, top))
        axes.text(left, top - 0.08, str(channel))
        if colour := DEAD if channel in layer.dead else EXTREME if channel in layer.extreme else None:
            axes.add_patch(Rectangle((left, top), 1, height, fill=False, color=colour, linewidth=2.5))
    bottom = (height + _ABOVE_A_TILE) * _TILES - _ABOVE_A_TILE
    axes.set(xlim=(-0.06, 1.06 * _TILES), ylim=(bottom + 0.06, -_ABOVE_A_TILE), frame_on=False)
    counts = f"Of {layer.count}: {len(layer.dead)} dead, {len(layer.extreme)} extreme"
    axes.set(xticks=[], yticks=[], xlabel=counts)


def _counts(layers: list[Channels], axes: Axes) -> None:
    for shift, kind, colour in ((-0.2, "dead", DEAD), (0.2, "extreme", EXTREME)):
        counts = [len(getattr(layer, kind)) for layer in layers]
        axes.barh(np.arange(len(layers)) + shift, counts, 0.4, color=colour, label=kind)
    axes.set_yticks(range(len(layers)), [_fitted(layer.name, 22) for layer in layers])
    axes.set(xlabel="channels", xlim=(0, max(axes.get_xlim()[1], 1)), ylim=(len(layers) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)
    if not any(layer.dead or layer.extreme for layer in layers):
        axes.text(0.5, 0.5, "None in any layer", transform=axes.transAxes, ha="center")


def _similarities(model: InspectedModel, axes: Axes) -> None:
    assert model.position_similarity is not None
    step = -(-max(model.position_similarity.shape) // _MOST_POSITIONS)
    shown = model.position_similarity[::step, ::step]
    tiles = np.pad(shown, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    rows, columns, height, width = tiles.shape
    mosaic = tiles.transpose(0, 2, 1, 3).reshape(rows * height, columns * width)
    extent = (-step / 2, (columns - 0.5) * step, (rows - 0.5) * step, -step / 2)
    image = axes.imshow(mosaic, "viridis", vmin=-1, vmax=1, extent=extent, interpolation="nearest")
    xlabel = "the patch's column" + f", one in {step} shown" * (step > 1)
    axes.set(xlabel=xlabel, ylabel="the patch's row", frame_on=False)
    axes.locator_params(integer=True)
    axes.figure.colorbar(image, ax=axes, label="cosine", shrink=0.7, location="bottom", ticks=(-1, 0, 1))


def _overlay(model: InspectedModel, name: str, axes: Axes) -> None:
    weights, (height, width) = model.class_attention[name], model.picture.shape[:2]
    axes.imshow(model.picture, extent=(extent := (0, width, height, 0)))
    image = axes.imshow(100 * weights, "inferno", vmin=0, alpha=0.65, extent=extent, interpolation="bilinear")
    axes.set(xticks=[], yticks=[], xlabel=f"The patches get {weights.sum():.0%} of it")
    axes.figure.colorbar(image, ax=axes, label="% on one patch", shrink=0.7, location="bottom")


def _groups(model: InspectedModel, axes: Axes) -> None:
    """A patch that was merged gets the mean colour of its token's patches. The others are as they were."""
    groups, image = model.merged, model.picture.copy()
    assert groups is not None
    (rows, columns), (height, width) = groups.shape, image.shape[:2]
    down, across = np.arange(height) * rows // height, np.arange(width) * columns // width
    by_pixel = groups[down][:, across]
    for token in np.flatnonzero(np.bincount(groups.ravel()) > 1):
        image[by_pixel == token] = image[by_pixel == token].mean(axis=0)
    edges = [((x + 1, y), (x + 1, y + 1)) for y, x in np.argwhere(groups[:, 1:] != groups[:, :-1])]
    edges += [((x, y + 1), (x + 1, y + 1)) for y, x in np.argwhere(groups[1:] != groups[:-1])]
    axes.imshow(image, extent=(0, columns, rows, 0))
    axes.add_collection(LineCollection(edges, colors="white", linewidths=0.6))
    axes.set(xticks=[], yticks=[])


def _fitted(text: str, length: int = 40) -> str:
    return text if len(text) <= length else f"...{text[3 - length :]}"
