"""What `tune` chooses: for ViT-B beside NNCF, and for DETR beside its plain export."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

import vitexport
from benchmarking import entries, rivals
from benchmarking.entries import PLAIN, TUNED, TUNED_NNCF, UNMERGED, VIT, Opener, make_once
from benchmarking.race import Result, race, time_in_turns
from benchmarking.targets import Target
from vitexport.backends.openvino import has_bfloat16
from vitexport.bundle import open_bundle
from vitexport.names import DEFAULT_MIN_AGREEMENT

_DETR, _SIZE = "facebook/detr-resnet-50", (480, 640)


def classifier(folder: Path, options: argparse.Namespace) -> list[Result]:
    entries.make_tuned(folder, options.calib, options.threads)
    own = Opener(VIT, folder, options.threads)
    racing = [own.eager(), own.in_ort(PLAIN, "plain.onnx"), *own.tuned()]
    return race(racing, open_bundle(folder / "bundle"), options.data, options.runs)


def against_nncf(results: list[Result]) -> Iterator[Target]:
    """At its fastest, which is with bfloat16 where the CPU has it."""
    rival = min(each.ms for each in results if each.entry.name.startswith(TUNED_NNCF))
    bounds = {UNMERGED: 1.0, TUNED: 1.3} if has_bfloat16() else {}
    for each in (each for each in results if each.entry.name in bounds):
        yield f"{each.entry.name}, against NNCF with bfloat16", rival / each.ms, ">=", bounds[each.entry.name]
        yield "Its agreement", each.agreement or 0, ">=", DEFAULT_MIN_AGREEMENT


class _Detr(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.DetrForObjectDetection.from_pretrained(_DETR)
        self.eval()

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.model(pixel_values=images)
        return found.logits, found.pred_boxes


def detector(folder: Path, options: argparse.Namespace) -> list[Target]:
    """It is tuned on COCO's training photos, and checked on its validation photos."""
    settings = {"calib": options.coco / "images/train", "threads": options.threads, "candidates": False}
    bundle = make_once(
        folder / "tuned", lambda it: vitexport.tune(f"hf:{_DETR}", size=_SIZE, output=it, **settings)
    )
    make_once(folder / "plain.onnx", lambda target: rivals.plain_export(_Detr(), target, _SIZE))
    own, opened = Opener("DETR", folder, options.threads), open_bundle(bundle)
    racing = [own.in_ort(PLAIN, "plain.onnx"), own.ours(TUNED, "tuned")]
    plain, tuned = time_in_turns(racing, opened.references()[0][:1], options.runs)
    print(f"\nDETR, in medians of {options.runs} runs\n{PLAIN}: {plain:.1f} ms")
    print(f"{TUNED}{racing[1].detail}: {tuned:.1f} ms")

    precision = opened.manifest.tuning.precision
    report = vitexport.check(bundle, data=options.coco / "instances_val.json", precision=precision)
    (stage,) = report.stages
    print(f"{stage.verdict}, by {stage.basis}\n{stage.metrics}, and in PyTorch {report.reference_metrics}")
    return [
        ("DETR's tune, against the plain export", plain / tuned, ">=", 2),
        ("Its agreement", stage.top1_agreement, ">=", DEFAULT_MIN_AGREEMENT),
        ("Its gates that fail", int(not stage.passed), "<=", 0),
    ]
