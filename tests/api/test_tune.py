"""The search, on a fake clock: real timings would make its choices differ from run to run."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest

import vitexport
from vitexport import InputError, VitexportWarning
from vitexport.api import tune as tune_module
from vitexport.backends import openvino
from vitexport.bundle.reading import open_bundle
from vitexport.graph import files
from vitexport.graph.editing import nodes
from vitexport.precision.int8 import forms
from vitexport.stages import race, tuner
from vitexport.stages.schedules import work


@pytest.fixture
def clock(monkeypatch, vit_bundle):
    """Milliseconds by precision and back end, less for each merged token. Tracing is done once for all."""
    costs = {"fp32": 10.0, "int8": 5.0, "cpu": 1.0, "openvino": 1.5, "token": 0.05, "bfloat16": 1.0}

    def fake(calls, rounds):
        runners = [call.func.__self__ for call in calls]
        mergings = [each.merging for each in runners]
        merged = [(1 - work(each.schedule, 2, 17)) * 17 if each else 0 for each in mergings]
        return [
            [whole(each) * (1 - costs["token"] * tokens)]
            for each, tokens in zip(runners, merged, strict=True)
        ]

    def whole(pipeline):
        cost = costs[pipeline.spec.precision] * costs[pipeline.spec.backend]
        return cost * costs["bfloat16"] ** pipeline.runners[0].bfloat16

    def exported(model, output, **options):
        files = {name: vit_bundle.manifest.files[name] for name in ("reference.npz", "fp32.onnx")}
        manifest = vit_bundle.manifest.model_copy(update={"files": files, "quantization": None})
        return replace(vit_bundle, path=shutil.copytree(vit_bundle.path, output), manifest=manifest)

    monkeypatch.setattr(tuner, "time_interleaved", fake)
    monkeypatch.setattr(tune_module, "export", exported)
    return costs


@pytest.fixture
def tune(photos, tmp_path):
    return lambda **options: vitexport.tune(
        "tiny_vit",
        **{"calib": photos, "output": tmp_path / "b", "backend": "cpu", "candidates": False} | options,
    )


def test_the_fastest_within_the_budget_is_written_and_runs_by_default(clock, tune):
    with pytest.warns(VitexportWarning, match="20 held-out samples cannot show 98.0% agreement"):
        report = tune(min_agreement=0.98)
    winner, manifest = report.winner, open_bundle(report.bundle).manifest
    assert (winner.precision, winner.passed, winner.merge_tokens > 0) == ("int8", True, True)
    assert winner.speedup == max(point.speedup for point in report.tried if point.passed)
    assert any(point.speedup > winner.speedup for point in report.frontier), "the budget is what stopped it"
    assert (manifest.merging.as_option, min(manifest.merging.schedule)) == (
        winner.merge_schedule,
        winner.merge_from,
    )
    assert manifest.files["int8-cpu.onnx"].check.noise == pytest.approx(winner.noise)
    assert manifest.quantization.min_agreement == 0.98
    assert (vitexport.load(report.bundle).precision, vitexport.check(report.bundle).passed) == ("int8", True)
    (step,) = vitexport.info(report.bundle).steps
    assert (step.function, step.model, step.options["min_agreement"]) == ("tune", manifest.model, 0.98)


@pytest.fixture
def for_the_board(clock, tune, made_once, tmp_path, monkeypatch):
    monkeypatch.setattr("vitexport.precision.qdq._TOKENS", range(17, 18))
    tuned = made_once("tuned", lambda folder: tune(output=folder, candidates=True, min_agreement=0.95))
    return open_bundle(shutil.copytree(tuned, tmp_path / "board"))


@pytest.fixture
def board_clock(monkeypatch):
    costs = {
        "fp16": 9.0,
        "fp16-unmerged": 8.0,
        "int8": 6.0,
        "int8-unmerged": 4.0,
        "int8-attention": 5.0,
        "fp32": 12.0,
    }
    monkeypatch.setattr(
        race,
        "time_interleaved",
        lambda calls, _: [[costs[each.func.__self__.spec.variant.name]] for each in calls],
    )
    monkeypatch.setattr(race, "warm_up", lambda *_: None)
    return costs


def test_candidates_for_tensorrt_are_stored_each_with_its_check(for_the_board):
    manifest = for_the_board.manifest
    assert [each.name for each in manifest.candidates] == ["fp16-unmerged", "int8-unmerged", "int8-attention"]
    plain, attention = (manifest.files[manifest.graph.onnx(each)].check for each in manifest.candidates[1:])
    assert plain.passed and attention.passed and plain.noise < attention.noise and "merging" not in plain.how
    assert (
        manifest.precisions == ["fp32", "fp16", "int8"] and vitexport.load(for_the_board).precision == "int8"
    )


def test_on_the_board_the_fastest_engine_becomes_the_default(
    for_the_board, board_clock, fake_gpu, cli, photos
):
    outcome = cli("tune", for_the_board.path, "--backend", "tensorrt")
    assert outcome.code == 0 and "int8-unmerged in tensorrt now runs by default" in outcome.out
    assert [each.file for each in fake_gpu.builds] == [
        f"{name}.onnx" for name in ("fp16", "int8", "fp16-unmerged", "int8-unmerged", "int8-attention")
    ]
    with vitexport.load(for_the_board) as model, pickle.loads(pickle.dumps(model)) as again:
        assert (
            model.how == again.how
            and model.how.startswith("engines/int8-unmerged.engine")
            and "merging" not in model.how
        )
    assert vitexport.load(for_the_board, precision="fp16").how.startswith("engines/fp16.engine")
    assert vitexport.pack(for_the_board, "triton").source == "engines/int8-unmerged.engine"
    outcome = cli("check", for_the_board.path, "--data", photos, "--html", "page.html")
    assert outcome.code == 0 and "int8-attention " in outcome.out

    found = vitexport.info(for_the_board)
    assert [each.name for each in found.engines if each.is_fastest] == ["engines/int8-unmerged.engine"]
    assert cli("info", for_the_board.path).out.endswith(f"tune {for_the_board.path} --backend tensorrt\n")

    board_clock["fp16"] = 1
    assert vitexport.tune(for_the_board).winner.precision == "fp16" == vitexport.load(for_the_board).precision
    assert len(fake_gpu.builds) == 5, "none is built again"
    vitexport.quantize(for_the_board, calib=photos)
    assert not for_the_board.locate("engines/fastest.json").exists()


def test_an_engine_that_is_wrong_or_does_not_fuse_cannot_win(for_the_board, board_clock, fake_gpu):
    fake_gpu.spoil = lambda logits: -logits if fake_gpu.builds[-1].file == "int8-unmerged.onnx" else logits
    fake_gpu.inspect = lambda layers: [each for each in layers if "mha" not in each["Name"]]
    with pytest.warns(VitexportWarning) as notes:
        report = vitexport.tune(for_the_board, backend="tensorrt")
    assert (report.winner.precision, report.winner.form, len(report.tried)) == ("int8", None, 3)
    left_out = [str(each.message) for each in notes if "is left out" in str(each.message)]
    assert "drifts" in left_out[0] and "did not fuse the attention" in left_out[1]


def test_a_bundle_is_tuned_for_another_cpu_too(bundle, board_clock, cli):
    assert (
        vitexport.tune(bundle, backend="cpu").winner.precision == "int8" == vitexport.load(bundle).precision
    )
    assert "needs an NVIDIA GPU" in cli("tune", bundle.path, "--backend", "tensorrt").err
    assert "has no size 32" in cli("tune", bundle.path, "--size", 32).err
    assert "takes no --batch" in cli("tune", bundle.path, "--batch", 2).err


def test_a_bundle_is_searched_again_from_its_exact_model(for_the_board, clock, photos):
    exact = for_the_board.manifest.files["unmerged.onnx"].sha256
    manifest = vitexport.tune(
        for_the_board, calib=photos, merge=False, candidates=False, backend="cpu"
    ).bundle.manifest
    assert (manifest.merging, manifest.candidates) == (None, [])
    assert manifest.files["fp32.onnx"].sha256 == exact and vitexport.check(for_the_board).passed
    assert sorted(each.name for each in for_the_board.path.glob("*.onnx")) == [
        "fp32.onnx",
        "int8-cpu.onnx",
        "int8-fallback.onnx",
        "int8.onnx",
    ]


def test_a_tight_budget_keeps_layers_in_float(clock, tune):
    report = tune(min_agreement=0.997, merge=False)
    assert report.winner.float_layers == len(report.bundle.manifest.quantization.float_layers) > 0
    assert not any(point.merge_tokens for point in report.tried)


def test_int8_that_is_no_faster_is_said_to_be_and_not_kept(clock, tune):
    clock.update(int8=9.8, token=0.001)
    with pytest.warns(VitexportWarning, match=r"INT8 is no faster than FP32 on this machine: 1\.02x"):
        report = tune()
    assert (report.winner.is_exact, sorted(report.bundle.manifest.files)) == (
        True,
        ["fp32.onnx", "reference.npz"],
    )


def test_the_faster_back_end_wins(clock, tune):
    clock.update(openvino=0.5)
    report = tune(backend="auto", merge=False)
    assert (report.winner.backend, report.winner.speedup, report.int8_speedup) == ("openvino", 4, 2)
    assert vitexport.load(report.bundle).backend == "openvino"
    assert vitexport.load(report.bundle, backend="cpu", precision="fp32").how.startswith("fp32.onnx, in ONNX")


def test_bfloat16_runs_only_where_it_was_gated(clock, tune, monkeypatch):
    if not openvino.has_bfloat16():
        pytest.skip("This CPU has no bfloat16.")
    clock.update(bfloat16=0.5)
    report = tune(backend="openvino", merge=False, min_agreement=0.9)
    (checked,) = vitexport.check(report.bundle, precision="int8").stages
    assert report.winner.bfloat16 and checked.passed and "with bfloat16" in checked.how
    assert "bfloat16" not in vitexport.load(report.bundle, precision="fp32").how
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(openvino, "has_bfloat16", lambda: False)
        (wider,) = vitexport.check(report.bundle, precision="int8").stages
    assert "bfloat16" not in wider.how and wider.noise != checked.noise
    with pytest.warns(VitexportWarning, match="no longer tuned"):
        assert not vitexport.quantize(report.bundle).manifest.quantization.bfloat16


def test_bfloat16_that_is_wrong_in_the_final_file_gives_way(clock, tune, monkeypatch):
    if not openvino.has_bfloat16():
        pytest.skip("This CPU has no bfloat16.")
    opening = openvino.OpenVinoRunner.open

    def spoiled(*arguments):
        runner = opening(*arguments)
        if runner.bfloat16:
            infer = runner.infer
            runner.infer = lambda feeds: {"logits": -infer(feeds)["logits"]}
        return runner

    monkeypatch.setattr(openvino.OpenVinoRunner, "open", spoiled)
    clock.update(bfloat16=0.5)
    report = tune(backend="openvino", merge=False, min_agreement=0.9)
    assert (report.winner.precision, report.winner.bfloat16) == ("int8", False)
    assert not report.bundle.manifest.quantization.bfloat16


def test_a_merging_graph_that_bfloat16_cannot_compile_is_tried_without(clock, tune, monkeypatch):
    if not openvino.has_bfloat16():
        pytest.skip("This CPU has no bfloat16.")
    compile_model = openvino.compile_model

    def refusing(module, path, threads, bfloat16=False):
        if bfloat16 and nodes(files.load(path), "TopK"):
            raise RuntimeError("No such kernel")
        return compile_model(module, path, threads, bfloat16)

    monkeypatch.setattr(openvino, "compile_model", refusing)
    clock.update(bfloat16=0.5)
    with pytest.warns(VitexportWarning, match="Bfloat16 is left out"):
        report = tune(backend="openvino", min_agreement=0.9)
    assert {each.bfloat16 for each in report.tried if each.merge_schedule} == {False}


def test_small_layers_are_int8_for_the_cpu_alone(clock, tune, monkeypatch):
    monkeypatch.setattr(tuner, "is_worth_its_error", lambda *_: True)
    monkeypatch.setattr(tuner, "ranked", lambda points: sorted(points, key=lambda it: -it.cpu_only_layers))
    bundle = tune(merge=False, min_agreement=0.9).bundle
    assert "patch_embed.proj" in bundle.manifest.quantization.cpu_only_layers
    for_cpu, for_tensorrt = (files.load(bundle.file(name)) for name in ("int8-cpu.onnx", "int8.onnx"))
    assert (len(nodes(for_cpu, "QLinearConv")), nodes(for_cpu, "Conv")) == (1, [])
    assert nodes(for_tensorrt, "Conv")[0].inputs[1].is_initializer()
    report = vitexport.check(bundle, precision="int8", layers=True)
    (patches,) = (each for each in report.layers[0].layers if each.name == "patch_embed.proj")
    assert report.passed and not patches.left_in_float and 0 < patches.own_error < 0.05


def test_a_slower_back_end_that_was_asked_for_is_said_to_be(clock, tune):
    clock.update(openvino=4)
    with pytest.warns(VitexportWarning, match=r"0\.50x the speed of ONNX Runtime's FP32"):
        tune(backend="openvino", merge=False)


def test_quantizing_again_says_that_it_ends_the_tuning(clock, tune):
    bundle = tune(merge=False).bundle
    with pytest.warns(VitexportWarning, match="no longer tuned"):
        assert vitexport.quantize(bundle).manifest.tuning is None


def test_a_winner_whose_tensorrt_file_fails_gives_way(clock, tune, monkeypatch):
    tensorrt_form = forms.tensorrt_form

    def without_the_heads_bias(integers, *arguments):
        model = tensorrt_form(integers, *arguments)
        if len(integers.by_site) == 12:
            model.graph[-1].replace_input_with(2, None)
        return model

    monkeypatch.setattr(forms, "tensorrt_form", without_the_heads_bias)
    report = tune(merge=False)
    assert {each.passed for each in report.tried if each.precision == "int8" and not each.float_layers} == {
        False
    }
    assert report.winner.float_layers == len(report.bundle.manifest.quantization.float_layers) > 0


def test_the_table(clock, cli, photos):
    outcome = cli("tune", "tiny_vit", "--calib", photos, "--no-merge", "--backend", "cpu")
    (row,) = (line.split() for line in outcome.out.splitlines() if "WINNER" in line)
    assert (outcome.code, row[:6]) == (0, ["int8", "cpu", "0", "none", "5.00", "2.00x"])


def test_the_command_on_the_real_clock(cli, photos):
    outcome = cli("tune", "tiny_vit", "--random-weights", "--size", "32", "--calib", photos, "--json")
    report = json.loads(outcome.out)
    assert report["winner"] in report["frontier"] and report["winner"]["passed"]
    assert (report["bundle"], report.get("int8_speedup")) == ("exports/tiny_vit", None)
    assert "INT8 is left out" in outcome.err, "five tokens are too few for it"
    assert open_bundle("exports/tiny_vit").manifest.preprocessing.size == (32, 32)


@pytest.mark.parametrize("option", [{"int8": True}, {"backend": "tensorrt"}, {"threads": 0}, {"calib": None}])
def test_a_wrong_option_is_refused(tune, option):
    with pytest.raises(InputError, match=r"int8|tensorrt|0 threads|needs images"):
        tune(**option)
