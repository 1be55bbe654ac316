import csv
import io
import unicodedata
from contextlib import suppress

import pytest
from hypothesis import given, settings, strategies as st

from vitexport import InputError
from vitexport.bundle.graphs import Graph, TensorSpec
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.records import Weights
from vitexport.data.datasets import Sample, read_dataset
from vitexport.models.checkpoints import libraries

MANIFEST = Manifest(
    vitexport_version="0",
    model="m",
    weights=Weights(origin="random"),
    graphs=[
        Graph(inputs=[TensorSpec(shape=(1, 3, 32, 32))], outputs=[TensorSpec(name="logits", shape=(1, 3))])
    ],
    task="classify",
    preprocessing=libraries.T2T.preprocessing((32, 32)),
    classes=3,
    labels=("tench, Tinca tinca", "café au lait", "dog"),
    class_ids=("n01440764", "n07920052", "n02084071"),
)
FILES = ("a.jpg", "in here/b c.PNG", "in here/é, f;g.jpeg")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in here").mkdir()
    for name in FILES:
        (tmp_path / name).touch()
    return tmp_path


def read(folder, text, encoding="utf-8"):
    (folder / "list.txt").write_bytes(text.encode(encoding))
    return read_dataset(folder / "list.txt", MANIFEST)


@pytest.mark.parametrize("classes", [("0", "1", "2"), MANIFEST.class_ids, MANIFEST.labels])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{path} {name}"),
        ("path label", "{path}   {name}"),
        ("", "{path}\t{name}"),
        ("file,class", '"{path}","{name}"'),
        ("Datei;Klasse", '"{path}";{name};;'),
        ("label,image", '"{name}","{path}"'),
        ("id,filename,split,label", '7,"{path}",val,"{name}"'),
        ('#TYPE Row\n"Path","Label"', '"{path}","{name}"'),
        (",file,fold,Klasse", '0,"{path}",1,"{name}"'),
        ("# made by a script", '"{path}" "{name}"'),
    ],
)
def test_every_form_gives_the_same_samples(header, row, classes, folder):
    rows = [row.format(path=path, name=name) for path, name in zip(FILES, classes, strict=True)]
    wanted = [Sample(folder / name, index) for index, name in enumerate(FILES)]
    for encoding, end in (("utf-8-sig", "\r\n"), ("utf-16", "\r"), ("utf-8", "\n\n")):
        assert read(folder, end.join([header, *rows, ""]), encoding) == wanted


def test_paths_alone_in_any_spelling(folder, monkeypatch):
    text = f'path\n{folder / FILES[0]}\nin here\\b c.PNG\n"{FILES[2]}"\n{folder.name}/a.jpg'
    monkeypatch.chdir(folder.parent)
    samples = read(folder, text)
    assert [sample.path.resolve() for sample in samples] == [folder / name for name in (*FILES, "a.jpg")]
    assert {sample.label for sample in samples} == {None}


def test_a_fold_is_not_a_class(folder):
    assert read(folder, "path,fold\na.jpg,1") == [Sample(folder / "a.jpg", None)]


def test_a_class_folder_with_macos_accents(tmp_path):
    (inner := tmp_path / unicodedata.normalize("NFD", "Café_au_lait")).mkdir()
    (inner / "a.jpg").touch()
    assert read_dataset(tmp_path, MANIFEST)[0].label == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg cat", "'cat' in .* fits none"),
        ("a.jpg,3", "index from 0 to 2"),
        ("a.jpg 0\nin here/b c.PNG", "has no class"),
        ("a.jpg 0\njust words", "names no image: just words"),
        ("file,cat,dog\na.jpg,0,1", "does not say which column"),
        ("path,label", "lists no images"),
    ],
)
def test_what_is_wrong_is_named(text, message, folder):
    with pytest.raises(InputError, match=message):
        read(folder, text)


def test_without_labels_the_fix_is_to_give_some(folder):
    (folder / "a.jpg").unlink()
    with pytest.raises(InputError, match="`labels=FILE`"):
        read_dataset(folder, MANIFEST.model_copy(update={"labels": None, "class_ids": None}))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("lists")).joinpath("a.jpg").touch()
    return folder


STEM = st.text("ab1é ,;.-'", max_size=6).map("x{}x".format)
ROWS = st.lists(
    st.tuples(STEM, st.sampled_from([".jpg", ".PNG", ".mxf"]), st.integers(0, 2)), min_size=1, max_size=4
)


@settings(max_examples=60)
@given(ROWS, st.sampled_from(",;\t|"), st.permutations(["file", "label", "fold"]), st.booleans())
def test_any_table_comes_back_as_it_was_written(scratch, rows, separator, columns, by_name):
    writer = csv.DictWriter(text := io.StringIO(), columns, delimiter=separator)
    writer.writeheader()
    for stem, suffix, index in rows:
        (scratch / f"{stem}{suffix}").touch()
        writer.writerow(
            {"file": stem + suffix, "label": MANIFEST.labels[index] if by_name else index, "fold": 1}
        )
    assert read(scratch, text.getvalue()) == [Sample(scratch / f"{s}{suffix}", i) for s, suffix, i in rows]


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from([*"0 ,;\t\"'#~\\", "\n", "a.jpg", "a.jpg", "dog", "label", "x" * 300]), max_size=8
    )
)
def test_any_text_gives_samples_or_an_error(scratch, pieces):
    with suppress(InputError):
        samples = read(scratch, "".join(pieces))
        assert samples and {sample.label for sample in samples} <= {None, 0, 2}
