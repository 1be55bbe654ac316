"""The commands, programs and links of the README, docs/ and --help.

ResNet-50 is the published one. Small models stand in for the others, under their names: T2T-ViT's and
ViViT's weights are out of reach, and ViT-B takes minutes for each command.
"""

import io
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import families, scenic, segmenting, tiny
from vitexport.cli import app
from vitexport.models import registry
from vitexport.models.registry import Release

CHECKOUT = Path(__file__).parents[1]
PAGES = [
    CHECKOUT / "README.md",
    CHECKOUT / "CONTRIBUTING.md",
    CHECKOUT / "CHANGELOG.md",
    CHECKOUT / "calibration/README.md",
    *sorted(CHECKOUT.glob("docs/*.md")),
]
COMMANDS = app.commands()
NEEDS_HARDWARE = re.compile(r"rtsp://|csi://|/dev/video|--ray|--backend tensorrt|check-pack")
NEVER_ENDS = "vitexport serve "
SMALLER = {"--size 384": "--size 48", "480x640": "64", "640x480": "96x64", "4:136,6:88,8:72": "1:15,2:13"}
SMALLER |= {"car-detection.mp4": "clip.mp4", "0,216,768,216": "0,40,96,40"}

LAYERS = """
from timm.models import VisionTransformer

def MyViT(num_classes):
    shape = dict(img_size=64, embed_dim=64, depth=4, num_heads=2, dynamic_img_size=True)
    return VisionTransformer(num_classes=num_classes, **shape)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    return [
        line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("vitexport ")
    ]


def words(line):
    return shlex.split(line, comments=True)[1:]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example(name):
    example = COMMANDS[name].help.partition("Example: ")[2]
    assert words(example)[0] == name
    COMMANDS[name].make_context(name, words(example)[1:])


def test_the_command_reference_is_current():
    reference = runpy.run_path(str(CHECKOUT / "scripts/command_reference.py"))["reference"]
    assert (CHECKOUT / "docs/commands.md").read_text("utf-8") == reference(), (
        "run scripts/command_reference.py"
    )


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (CHECKOUT / "README.md").read_text("utf-8")))
    assert linked == {page.name for page in CHECKOUT.glob("docs/*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere_and_commands_parse(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    for name, *arguments in map(words, commands(page)):
        COMMANDS[name].make_context(name, arguments)


@pytest.fixture
def desk(mirror, monkeypatch, photos, videos, tmp_path):
    """The files that the pages speak of."""
    vit = replace(tiny.VIT, depth=4, weights=Release("vit.pth"))
    small = {
        "t2t_vit_14": tiny.T2T,
        "t2t_vit_7": tiny.T2T,
        "vit_tiny_patch16_224": vit,
        "vit_base_patch16_224": vit,
    }
    small |= {
        "vivit_b_16x2": replace(tiny.VIVITS["none"], depth=4),
        "vivit_b_16x2_fe": tiny.VIVITS["encoder"],
    }
    for name, spec in small.items():
        monkeypatch.setitem(registry.MODELS, name, replace(spec, name=name))
    for spec in (tiny.T2T, vit):
        torch.save(tiny.module(spec).state_dict(), content := io.BytesIO())
        mirror.files[spec.weights.file] = content.getvalue()
    mirror.files[tiny.VIVITS["encoder"].weights.file] = scenic.checkpoint(scenic.parameters("encoder"))
    tiny.transformers_model("Dinov2Model").save_pretrained(tmp_path / "facebook/dinov2-small")
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 72}, crop_size=64)
    processor.save_pretrained(tmp_path / "facebook/dinov2-small")
    families.saved("DetrForObjectDetection", tmp_path / "facebook/detr-resnet-50")
    families.saved("OwlViTForObjectDetection", tmp_path / "google/owlvit-base-patch32")
    segmenting.saved("sam", tmp_path / "facebook/sam-vit-base")
    (tmp_path / "prompts.txt").write_text("a cat\na dog")
    (tmp_path / "car.txt").write_text("a car")
    (tmp_path / "others.txt").write_text("a bus")
    torch.save(tiny.module(vit, classes=10).state_dict(), tmp_path / "best.pth")
    (tmp_path / "classes.txt").write_text("\n".join("abcdefghij"))
    (tmp_path / "layers.py").write_text(LAYERS)
    (tmp_path / "model.py").write_text(*blocks(CHECKOUT / "docs/own-models.md", "python"))
    for folder, source in (("photos", photos), ("videos", videos), ("calibration", CHECKOUT / "calibration")):
        shutil.copytree(source, tmp_path / folder)
    shutil.copy(videos / "0/0.mp4", tmp_path / "clip.mp4")
    shutil.copy(CHECKOUT / "calibration/cat.jpg", tmp_path / "dog.jpg")
    yield
    sys.modules.pop("layers", None)


@pytest.mark.real_weights
def test_the_commands_and_the_program_run(desk, cli, broker, capsys):
    """In one folder and in order, since later pages use the README's bundle."""
    pytest.importorskip("tensorrt_rtx")
    lines = [line for page in PAGES for line in commands(page) if not NEEDS_HARDWARE.search(line)]
    lines = [line for line in lines if not line.startswith(NEVER_ENDS)]
    assert len(lines) >= 20
    for line in lines:
        for large, small in SMALLER.items():
            line = line.replace(large, small)
        # After splitting, since shlex takes the # in the broker's password for a comment.
        outcome = cli(*(broker.url if each.startswith("mqtt://") else each for each in words(line)))
        assert outcome.code == 0, f"{line}\n{outcome.err}"
    exec(*blocks(CHECKOUT / "docs/python.md", "python"), {})
    assert re.fullmatch(r"\d+ .+ 0\.\d+\n", capsys.readouterr().out)
