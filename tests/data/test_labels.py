import codecs
import csv
import io
import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from vitexport import InputError, VitexportWarning
from vitexport.data.labels import LabelFile, Labels
from vitexport.data.text import read_text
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
    "a pandas Series": table([("", 0), *enumerate(NAMES)]),
    "bullets": "names:\n" + "\n".join(f"  - {name}" for name in NAMES),
    "numbered": "\n".join(f"{index + 1}. {name}" for index, name in SHUFFLED),
    "json list": json.dumps(NAMES, indent=1),
    "json map": json.dumps(dict(SHUFFLED), ensure_ascii=False),
    "class_to_idx": json.dumps({name: index for index, name in SHUFFLED}),
    "config.json": json.dumps({"hidden_size": 8, "id2label": dict(SHUFFLED)}),
    "objects": json.dumps({"categories": [{"id": index, "name": name} for index, name in SHUFFLED]}),
    "python": repr(dict(SHUFFLED)),
    "indices as text": json.dumps({name: str(index) for index, name in SHUFFLED}),
    "label2id as text": json.dumps({"label2id": {name: str(index) for index, name in SHUFFLED}}),
    "pairs, name first": json.dumps([[name, index] for index, name in SHUFFLED]),
    "objects in camel case": json.dumps([{"ClassId": index, "SignName": name} for index, name in SHUFFLED]),
    "lists side by side": json.dumps({"labels": [*dict(SHUFFLED).values()], "ids": [*dict(SHUFFLED)]}),
    "float indices": table([("id", "name"), *((float(index), name) for index, name in SHUFFLED)]),
    "floats in a map": json.dumps({name: float(index) for index, name in SHUFFLED}),
    "no-break spaces": "\n".join(NAMES).replace(" ", "\N{NO-BREAK SPACE}"),
    "an empty column": table([("id", "", "name"), *((index, "", name) for index, name in SHUFFLED)]),
    "three columns": table([("Nr", "Name", "Colour"), *((*row, "red") for row in SHUFFLED)], ";"),
    "cvat": "# label:color_rgb:parts:actions\n" + "\n".join(f"{name}:128,0,0::" for name in NAMES),
    "yolo's list": f"path: ../data\nnc: 4\nnames: {list(NAMES)!r}",
    "yaml": "names:\n" + "\n".join(f"  {index}: {name}" for index, name in SHUFFLED),
}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")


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
        ("0 to 2", "3 to 5", "6 or more"),
        ("0 to 1", "1 to 2", "2 to 3"),
        ("0 - 2 years", "3 - 9 years", "10 - 19 years"),
        ("0-2", "3-9"),
        ("0 rings", "1 ring", "2 rings"),
        ("0 mg", "5 mg", "10 g"),
        ("0 days", "3 weeks"),
        ("index", "middle", "ring"),
        ("target", "clutter"),
        ("healthy", "grade 1", "stage 2"),
        ("001.Albatross", "002.Auklet"),
        ("healthy", "type 1"),
        ("10 €", "20 €"),
        ("µm", "°C", "★★"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("[bold]a", "<script>", "#b"),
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
        ("cp1250", ("żółw", "łoś", "źrebię")),
        ("cp1250", ("kůň", "žába", "čáp")),
        ("cp1254", ("kuş", "ağaç", "kaplumbağa")),
        ("cp874", ("แมว", "สุนัข", "นก")),
        ("cp1252", ("Müller", "Meier")),
        ("cp1252", ("café", "thé")),
        ("cp949", ("고양이", "강아지", "자동차", "비행기")),
        ("cp1253", ("γάτα", "σκύλος", "άλογο")),
        ("cp932", ("ねこ", "いぬ", "自転車", "ひこうき")),
    ],
)
def test_a_legacy_code_page_is_never_guessed(encoding, names, tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        parsed("\r\n".join(names).encode(encoding), tmp_path, len(names))


def test_an_index_with_gaps_names_its_own_classes(tmp_path):
    for text in ('{"3": "c", "1": "a"}', "id,name\n1,a\n3,c", "1 a\n3 c", "names:\n  1: a\n  3: c"):
        with pytest.warns(VitexportWarning, match="names 2 of the 4 classes"):
            assert parsed(text, tmp_path).names == ("0", "a", "2", "c")
    assert parsed("id,name\n1,a\n30,c", tmp_path, 2).names == ("a", "c")


def test_yaml_values_stay_as_they_are_written(tmp_path):
    text = "train: images/train\nnc: 4\nnames:\n- no\n- on\n- 007\n- null\n"
    assert parsed(text, tmp_path, name="data.yaml").names == ("no", "on", "007", "null")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\nc", "has 3 labels, and the model has 4"),
        ("background\na\nb\nc\nd", "has 5 labels"),
        ("name\na\nb\nc", "has 3 labels"),
        ("", "has 0 labels"),
        ("2,a\nn/a,b\n0,c\n1,d", "has 'n/a' among its indices"),
        ('{"a": 2, "b": "n/a", "c": 0, "d": 1}', "has 'n/a' among its indices"),
        ("id,count\n0,31\n1,45\n2,12\n3,7", "which column has the names"),
        ("id,name,count\n0,,31\n1,,45\n2,,12\n3,,7", "nothing in its column 'name'"),
        ("Nr;Name;Colour\n0;;red\n1;;blue\n2;;pink\n3;;grey", "nothing in its column 'Name'"),
        ("id,name\n0,a\n1,\n2,c\n3,d", "no name for the class in row 2"),
        ("0;a;red\n1;b;red\n2;c;red\n3;d;red", "which column has the names"),
        ("Nr;Tier;Farbe\n0;a;red\n1;b;red\n2;c;red\n3;d;red", "which column has the names"),
        ("Our animals,\nid,name\n0,a\n1,b\n2,c\n3,d", "the title 'Our animals,' above"),
        ("Our animals\na\nb\nc\nd", "from 'Our animals' to 'd'.* no title"),
        ("Class,Class\nid,name\n0,a\n1,b\n2,c\n3,d", "'id' among its indices, as a title or a second header"),
        ("id,name\n0,a, or b\n1,b\n2,c\n3,d", "more cells in the row"),
        ("name,weight,rank\na,x,3\nb,x,0\nc,x,1\nd,x,2", "two orders: see 'rank'"),
        ("name,priority\na,2\nb,1\nc,3\nd,4", "two orders: see 'priority'"),
        ("id,trainId,name\n0,1,a\n1,0,b\n2,2,c\n3,3,d", "two orders: see 'trainId'"),
        ("class_id,name\n2,a\n,b\n0,c\n1,d", "has '' among"),
        ("category_id,name\n18,a\n1,b\n3,c\n17,d", "gaps, up to 18"),
        ("0,a\n1,b\n1,c\n2,d", "gives the index 1 to two classes"),
        ('{"0": "a", "1": ', "neither JSON nor YAML"),
        ('{"a": {"b": null}, "c": 1.5}', "not a list or map"),
        ("classes = ['a', 'b', 'c', 'd']", "not a list or map"),
        (b"PK\x03\x04\x14\x00\x06", "not a text file"),
        (codecs.BOM_UTF16_LE + b"a", "not Unicode text"),
    ],
)
def test_what_is_wrong_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parsed(content, tmp_path)


