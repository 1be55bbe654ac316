import codecs
import csv
import io
import json
import random

import pytest

from vitexport import InputError, VitexportWarning
from vitexport.media.labels import LabelFile, Labels
from vitexport.models import class_names

NAMES = ("tench, Tinca tinca", "café au lait", "jack-o'-lantern", "3D printer")
IDS = ("n01440764", "n07920052", "n03590841", "n04004767")
SHUFFLED = [(2, NAMES[2]), (0, NAMES[0]), (3, NAMES[3]), (1, NAMES[1])]


def table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def parsed(content, folder, classes=4, name="labels.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return LabelFile.read(folder / name).parse(classes)


FORMS = {
    "lines": "\n".join(NAMES),
    "blank rows": "\n \n" + "\n\n".join(NAMES) + "\n\n\n",
    "a comment": "# Our classes\n" + "\n".join(NAMES),
    "a header": "Label\n" + "\n".join(NAMES),
    "index name": "\n".join(f"{index} {name}" for index, name in SHUFFLED),
    "from one": "\n".join(f"{index + 1}: {name}" for index, name in SHUFFLED),
    "name index": "\n".join(f"{name} {index}" for index, name in SHUFFLED),
    "pairs under a header": "id name\n" + "\n".join(f"{index} {name}" for index, name in SHUFFLED),
    "unquoted commas": "\n".join(f"{index},{name}" for index, name in SHUFFLED),
    "one column": table([name] for name in NAMES),
    "empty cells": table([name, "", ""] for name in NAMES) + ",,\n",
    "one row": table([NAMES]),
    "csv": table([("index", "label"), *SHUFFLED]),
    "all quoted": table(SHUFFLED, quoting=csv.QUOTE_ALL),
    "semicolons": "sep=;\n" + table([("Nr", "Klasse"), *SHUFFLED], ";"),
    "tabs, name first": table([("name", "id"), *(row[::-1] for row in SHUFFLED)], "\t"),
    "more columns": table([("index", "count", "name"), *((index, "many", name) for index, name in SHUFFLED)]),
    "no index": table([("name", "colour"), *((name, "red") for name in NAMES)]),
    "pandas, sorted": table(
        [("", "class_id", "class_name"), *((row, *pair) for row, pair in enumerate(SHUFFLED))]
    ),
    "pandas, no name": table([("0",), *([name] for name in NAMES)]),
    "pandas json": json.dumps({"name": dict(SHUFFLED)}),
    "assignment": f"classes = {NAMES!r}",
    "bullets": "names:\n" + "\n".join(f"  - {name}" for name in NAMES),
    "numbered": "\n".join(f"{index + 1}. {name}" for index, name in SHUFFLED),
    "json list": json.dumps(NAMES, indent=1),
    "json map": json.dumps(dict(SHUFFLED), ensure_ascii=False),
    "class_to_idx": json.dumps({name: index for index, name in SHUFFLED}),
    "config.json": json.dumps({"hidden_size": 8, "id2label": dict(SHUFFLED)}),
    "objects": json.dumps({"categories": [{"id": index, "name": name} for index, name in SHUFFLED]}),
    "python": repr(dict(SHUFFLED)),
    "yaml": "names:\n" + "\n".join(f"  {index}: {name}" for index, name in SHUFFLED),
}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_encoding_gives_the_same_labels(form, tmp_path):
    for encoding in ENCODINGS:
        for end in ("\n", "\r\n", "\r"):
            content = FORMS[form].replace("\n", end).encode(encoding)
            assert parsed(content, tmp_path) == Labels(NAMES), (encoding, end)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(" ".join, zip(IDS, NAMES, strict=True))),
        table([("wnid", "name"), *zip(IDS, NAMES, strict=True)]),
        json.dumps(dict(zip(IDS, NAMES, strict=True))),
        json.dumps({index: [IDS[index], name] for index, name in SHUFFLED}),
    ],
)
def test_wordnet_ids_are_kept(text, tmp_path):
    assert parsed(text, tmp_path) == Labels(NAMES, IDS)


@pytest.mark.parametrize(
    "names",
    [
        ("1 euro", "2 euro"),
        ("10 cents", "20 cents", "1 euro"),
        ("stage 1", "stage 2", "stage 3"),
        ("3", "1", "2"),
        ("name", "label"),
        ("[bold]a", "<script>", "# b"),
        ("only one, with a comma",),
    ],
)
def test_names_that_look_like_syntax_stay_names(names, tmp_path):
    assert parsed("\n".join(names), tmp_path, len(names)).names == names


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ("кошка", "собака", "лошадь", "большая птица")),
        ("gb18030", ("小猫", "金毛猎犬", "自行车", "飞机和汽车")),
        ("cp932", ("ねこ", "いぬ", "自転車", "ひこうき")),
    ],
)
def test_a_guessed_encoding_is_named(encoding, names, tmp_path):
    with pytest.warns(VitexportWarning, match=f"read as {encoding}"):
        assert parsed("\r\n".join(names).encode(encoding), tmp_path).names == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\nc", "has 3 labels, and the model has 4"),
        ("background\na\nb\nc\nd", "has 5 labels"),
        ("name\na\nb\nc", "has 3 labels"),
        ("", "has 0 labels"),
        ("0,a\n1,b\n1,c\n2,d", "gives 1 to two classes"),
        ("0 a\n1 b\n1 c\n2 d", "gives 1 to two classes"),
        ('{"0": "a", "1": ', "not a JSON list or map"),
        ('{"a": {"b": null}, "c": 1.5}', "not a JSON list or map"),
        (b"PK\x03\x04\x14\x00\x06", "not a text file"),
        (codecs.BOM_UTF16_LE + b"a", "not a text file"),
    ],
)
def test_what_is_wrong_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parsed(content, tmp_path)


def test_any_text_gives_the_right_count_or_an_error(tmp_path):
    draw, outcomes = random.Random(0), set()
    pieces = [*"ab01 ,;\t\"'[]{}:#²é", "\n", "\n", "\r\n", "n01440764", "name", "9" * 30]
    for _ in range(2000):
        try:
            assert len(parsed("".join(draw.choices(pieces, k=draw.randrange(16))), tmp_path, 2).names) == 2
            outcomes.add("parsed")
        except InputError:
            outcomes.add("refused")
    assert len(outcomes) == 2


def test_imagenets_classes_in_other_words_answer_to_their_ids():
    imagenet = class_names.of("imagenet")
    short = Labels(tuple(name.partition(",")[0].replace(" ", "_") for name in imagenet.names))
    assert class_names.with_wordnet_ids(short).ids == imagenet.ids
    for other in (short.names[::-1], tuple(map(str, range(1000))), ("a",) * 1000):
        assert class_names.with_wordnet_ids(Labels(other)).ids is None
