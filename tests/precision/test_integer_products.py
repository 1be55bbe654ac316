import pytest

from tests.support.graphs import assert_same, normal, operators, parse, random_convolution, run
from vitexport.precision.int8.forms import make_integer_model, tensorrt_form
from vitexport.precision.int8.search import candidates
from vitexport.precision.integer_products import integer_sums_are_exact, multiply_in_integers
from vitexport.precision.session import round_fp16


@pytest.mark.parametrize("seed", [None, *range(3)])
def test_integer_kernels_give_what_the_pairs_say(seed):
    if not integer_sums_are_exact():
        pytest.skip("This CPU's integer kernels saturate, so the gates do not use them.")
    layer, weight = ("MatMul", normal(16, 24)) if seed is None else random_convolution(seed)
    body = f"a = Relu(input) c = {layer}(a, w{'' if seed is None else ', b'}) logits = Neg(c)"
    constants = {"w": weight} | ({} if seed is None else {"b": normal(16)})
    model = parse(f"g (float[1, 17, 16, 16] input) => (logits) {{ {body} }}", **constants)
    images, x = [{"input": normal(1, 17, 16, 16, seed=each)} for each in range(4)], 3 * normal(1, 17, 16, 16)
    pairs = tensorrt_form(
        make_integer_model(model, next(candidates(model, (images, images))).by_site), images
    )
    integers = pairs.clone()
    assert multiply_in_integers(integers) == 1
    assert not {"MatMul", "Conv"} & set(operators(integers))
    round_fp16(pairs), round_fp16(integers)
    assert_same(run(integers, x), run(pairs, x), 2e-3)
