"""The library names Python's keywords, and the CLI respells them as its flags."""

import ast
import json
import logging
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import vitexport
from vitexport.api.doctor import Finding
from vitexport.cli.app import commands
from vitexport.cli.flags import commands_and_flags, with_flags
from vitexport.errors import InputError, warn

PACKAGE = Path(vitexport.__file__).parent
OTHER_PROGRAMS_FLAGS = {("gstreamer.py", "--verbose"), ("board.py", "-q"), ("box_parser.py", "-o")}
NAMES = st.lists(st.sampled_from(["`size`", "`int8=True`", *"ab $`'\"\\/(),.=犬\n\0"])).map("".join)


@pytest.mark.parametrize(
    ("code", "typed"),
    [
        ("size", "--size"),
        ("output", "-o"),
        ("calib=DIR", "--calib DIR"),
        ("int8=True", "--int8"),
        ("retry=False", "--no-retry"),
        ("merge=False", "--no-merge"),
        ("target='triton'", "--for triton"),
        ("mean=0.75, std=(1, 2, 3)", "--mean 0.75 --std 1,2,3"),
        ("size=(224, 320), batch=(1, 8)", "--size 224x320 --batch 1:8"),
        ("duration=-1.0", "--duration -1.0"),
        ("precision='fp32'", "--precision fp32"),
        ("list_models()", "vitexport models"),
        ("export(MODEL)", "vitexport onnx MODEL"),
        ("check(BUNDLE, data=DIR)", "vitexport check BUNDLE --data DIR"),
        ("build_engine('my vit', precision='int8')", "vitexport trt 'my vit' --int8"),
    ],
)
def test_keywords_become_flags_and_calls_commands(code, typed):
    assert with_flags(f"Use `{code}`, or (`{code}`).") == f"Use {typed}, or ({typed})."


@pytest.mark.parametrize(
    "text",
    [
        "`forward`",
        "`load(x)`",
        "`int8=False`",
        "`size=a.b`",
        "`size={[]: 1}`",
        "`size=`",
        "a`size`",
        "`size`.png",
    ],
)
def test_what_is_no_flag_stays(text):
    assert with_flags(f"See {text} here.") == f"See {text} here."


@given(NAMES)
def test_any_path_in_a_call_reaches_the_shell_whole(path):
    typed = with_flags(f"`quantize({path!r}, calib={path!r})`")
    assert shlex.split(typed) == ["vitexport", "quantize", path, "--calib", path]


@given(NAMES)
def test_the_users_path_is_untouched_whatever_it_looks_like(name):
    path = f"in/a{name}.jpg"
    assert with_flags(f"{path} is empty. Use `size`.", [path]) == f"{path} is empty. Use --size."


def test_a_file_named_like_a_keyword_keeps_its_name(vit_bundle, cli, tmp_path):
    name = "a `size` chart.jpg"
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).touch()
    outcome = cli("predict", vit_bundle.path, "in", "--json")
    assert name in outcome.err and name in json.loads(outcome.out)["error"]
    assert name in cli("check", name).err


def test_errors_warnings_and_the_log_are_respelled(cli, monkeypatch):
    def fail():
        warn("Pass `calib=DIR`.")
        logging.getLogger("vitexport").warning("Trying `weak_typing=True`.")
        raise InputError("`size` is wrong.", "Run `doctor()`.")

    monkeypatch.setattr(vitexport, "list_models", fail)
    assert cli("models").err.splitlines() == [
        "Note: Pass --calib DIR.",
        "Trying --weak-typing.",
        "Error: --size is wrong.",
        "Run vitexport doctor.",
    ]


def test_messages_in_results_are_respelled_and_names_are_not(cli, monkeypatch):
    finding = Finding("`size`", "ok", "for `backend='cuda'`", "Run `build_engine()`.")
    monkeypatch.setattr(vitexport, "doctor", lambda: [finding])
    wanted = {"name": "`size`", "status": "ok", "found": "for --backend cuda", "fix": "Run vitexport trt."}
    assert json.loads(cli("doctor", "--json").out) == [wanted]
    assert all(text in cli("doctor").out for text in wanted.values())


def test_the_library_names_no_flag_and_no_command():
    flags = "|".join(word for word in commands_and_flags() if word.startswith("-"))
    ours = re.compile(rf"(?<![\w-])(?:{flags}|vitexport (?:{'|'.join(commands())}))(?![\w-])")
    found = {
        (file.name, word)
        for file in PACKAGE.rglob("*.py")
        if file.parent != PACKAGE / "cli"
        for word in ours.findall("\n".join(strings(file)))
    }
    assert sorted(found - OTHER_PROGRAMS_FLAGS) == []


def strings(file):
    """Docstrings are left out: they may say which command does the same job."""
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
