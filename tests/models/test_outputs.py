"""A module with several outputs: a by-product is left out with a note, and a second result is refused."""

import re
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import vitexport
from tests.support import tiny
from tests.support.drawing import blobs, write_folder
from tests.support.graphs import Function, assert_same, normal
from tests.support.loading import opened, opened_with_notes
from vitexport import InputError

X = normal(1, 3, 8, 8)
Pair = namedtuple("Pair", "scores age")


@dataclass(slots=True)
class Result:
    logits: torch.Tensor
    extra: object


def parts(m, x):
    maps = m.embed(x)
    tokens = m.norm(maps.flatten(2).mT)
    pooled = m.neck(tokens[:, 0])
    made = {"logits": m.head(pooled), "age": m.age(pooled), "mask": m.mask(maps)}
    return SimpleNamespace(
        maps=maps, tokens=tokens, pooled=pooled, attention=(tokens @ tokens.mT).softmax(-1), **made
    )


def ending_in(ending):
    torch.manual_seed(0)
    layers = {"embed": nn.Conv2d(3, 6, 4, 4), "norm": nn.LayerNorm(6), "neck": nn.Linear(6, 6)}
    heads = {"head": nn.Linear(6, 5), "age": nn.Linear(6, 1), "mask": nn.Conv2d(6, 1, 1)}
    return Function(lambda m, x: ending(parts(m, x)), **layers, **heads)


def part(name):
    return getattr(parts(ending_in(None), torch.from_numpy(X)), name).detach().numpy()


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        (lambda p: (p.logits, p.mask), "output[1] of shape (1, 1, 2, 2)"),
        (lambda p: [p.mask[:, 0] > 0, p.logits], "output[0] of shape (1, 2, 2)"),
        (lambda p: (p.logits, p.maps.softmax(1)), "output[1]"),
        (lambda p: {"logits": p.logits, "attention_mask": p.mask}, "output['attention_mask']"),
        (lambda p: {"logits": p.logits, "aux": {"masks": [p.mask]}}, "output['aux']['masks'][0]"),
        (lambda p: Result(p.logits, SimpleNamespace(mask=p.mask)), "output['extra']['mask']"),
        (lambda p: Pair(p.logits, p.age), "output['age'] of shape (1, 1)"),
        (lambda p: {"logits": p.logits, "hearing_loss": p.age}, "output['hearing_loss']"),
        (lambda p: {"logits": p.logits, "hearing_loss": p.age.exp().squeeze()}, "output['hearing_loss']"),
        (lambda p: {"logits": p.logits[:, :4], "loss": p.logits[:, 4:]}, "output['loss']"),
        (lambda p: {"logits": p.logits, "mask_features": p.mask}, "output['mask_features']"),
        (lambda p: {"logits": p.logits, "attention": p.mask.sigmoid()}, "output['attention']"),
        (lambda p: (p.logits, p.age.squeeze()), "output[1] of shape ()"),
        (lambda p: (p.logits[:, :4], p.logits[:, 4:]), "output[1]"),
        (lambda p: (p.logits, p.pooled, p.age.sigmoid()), "output[2]"),
    ],
)
def test_a_second_result_is_named_and_refused(ending, named):
    with pytest.raises(InputError, match=f"{re.escape(named)}.*only one output.*`keep_output="):
        opened(ending_in(ending), size=(8, 8))


@pytest.mark.parametrize(
    "ending",
    [
        lambda p: (p.pooled, p.logits),
        lambda p: (p.logits, functional.normalize(p.pooled)),
        lambda p: (p.logits, p.tokens),
        lambda p: (p.logits, [p.attention, p.attention[:, None]]),
        lambda p: (p.logits.softmax(1), p.logits, p.logits.argmax(1)),
        lambda p: (p.logits, torch.tensor(100.0)),
        lambda p: {"loss": p.age.sum(), "logits": p.logits, "hidden_states": (p.maps,), "features": p.maps},
        lambda p: {"logits": p.logits, "patch_features": p.tokens[:, 1:], "aux_loss": p.pooled.var()},
        lambda p: Result(p.logits, p.pooled),
    ],
)
def test_by_products_are_left_out_with_a_note(ending):
    model, notes = opened_with_notes(ending_in(ending), size=(8, 8))
    assert_same(model.run(X), part("logits"))
    assert "is taken. Left out: output[" in notes


def test_what_holds_no_tensor_is_no_output():
    model, notes = opened_with_notes(
        ending_in(lambda p: (None, {"out": p.logits, "id": "a"}, [])), size=(8, 8)
    )
    assert_same(model.run(X), part("logits"))
    assert notes == ""


def test_features_leave_out_classifiers_but_not_a_mask():
    for ending in (lambda p: (p.logits, p.age), lambda p: (p.logits, p.age, p.pooled)):
        assert_same(opened(ending_in(ending), size=(8, 8), features=True).run(X), part("pooled"))
    with pytest.raises(InputError, match="only one output"):
        opened(ending_in(lambda p: (p.logits, p.mask)), size=(8, 8), features=True)


@pytest.mark.parametrize(
    ("ending", "name", "message"),
    [
        (lambda p: (p.logits, p.mask), "1", r"no output 1 that is one vector.*Pass `keep_output='0'`\."),
        (lambda p: p.logits, "age", "Leave out `keep_output`"),
        (lambda p: p.logits.argmax(1), None, "no vector of floats"),
        (lambda p: {"mask": p.mask}, None, r"output\['mask'\] of shape \(1, 1, 2, 2\)"),
    ],
)
def test_outputs_that_cannot_be_kept(ending, name, message):
    with pytest.raises(InputError, match=message):
        opened(ending_in(ending), size=(8, 8), keep_output=name)


def test_the_hidden_states_of_transformers_are_by_products():
    theirs = tiny.transformers_model(
        "DeiTForImageClassificationWithTeacher", output_hidden_states=True, return_dict=False
    )
    (model, notes), x = opened_with_notes(theirs), normal(1, 3, 64, 64)
    theirs.config.return_dict = True
    assert_same(model.run(x), theirs(torch.from_numpy(x)).logits.detach().numpy())
    assert "output['logits'] is taken" in notes


def test_one_output_is_exported_on_purpose_and_checked_again(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from tests.models.test_outputs import ending_in\n"
        "net = ending_in(lambda p: {'logits': p.logits, 'aux': {'age': p.age}})"
    )
    command = ("onnx", "net.py:net", "--size", 8, "--preprocessing", "imagenet", "-o", "b")
    refusal = cli(*command)
    assert (refusal.code, (tmp_path / "b").exists()) == (2, False)
    assert "pass --keep-output logits or --keep-output aux.age." in refusal.err
    assert cli(*command, "--keep-output", "aux.age", "--task", "regress").code == 0
    assert_same(vitexport.load("b").run(X), part("age"))
    assert vitexport.load("b").predict(blobs(0)).values
    data = write_folder(tmp_path / "data", 2)
    assert vitexport.check("b", data=data).reference == "PyTorch"


def test_an_unknown_output_gets_the_names_that_there_are():
    with pytest.raises(InputError, match="no output mask") as raised:
        opened(ending_in(lambda p: Pair(p.logits, p.age)), size=(8, 8), keep_output="mask")
    assert raised.value.fix == "Pass `keep_output='scores'` or `keep_output='age'`."
