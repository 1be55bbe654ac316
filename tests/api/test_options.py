"""`--size` and `--batch`: every spelling gives the numbers written, and all else a clear error."""

import re

import numpy as np
import pytest
from hypothesis import example, given, strategies as st

from vitexport import InputError
from vitexport.api.options import parse_batch, parse_size
from vitexport.bundle.preprocessing import format_size

NUMBERS = st.integers(-3, 300) | st.integers(2040, 2056) | st.integers()
ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.binary(max_size=2)
    | NUMBERS
    | st.text("0189xX:-,_+. e", max_size=7)
    | st.text(st.sampled_from("1\N{FULLWIDTH DIGIT EIGHT}\N{SUPERSCRIPT TWO}\n\0\N{EN DASH}")),
    lambda parts: st.lists(parts, max_size=3),
    max_leaves=3,
)


def spellings(first, second, separators):
    forms = [(first, second), [str(first), str(second)], np.array([first, second])]
    forms += [f"{first}{space}{each}{space}{second}" for each in separators for space in ("", " ")]
    return forms + [first, str(first), [first]] * (first == second)


def parsed(parse, value):
    try:
        return parse(value)
    except InputError:
        return None


@given(NUMBERS, st.none() | NUMBERS)
@example(8, 2048)
@example(7, 8)
@example(8, 2049)
def test_a_size_is_height_then_width_however_it_is_written(height, width):
    size = height, height if width is None else width
    wanted = size if 8 <= min(size) <= max(size) <= 2048 else None
    for form in (*spellings(*size, "xX,\N{MULTIPLICATION SIGN}"), format_size(size)):
        assert parsed(parse_size, form) == wanted, form


@given(NUMBERS, st.none() | NUMBERS)
@example(1, 256)
@example(0, 1)
@example(1, 257)
def test_a_batch_has_both_its_ends_however_it_is_written(smallest, largest):
    largest = smallest if largest is None else largest
    wanted = range(smallest, largest + 1) if 1 <= smallest <= largest <= 256 else None
    for form in spellings(smallest, largest, ":-"):
        assert parsed(parse_batch, form) == wanted, form


@pytest.mark.parametrize("parse", [parse_size, parse_batch])
@given(value=ANYTHING)
@example(value="1_8")
@example(value=b"88")
@example(value="9" * 5000)
def test_anything_else_is_refused_or_read_as_the_numbers_in_it(parse, value):
    if (got := parsed(parse, value)) is not None:
        written = [int(digits) for digits in re.findall(r"\d+", str(value))]
        assert [got[0], got[-1]] == (written * 2 if len(written) == 1 else written)