@pytest.mark.parametrize(
    "title",
    ["ClassId", "category_id", "classID", "LABEL-INDEX", "labelid", "species_id", "#id", "No.", "idx"],
)
def test_an_index_column_by_any_name_decides_the_order(title, tmp_path):
    rows = [(title, "name", "images"), *((index, name, 500 - index) for index, name in SHUFFLED)]
    for columns in ((0, 1), (1, 0), (0, 1, 2), (2, 1, 0)):
        assert parsed(table([row[at] for at in columns] for row in rows), tmp_path) == Labels(NAMES)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{title}\na\nb\nc" for title in ("ClassName", "class_labels", "Labels:", "# Ours")),
        "id,name\n0,a\n1,b\n2,c",
        "ClassId,SignName\n0,a\n1,b\n2,c",
        "Nr;Klasse\n1;a\n2;b\n3;c",
        "id name\n0 a\n1 b\n2 c",
        "name,colour\na,red\nb,red\nc,blue",
        "id name\n1 a\n2 b\n3 c",
    ],
)
def test_a_header_is_never_class_0(text, tmp_path):
    text = re.sub(r"\b([abc])\b", r"\1\1", text)
    with pytest.raises(InputError, match="has 3 labels, and the model has 4"):
        parsed(text, tmp_path)
    assert parsed(text, tmp_path, 3).names == ("aa", "bb", "cc")


@pytest.mark.parametrize(
    "names",
    [
        ("healthy", "1 mild", "2 moderate", "3 severe"),
        ("no finding", "1 - mild", "2 - severe"),
        ("no damage", "dent 1", "crack 2"),
        ("#", "$", "%"),
        ("//", "/", "-"),
    ],
)
def test_class_0_is_not_taken_for_a_header(names, tmp_path):
    assert parsed("\n".join(names), tmp_path, len(names)).names == names


