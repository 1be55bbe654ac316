"""Messages name keywords in Python, and flags in the command."""

import ast
import json
import logging
import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, strategies as st

import vitexport
from vitexport.cli.app import commands
from vitexport.crashes import run_apart
from vitexport.errors import SPELL_AS_FLAGS, InputError, Option, call, opt, warn

PACKAGE = Path(vitexport.__file__).parent
TREES = {file: ast.parse(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")}
FLAGS = {
    name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"}
    for name, command in commands().items()
}
ALL_FLAGS = set().union(*FLAGS.values())
OTHER_PROGRAMS_FLAGS = {("connections.py", "--verbose"), ("board.py", "-q"), ("deepstream.py", "-o")}
NAMES = st.lists(st.sampled_from(["`size`", "`int8=True`", *"ab $`'\"\\/(),.=犬\n\0"])).map("".join)


def as_flags():
    return mock.patch.dict(os.environ, {SPELL_AS_FLAGS: "1"})


@pytest.mark.parametrize(
    ("spell", "code", "typed"),
    [
        (partial(str, opt.size), "size", "--size"),
        (partial(str, opt.output), "output", "-o"),
        (partial(opt.calib, "DIR"), "calib=DIR", "--calib DIR"),
        (partial(opt.int8, True), "int8=True", "--int8"),
        (partial(opt.retry, False), "retry=False", "--no-retry"),
        (partial(opt.target, "triton"), "target='triton'", "--for triton"),
        (partial(opt.std, (1, 2, 3)), "std=(1, 2, 3)", "--std 1,2,3"),
        (partial(opt.size, (224, 320)), "size=(224, 320)", "--size 224x320"),
        (partial(opt.batch, (1, 8)), "batch=(1, 8)", "--batch 1:8"),
        (partial(call, "list_models"), "list_models()", "vitexport models"),
        (
            partial(call, "check", "BUNDLE", data="DIR"),
            "check(BUNDLE, data=DIR)",
            "vitexport check BUNDLE --data DIR",
        ),
        (
            partial(call, "build_engine", "my vit", precision="int8"),
            "build_engine('my vit', precision='int8')",
            "vitexport trt 'my vit' --int8",
        ),
    ],
)
def test_each_has_two_spellings(spell, code, typed):
    assert spell() == f"`{code}`"
    with as_flags():
        assert spell() == typed


@given(NAMES)
def test_any_path_in_a_call_reaches_the_shell_whole(path):
    with as_flags():
        typed = call("quantize", path, calib=path)
    assert shlex.split(typed) == ["vitexport", "quantize", path, "--calib", path]


def test_a_file_named_like_a_keyword_keeps_its_name(vit_bundle, cli, tmp_path):
    name = "a `size` chart.jpg"
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).touch()
    outcome = cli("predict", vit_bundle.path, "in", "--json")
    assert name in outcome.err and name in json.loads(outcome.out)["error"]
    assert name in cli("check", name).err


def test_the_command_spells_flags_in_every_thread_and_process(cli, monkeypatch):
    def fail():
        with ThreadPoolExecutor() as threads:
            warn(threads.submit(opt.calib, "DIR").result())
        logging.getLogger("vitexport").warning(run_apart(partial(opt.weak_typing, True)))
        raise InputError(f"{opt.size} is not `size`.", f"Run {call('doctor')}.")

    monkeypatch.setattr(vitexport, "list_models", fail)
    assert cli("models").err.splitlines() == [
        "Note: --calib DIR",
        "--weak-typing",
        "Error: --size is not `size`.",
        "Run vitexport doctor.",
    ]
    assert str(opt.size) == "`size`"


def test_the_library_spells_no_flag_or_command_by_hand():
    ours = re.compile(rf"(?<![\w-])(?:{'|'.join(ALL_FLAGS)}|vitexport (?:{'|'.join(FLAGS)}))(?![\w-])")
    found = {
        (file.name, word)
        for file, tree in TREES.items()
        if file.parent != PACKAGE / "cli" and file != PACKAGE / "errors.py"
        for word in ours.findall("\n".join(strings(tree)))
    }
    assert sorted(found - OTHER_PROGRAMS_FLAGS) == []


def test_no_message_holds_a_keyword_in_backticks():
    found = [(file.name, text) for file, tree in TREES.items() for text in strings(tree) if "`" in text]
    assert [each for each in found if each[0] != "errors.py"] == []


def test_every_option_and_call_that_a_message_names_is_in_the_command():
    with as_flags():
        for file, tree in TREES.items():
            has_call = re.search(r"vitexport.errors import.*\bcall\b", file.read_text("utf-8"))
            for node in ast.walk(tree):
                match node:
                    case ast.Attribute(ast.Name("opt"), name):
                        assert str(Option(name)) in ALL_FLAGS
                    case ast.Call(ast.Attribute(ast.Name("opt"), name), [ast.Constant(value)]):
                        assert Option(name)(value).split()[0] in ALL_FLAGS
                    case ast.Call(ast.Name("call"), [ast.Constant(function), *_], keywords) if has_call:
                        options = {each.arg: "int8" for each in keywords if each.arg}
                        _, command, *words = call(function, **options).split()
                        assert function in vitexport.__all__ and set(words) - {"int8"} <= FLAGS[command]


def test_no_message_is_spelled_at_import():
    """It would keep the spelling of whoever imported it."""

    def at_import(node):
        yield node
        for child in () if isinstance(node, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(node):
            yield from at_import(child)

    library = {file: tree for file, tree in TREES.items() if file != PACKAGE / "errors.py"}
    names = ((file.name, getattr(node, "id", "")) for file in library for node in at_import(library[file]))
    assert [each for each in names if each[1] in ("opt", "call")] == []


def strings(tree):
    """Docstrings are left out: they may say which command does the same job."""
    nodes = list(ast.walk(tree))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
