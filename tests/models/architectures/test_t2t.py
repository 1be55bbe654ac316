"""Against logits from the T2T-ViT authors' implementation."""

import numpy as np
import pytest
import torch

import vitexport
from tests.support import paper, tiny
from tests.support.graphs import assert_same, in_torch, normal
from tests.support.parity import cases
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import Variant
from vitexport.models.registry import MODELS, sibling_releases
from vitexport.verify.checks import open_rounding

CASES = cases.load_cases()
# Shallow copies of the others are exported in test_every_model.py.
ALWAYS_EXPORTED = ("t2t_vit_7_tiny_denominator",)


def checkpoint(case, folder):
    tensors = {key: torch.from_numpy(value) for key, value in cases.state_dict(case).items()}
    torch.save({"state_dict_ema": tensors}, folder / "case.pth.tar")
    return folder / "case.pth.tar"


def error(logits, case):
    return np.abs(logits[0, : len(case["first_logits"])] - case["first_logits"]).max()


def test_every_t2t_architecture_that_its_authors_can_run_has_a_case():
    others = {"t2t_vit_c_14", *(each.name for spec in MODELS.values() for each in sibling_releases(spec))}
    assert {case["model"] for case in CASES.values()} == {
        name for name in MODELS if name[:3] == "t2t"
    } - others
    assert len(CASES) == 17


@pytest.mark.parametrize("name", CASES)
def test_pytorch(name, tmp_path):
    case = CASES[name]
    model = tiny.load(MODELS[case["model"]], checkpoint(case, tmp_path))
    assert model.preprocessing.size == (case["size"], case["size"])
    assert error(model.run(cases.model_input(case)), case) < 2e-4


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ALWAYS_EXPORTED else pytest.mark.full_size) for name in CASES],
)
def test_onnx(name, tmp_path, record_property):
    case, fragile = CASES[name], "tiny_denominator" in name
    bundle = vitexport.export(
        case["model"], output=tmp_path / "b", checkpoint=checkpoint(case, tmp_path), fp16=fragile
    )
    logits = vitexport.load(bundle, precision="fp32").run(cases.model_input(case))
    record_property("error", float(error(logits, case)))
    assert error(logits, case) < 2e-4
    assert logits.shape == (1, case["tensors"]["head.weight"][0])
    assert (bundle.manifest.labels is None) == (logits.shape[1] != 1000)
    if fragile:
        got, wanted = (
            open_rounding(bundle, RunSpec(Variant("fp16"))).run(cases.model_input(case))["logits"][0, :50],
            case["first_logits"],
        )
        cosine = got @ wanted / np.linalg.norm(got) / np.linalg.norm(wanted)
        record_property("fp16 cosine", float(cosine))
        assert cosine >= 0.999


@pytest.mark.parametrize("gain", [0.1, 0.7, 1.0, 1.3, 3.0])
def test_our_performer_is_the_papers_function(gain):
    papers, ours = paper.performers(gain)
    x = normal(2, 50, 24)
    assert_same(in_torch(ours, x), in_torch(papers.double(), x.astype(np.float64)), 1e-4)
