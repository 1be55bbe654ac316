"""The library through which nvinfer reads a detector's boxes, as source: it has to be built on the board."""

from importlib import resources
from string import Template

from vitexport.bundle.manifest import Manifest
from vitexport.tasks import task_of

LIBRARY, FUNCTION = "libvitexport_boxes.so", "vitexport_parse_boxes"
_SOURCE = "parse_boxes.cpp"
_MAKEFILE = f"""\
DEEPSTREAM ?= /opt/nvidia/deepstream/deepstream
CUDA ?= /usr/local/cuda
CPPFLAGS += -I"$(DEEPSTREAM)/sources/includes" -I"$(CUDA)/include"

{LIBRARY}: {_SOURCE}
\t$(CXX) -O2 -std=c++17 -shared -fPIC $(CPPFLAGS) $< -o $@
"""


def sources(manifest: Manifest) -> dict[str, str]:
    steps, first = task_of(manifest).postprocessing, manifest.outputs[0]
    constants = {
        "ranked": first.name == "labels",
        "queries": first.shape[0],
        "logits": first.shape[-1],
        "classes": manifest.classes,
        "scores": manifest.scores,
        "centred": steps.box_format == "cxcywh",
        "in_pixels": steps.boxes_in_pixels,
        "best_class_only": steps.best_class_only,
    }
    template = Template(resources.files(__package__).joinpath(_SOURCE).read_text(encoding="utf-8"))
    source = template.substitute({name: str(each).lower() for name, each in constants.items()})
    return {_SOURCE: source, "Makefile": _MAKEFILE}
