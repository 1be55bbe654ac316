"""The folder that `inspect` writes."""

from pathlib import Path

from PIL import Image

from vitexport import progress
from vitexport.errors import InputError, opt
from vitexport.report import pages
from vitexport.report.features import RULE, InspectedModel
from vitexport.tasks.drawing import PAGE_SIDE

PAGE = "index.html"
_FIGURES = ("features", "channels", "positions", "attention", "merging")
_A_ROW_EACH = ("features", "attention")


def require_free(folder: Path) -> None:
    pages.require_writable(folder / PAGE)
    taken = [path for name in _FIGURES if (path := folder / f"{name}.png").exists()]
    if taken and not pages.is_ours(folder / PAGE):
        raise InputError(f"{taken[0]} would be lost.", f"Choose another folder with {opt.output}.")


def write(folder: Path, models: list[InspectedModel], source: str) -> tuple[Path, list[Path]]:
    """The page and the figures. The page has each panel apart, so that they can stack on a phone."""
    from vitexport.report import figures

    whole, apart = {}, {}
    for name in progress.track(_FIGURES, "Drawing"):
        rows = [row for model in models if (row := getattr(figures, name)(model))]
        rows = rows if name in _A_ROW_EACH else [[panel for row in rows for panel in row]] * bool(rows)
        drawn = {panel: figures.drawn(panel) for row in rows for panel in row}
        urls = {panel: pages.data_url(figures.png(image), "png") for panel, image in drawn.items()}
        apart[name] = [[(panel.title, urls[panel]) for panel in row] for row in rows]
        if rows:
            sheet = figures.side_by_side([[drawn[panel] for panel in row] for row in rows])
            whole[folder / f"{name}.png"] = figures.png(sheet)
    shown = (each.picture if each.drawn is None else each.drawn for each in models)
    images = [pages.image_url(Image.fromarray(each), PAGE_SIDE) for each in shown]
    page = pages.render("inspect.html", models=models, images=images, source=source, rule=RULE, panels=apart)
    pages.write(folder / PAGE, page)
    for path in (folder / f"{name}.png" for name in _FIGURES):
        if path in whole:
            pages.write(path, whole[path])
        else:
            path.unlink(missing_ok=True)  # An earlier run's, which the page no longer describes.
    return folder / PAGE, list(whole)
