import json
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from tests.support.datasets import manifest_of
from vitexport import InputError, VitexportWarning
from vitexport.data.categories import Categories


def classes(names, labels, used=None, ignored=()):
    names = names if isinstance(names, dict) else dict(enumerate(names, 1))
    return Categories(names, used or set(names), ignored, Path("set.json")).classes(manifest_of(labels))


@pytest.mark.parametrize(
    ("names", "labels", "indices"),
    [
        (["Dog", "tabby_cat"], ["N/A", "tabby cat", "N/A", "dog", "bird"], [3, 1]),
        (["tv", "potted plant", "motorcycle"], ["motorbike", "pottedplant", "tvmonitor"], [2, 1, 0]),
        (["t-shirt", "sofa", "couch"], ["couch", "sofa", "T shirt"], [2, 1, 0]),
        (["crane", "dog", "crane"], ["crane", "dog", "crane"], [0, 1, 2]),
        (["crane", "dog", "crane"], ["N/A", "crane", "dog", "crane"], [1, 2, 3]),
    ],
)
def test_names_decide_without_a_note(names, labels, indices):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(classes(names, labels).values()) == indices


def test_roboflows_empty_first_category_may_share_a_name():
    assert classes({0: "cars", 1: "cars"}, ["cars", "cars"], used={1}) == {1: 1}
    assert classes({0: "cars", 1: "cars"}, ["cars"], used={1}) == {1: 0}


@pytest.mark.parametrize(
    ("names", "labels", "found", "note"),
    [
        (["cat", "dog", "bus"], ["background", "dog"], {2: 1}, "covers 1 of the 3.*'cat' .id 1., 'bus'"),
        (["sofa", "couch"], ["couch"], {2: 0}, "covers 1 of the 2.*'sofa'"),
        (["car", "Car"], ["bus", "car"], {1: 1, 2: 1}, "count as one: 'car' .id 1., 'Car'"),
        (["a", "b", "c"], 3, {1: 0, 2: 1, 3: 2}, "ids 1 to 3 are taken as its classes 0 to 2"),
        ({1: "a", 5: "b", 9: "c"}, 3, {1: 0, 5: 1, 9: 2}, "ids 1 to 9"),
        ({1: "b", 0: "a"}, 2, {0: 0, 1: 1}, "own index"),
        ({1: "a", 2: "b", 4: "c"}, 5, {1: 1, 2: 2, 4: 4}, "own index"),
        (["", ""], ["a", "b"], {1: 0, 2: 1}, "names no categories"),
    ],
)
def test_what_a_reader_of_the_map_must_know_is_noted(names, labels, found, note):
    with pytest.warns(VitexportWarning, match=note):
        assert classes(names, labels) == found


@pytest.mark.parametrize(
    ("names", "labels", "says"),
    [
        (["car", "people"], ["car", "bus", "person"], "lacks: 'people' .id 2.*lacks: .*'person'"),
        (["size 1 2"], ["size 12"], "the model lacks: 'size 1 2'"),
        (["crane"], ["crane", "dog", "crane"], "'crane' .id 1. in set.json fits the model's classes 0 and 2"),
        (["a", "b", "c"], 4, "ids alone do not say.*'a' .id 1.*`labels=FILE`"),
        (["a", "b", "c"], 80, "ids alone do not say"),
        (["a", "b", "c"], 2, "ids alone do not say"),
        ({1: "person", 79: "oven"}, 80, "ids alone do not say"),
        ({2: "b", 1: "a"}, 2, "ids alone do not say"),
        ({0: "", 1: ""}, ["N/A", "a", "b"], "classes.txt"),
    ],
)
def test_doubt_stops_and_names_the_categories(names, labels, says):
    with pytest.raises(InputError, match=says):
        classes(names, labels)


def test_the_fix_for_categories_that_the_model_lacks_works_as_it_is_written():
    names, labels = ["car", "forklift", "żuraw"], ["bus", "car"]
    with pytest.raises(InputError) as caught:
        classes(names, labels)
    ignored = json.loads(caught.value.fix.partition('"ignore":')[2])
    with pytest.warns(VitexportWarning, match="covers 1 of the 3"):
        assert classes(names, labels, ignored=ignored) == {1: 1}
    with pytest.raises(InputError, match="No category"):
        classes(names, labels, ignored=names)


NAMES = st.lists(st.sampled_from("abcde"), min_size=1, max_size=4)


@settings(max_examples=60)
@given(NAMES, NAMES)
def test_a_category_gets_a_class_of_its_name_and_is_dropped_only_if_none_is_left(names, labels):
    with suppress(InputError):
        found = classes(names, labels)
        assert all(labels[index] == names[key - 1] for key, index in found.items())
        assert len(found) == len(names) or set(labels) < set(names)