@pytest.mark.parametrize("row", ["{} - {}", "{}: {}", "{} -> {}", "{}) {}", "[{}] {}", "{1} - {0}"])
def test_what_parts_an_index_from_a_name_is_not_part_of_the_name(row, tmp_path):
    names = ("No DR", "Mild", "Moderate", "Severe - early")
    text = "\n".join(row.format(index, names[index]) for index in (1, 0, 3, 2))
    assert parsed(text, tmp_path).names == names


def test_names_that_are_numbers(tmp_path):
    assert parsed("id,name,colour\n0,30,red\n1,50,red", tmp_path, 2).names == ("30", "50")
    assert parsed('{"id2label": {"0": "1", "1": "0"}}', tmp_path, 2).names == ("1", "0")
    assert parsed('{"A": 3, "0": 0, "1": 1, "2": 2}', tmp_path).names == ("0", "1", "2", "A")
    for content in ({"1": "50", "0": "30"}, {"50": "1", "30": "0"}, {"50": 1, "30": 0}, {"1": 50, "0": 30}):
        assert parsed(json.dumps(content), tmp_path, 2).names == ("30", "50")


WORD = st.text("bcdéñжß猫", min_size=2, max_size=6)
NAME = st.builds(
    str.format, st.sampled_from(["{}", "{} {}", "{}, {}", "{}'{}", "{}-{}", '{} "{}" x']), WORD, WORD
)
WRITERS = [
    lambda rows: "\n".join(name for _, name in sorted(rows)),
    lambda rows: "\n".join(f"{index} - {name}" for index, name in rows),
    lambda rows: "\r\n".join(f"{index + 1} {name}" for index, name in rows),
    table,
    lambda rows: table([("Name", "CategoryId"), *(row[::-1] for row in rows)], ";"),
    lambda rows: json.dumps({name: str(index) for index, name in rows}, ensure_ascii=False),
    lambda rows: repr(dict(rows)),
]


@settings(max_examples=120)
@given(st.lists(NAME, min_size=2, max_size=6, unique=True), st.sampled_from(WRITERS), st.data())
def test_any_names_come_back_in_the_order_of_their_indices(names, write, data):
    file = LabelFile(Path("labels.txt"), write(data.draw(st.permutations(list(enumerate(names))))))
    assert file.parse(len(names)).names == tuple(names)
    with pytest.raises(InputError, match=f"has {len(names)} labels"):
        file.parse(len(names) + 1)


PIECES = [*"ab01 -|,;\t\"'[]{}:#²é", "\n", "\n", "\r\n", "n01440764", "name", "id", " to ", "9" * 30]
JSON = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["0", "1", "²", "a"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["0", "1", "²", "name", "id", "labels"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join) | JSON.map(json.dumps), st.integers(1, 3))
def test_any_text_gives_the_right_count_or_an_error(text, classes):
    with suppress(InputError):
        names = LabelFile(Path("labels.txt"), text).parse(classes).names
        assert [type(name) for name in names] == [str] * classes


@given(
    st.text(st.characters(exclude_categories=["C"]), max_size=30),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_unicode_is_read_as_it_was_written(tmp_path_factory, text, encoding):
    (path := tmp_path_factory.getbasetemp() / "text.txt").write_bytes(f"a\n{text}".encode(encoding))
    assert read_text(path) == f"a\n{text}"


@pytest.mark.parametrize("row", ["{name}", "{id} {name}", "{id}\t{name}", "{index}: {name}"])
def test_imagenets_own_names_with_all_their_commas(row, tmp_path):
    imagenet = class_names.of("imagenet")
    rows = enumerate(zip(imagenet.ids, imagenet.names, strict=True))
    text = "\n".join(row.format(index=index, id=wordnet, name=name) for index, (wordnet, name) in rows)
    assert parsed(text, tmp_path, 1000).names == imagenet.names


def test_imagenets_classes_in_other_words_keep_their_ids():
    imagenet = class_names.of("imagenet")
    short = Labels(tuple(name.partition(",")[0].replace(" ", "_") for name in imagenet.names))
    assert class_names.with_wordnet_ids(short).ids == imagenet.ids
    for other in (short.names[::-1], tuple(map(str, range(1000))), ("a",) * 1000):
        assert class_names.with_wordnet_ids(Labels(other)).ids is None
