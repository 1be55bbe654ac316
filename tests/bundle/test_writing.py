import errno
import subprocess
import sys

import pytest

from tests.support.folders import snapshot
from vitexport import InputError, MachineError
from vitexport.bundle.reading import open_bundle
from vitexport.bundle.writing import creating, editing

# In copy n, a child replaces two files and drops three, and dies without cleaning up at its nth change to
# the disk. The copies end with the first child that lives.
DYING_WRITERS = """
import itertools, os, shutil, sys
from vitexport.bundle.writing import editing

for left in itertools.count():
    folder = shutil.copytree(sys.argv[1], str(left))
    if os.fork() == 0:
        break
    if (code := os.waitstatus_to_exitcode(os.wait()[1])) != 9:
        sys.exit(code)

with editing(folder) as draft:
    for name in ("fp32.onnx", "reference.npz"):
        draft.stage(name).write_text("new")
        draft.record(name)
    kept = {name: file for name, file in draft.manifest.files.items() if "int8" not in name}
    draft.update(files=kept, quantization=None)

    def count_down(event, arguments):
        global left
        if event in ("os.rename", "os.remove", "os.rmdir") and (left := left - 1) < 0:
            os._exit(9)

    sys.addaudithook(count_down)
    draft.commit()
"""


def test_a_kill_at_any_moment_leaves_the_old_bundle_or_the_new(vit_bundle, tmp_path):
    found = []
    subprocess.run([sys.executable, "-c", DYING_WRITERS, vit_bundle.path], cwd=tmp_path, check=True)
    for moment in range(len(list(tmp_path.iterdir()))):
        folder = tmp_path / str(moment)
        survivor = open_bundle(folder)
        for name in survivor.manifest.files:
            survivor.file(name)
        found.append("old" if survivor.manifest == vit_bundle.manifest else "new")
        with editing(folder):
            pass
        assert set(snapshot(folder)) == {"bundle.json", *survivor.manifest.files}
    assert found == ["old"] + ["new"] * moment
    assert moment > 5


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "No space left on device"), MachineError),
    ],
)
def test_an_interrupt_or_a_full_disk_changes_nothing(bundle, fault, raised):
    before = snapshot(bundle.path)
    with pytest.raises(raised), editing(bundle) as draft:
        draft.stage("fp32.onnx").write_text("half")
        raise fault
    assert snapshot(bundle.path) == before


def test_a_second_writer_is_refused_and_a_reader_is_not(bundle, cli):
    with editing(bundle) as draft:
        draft.stage("fp16.onnx").write_text("half")
        outcome = cli("quantize", bundle.path)
        assert (outcome.code, "Another command is writing" in outcome.err) == (2, True)
        assert draft.is_staged("fp16.onnx")
        assert cli("check", bundle.path).code == 0


@pytest.mark.parametrize(
    ("name", "text"), [("fp16.onnx", "mine"), ("bundle.json", '{"mine": 1}'), ("bundle.json", "mine")]
)
def test_somebody_elses_files_are_never_overwritten(name, text, vit_bundle, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name} would be lost"), creating(tmp_path, vit_bundle.manifest):
        pass
    assert snapshot(tmp_path) == {name: text.encode()}


def test_a_first_export_that_fails_leaves_no_folder(vit_bundle, tmp_path):
    with pytest.raises(KeyboardInterrupt), creating(tmp_path / "exports" / "new", vit_bundle.manifest):
        raise KeyboardInterrupt
    assert snapshot(tmp_path) == {}


def test_a_listed_file_of_any_name_is_kept_until_it_is_no_longer_listed(bundle):
    with editing(bundle) as draft:
        for name in ("tokenizer.json", "unlisted.txt"):
            draft.stage(name).write_text("{}")
        draft.record("tokenizer.json")
        assert draft.commit().file("tokenizer.json").read_text() == "{}"
    assert not (bundle.path / "unlisted.txt").exists()
    with editing(bundle) as draft:
        draft.remove("tokenizer.json")
        draft.commit()
    assert set(snapshot(bundle.path)) == {"bundle.json", *bundle.manifest.files}


def test_a_users_file_in_a_bundle_is_neither_deleted_nor_replaced(bundle):
    (bundle.path / "fp8.onnx").write_text("mine")
    with editing(bundle) as draft:
        draft.commit()
    with pytest.raises(InputError, match=r"fp8\.onnx would be lost"), editing(bundle) as draft:
        draft.stage("fp8.onnx").write_text("new")
        draft.record("fp8.onnx")
        draft.commit()
    assert (bundle.path / "fp8.onnx").read_text() == "mine"


def test_a_copied_commit_reaches_nothing_outside_the_bundle(bundle, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    (bundle.path / ".commit").mkdir()
    (bundle.path / ".commit/deletions.txt").write_text(
        f"../mine.txt\n{tmp_path}/mine.txt\nengines/../../mine.txt"
    )
    open_bundle(bundle.path)
    assert (tmp_path / "mine.txt").exists() and not (bundle.path / ".commit").exists()
