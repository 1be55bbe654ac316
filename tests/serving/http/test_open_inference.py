"""The routes under /v2, through NVIDIA's own client."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from google.protobuf.json_format import ParseDict
from hypothesis import given, settings, strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import vitexport
from tests.support.drawing import blobs
from tests.support.memory import traced_peak
from tests.support.triton import ModelConfig
from vitexport import InputError
from vitexport.bundle.graphs import Graph, TensorSpec
from vitexport.bundle.reading import read_bundle
from vitexport.serving.http.open_inference import (
    InferRequest,
    read_request,
    reading_bytes,
    replying_bytes,
    write_reply,
)

CHECKOUT = Path(__file__).parents[3]
BYTES = CHECKOUT / "tests/bundle/format_2"
"""It takes uint8, and has labels."""


def tensor(batch, name="input", binary=True):
    return triton.InferInput(name, batch.shape, np_to_triton_dtype(batch.dtype)).set_data_from_numpy(
        batch, binary
    )


def test_health_and_metadata(client):
    with triton.InferenceServerClient(client.address) as own:
        assert own.is_server_live() and own.is_server_ready() and own.is_model_ready("vit", "1")
        assert not own.is_model_ready("other") and not own.is_model_ready("vit", "2")
        assert "binary_tensor_data" in own.get_server_metadata()["extensions"]
        assert own.get_model_repository_index() == [{"name": "vit", "version": "1", "state": "READY"}]
        metadata, config = (
            own.get_model_metadata("vit"),
            ParseDict(own.get_model_config("vit"), ModelConfig()),
        )
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3, 64, 64]}]
    assert metadata["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [-1, 10]}]
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (1, [3, 64, 64], [10])
    assert json.loads(config.parameters["vitexport.preprocessing"].string_value)["size"] == [64, 64]


def test_a_batch_in_every_encoding(serve, detector):
    model = vitexport.load(detector, threads=1)
    batch = np.stack([model.preprocess(blobs(seed)) for seed in range(2)])
    mixed = [triton.InferRequestedOutput("boxes", False), triton.InferRequestedOutput("logits")]
    with triton.InferenceServerClient(serve(detector, name="d").address) as own:
        results = [
            own.infer("d", [tensor(batch)], request_id="7"),
            own.infer("d", [tensor(batch, binary=False)], "1", mixed),
            own.async_infer("d", [tensor(batch)]).get_result(),
            *(
                own.infer(
                    "d",
                    [tensor(batch)],
                    request_compression_algorithm=each,
                    response_compression_algorithm=each,
                )
                for each in ("gzip", "deflate")
            ),
        ]
    assert results[0].get_response()["id"] == "7" and "data" in results[1].get_output("boxes")
    for name, values in model.run(batch).items():
        for result in results:
            np.testing.assert_allclose(result.as_numpy(name), values, atol=1e-4)


@pytest.mark.parametrize("binary", [True, False])
def test_a_second_input_may_be_sent_or_left_out(binary, serve, rt_detr):
    model = vitexport.load(rt_detr, threads=1)
    batch = np.stack([model.preprocess(blobs(seed)) for seed in range(2)])
    sizes, name = np.array([[640, 480], [100, 300]]), "orig_target_sizes"
    asked = [triton.InferRequestedOutput(each, binary) for each in ("labels", "boxes", "scores")]
    with triton.InferenceServerClient(serve(rt_detr, name="d").address) as own:
        assert own.get_model_metadata("d")["inputs"][1] == {
            "name": name,
            "datatype": "INT64",
            "shape": [-1, 2],
        }
        for inputs in ({"input": batch}, {name: sizes, "input": batch}):
            result = own.infer(
                "d", [tensor(each, key, binary) for key, each in inputs.items()], outputs=asked
            )
            assert result.as_numpy("labels").dtype == np.int64
            for key, values in model.run(inputs).items():
                np.testing.assert_allclose(result.as_numpy(key), values, atol=1e-3)
        for wrong in ([tensor(sizes, name)], [tensor(batch), tensor(sizes[:1], name)]):
            with pytest.raises(InferenceServerException, match=f"400.* takes input and {name}"):
                own.infer("d", wrong)


def test_classification_of_bytes(serve):
    model = vitexport.load(BYTES)
    batch, top = model.preprocess(blobs(0))[None], model.predict(blobs(0), top=3).top
    with triton.InferenceServerClient(serve(BYTES).address) as own:
        for binary in (True, False):
            asked = [triton.InferRequestedOutput("logits", binary, class_count=3)]
            (row,) = own.infer("format_2", [tensor(batch, binary=binary)], outputs=asked).as_numpy("logits")
            found = [(each.decode() if binary else each).split(":") for each in row]
            assert [(int(index), label) for _, index, label in found] == [
                (each.index, each.label) for each in top
            ]
            assert float(found[0][0]) == pytest.approx(model.run(batch).max(), abs=1e-5)


def test_errors_reach_the_client(client):
    good = np.zeros((1, 3, 64, 64), np.float32)
    shared = triton.InferInput("input", good.shape, "FP32").set_shared_memory("region", good.nbytes)
    with triton.InferenceServerClient(client.address) as own:
        for name, given_, outputs, message in (
            ("other", tensor(good), None, "404.* only the model vit"),
            ("vit", tensor(good, "image"), None, "400.* takes 'input' as FP32"),
            ("vit", tensor(good.astype(np.float16)), None, "as FP16"),
            ("vit", tensor(good.repeat(2, 0)), None, "batches of up to 1"),
            ("vit", tensor(good + np.nan), None, "NaN"),
            ("vit", tensor(good.repeat(30, 0)), None, "413"),
            ("vit", tensor(good), [triton.InferRequestedOutput("scores")], "outputs are logits"),
            ("vit", shared, None, "no shared memory"),
        ):
            with pytest.raises(InferenceServerException, match=message):
                own.infer(name, [given_], outputs=outputs)


@pytest.mark.parametrize("binary", [False, True])
def test_an_overflow_is_an_error_and_never_null(binary, client):
    huge, asked = np.full((1, 3, 64, 64), 3e38, np.float32), [triton.InferRequestedOutput("logits", binary)]
    with (
        triton.InferenceServerClient(client.address) as own,
        pytest.raises(InferenceServerException, match=r"500.* gave NaN or infinity"),
    ):
        own.infer("vit", [tensor(huge, binary=binary)], outputs=asked)


@pytest.mark.parametrize("item", ["0.5", "[0.5]", "[[]]", '1e9,"\U0001f600' + "a" * 20 + '"', "{}"])
def test_json_takes_no_more_memory_than_is_claimed_for_it(item):
    shape = (1, 3, 256, 256)
    takes = TensorSpec(shape=shape)
    graph = Graph(inputs=(takes,), outputs=(takes,))
    head = json.dumps({"name": takes.name, "shape": shape, "datatype": "FP32"})[:-1]
    body = f'{{"inputs": [{head}, "data": [{",".join([item] * np.prod(shape))}]}}]}}'.encode()
    if item[-1] in '"}':
        with pytest.raises(InputError, match="more in it than the 196,608 numbers"):
            reading_bytes(body, None, graph)
    else:
        with traced_peak() as peak, suppress(InputError):
            read_request(body, None, graph)
        assert peak() < reading_bytes(body, None, graph) < 4 * peak()


@pytest.mark.parametrize("parameters", [{}, {"binary_data": True}, {"classification": 10**9}])
def test_nor_does_a_reply(parameters):
    output = TensorSpec(name="logits", shape=(1, 4, 64, 48))
    graph = Graph(inputs=(TensorSpec(shape=(1, 1)),), outputs=(output,))
    given_ = {"name": "input", "shape": [1], "datatype": "FP32"}
    request = InferRequest(inputs=[given_], outputs=[{"name": output.name, "parameters": parameters}])
    rows = np.random.default_rng(0).normal(0, 1e-9, output.batched(4)).astype(np.float32)
    with traced_peak() as peak:
        text, binary = write_reply(request, [{output.name: each} for each in rows], graph, (), {})
    assert peak() < replying_bytes(request, [{"input": np.zeros(1)}] * 4, graph, ())
    if not parameters:
        assert json.loads(b"".join(text))["outputs"][0]["data"] == np.ravel(rows).tolist() and not binary


_GRAPH = read_bundle(BYTES).manifest.graph
_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text("1e-a", max_size=3), st.lists, max_leaves=5
)


@settings(max_examples=80)
@given(st.sampled_from(["name", "shape", "datatype", "data", "parameters", "first"]), _VALUES)
def test_a_request_with_any_wrong_part_is_read_exactly_or_refused(key, value):
    data = [value if key == "first" else 7, *[7] * (32 * 32 * 3 - 1)]
    given_ = {"name": "input", "shape": [1, 32, 32, 3], "datatype": "UINT8", "data": data} | {key: value}
    try:
        _, (sample,) = read_request(json.dumps({"inputs": [given_]}).encode(), None, _GRAPH)
    except InputError:
        return
    assert key == "first" and sample["input"].ravel().tolist() == [float(each) for each in data]


def test_the_client_in_the_docs(client, vit_bundle, capsys, monkeypatch):
    (program,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/serve.md").read_text(), re.DOTALL)
    monkeypatch.chdir(CHECKOUT)
    exec(program.replace("exports/vit", str(vit_bundle.path)).replace("127.0.0.1:8000", client.address), {})
    assert (
        int(capsys.readouterr().out) == vitexport.load(vit_bundle).predict("calibration/cat.jpg").top[0].index
    )
