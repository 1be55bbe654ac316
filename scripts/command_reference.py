"""Writes docs/commands.md from the CLI's own options. Run it with .venv's Python after changing one.

It does not copy --help, whose layout changes with Typer's version.
"""

import inspect
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vitexport.cli import options
from vitexport.cli.app import commands

HEAD = """\
# Commands

<!-- Written by scripts/command_reference.py. Change the CLI, and run it again. -->

`vitexport COMMAND -h` prints the same as this page, and `vitexport --install-completion` sets up completion
for your shell. [Output and exit codes](output.md) describes what the commands print.

Every command takes these options.
"""


def reference() -> str:
    parts = [HEAD, _table(commands()["doctor"], options.PRINTING, "Option")]
    for name, command in commands().items():
        given = [each for each in command.params if options.group_of(each) == "Arguments"]
        usage = [
            typed if each.required else f"[{typed}]"
            for each in given
            for typed in [each.metavar + "..." * (each.nargs < 0)]
        ]
        about, _, example = inspect.cleandoc(command.help).partition("Example: ")
        parts += [
            f"## {name}\n",
            f"`{' '.join(['vitexport', name, *usage])}`\n",
            f"{about}For example: `{example}`\n",
        ]
        parts += [_table(command, group, group) for group in options.GROUPS if group != options.PRINTING]
    return "\n".join(filter(None, parts))


def _table(command: Any, group: str, title: str) -> str:
    types = inspect.signature(command.callback).parameters
    members = [each for each in command.params if options.group_of(each) == group]
    rows = [(_typed(each, types[each.name].annotation).replace("|", r"\|"), _about(each)) for each in members]
    lines = [f"| `{typed}` | {about} |\n" for typed, about in rows]
    return f"| {title} | |\n|---|---|\n{''.join(lines)}" if rows else ""


def _typed(parameter: Any, annotation: Any) -> str:
    flags = sorted((each for each in parameter.opts if each.startswith("-")), key=len)
    value = parameter.metavar or "|".join(_choices(annotation))
    return f"{', '.join([*flags, *parameter.secondary_opts])} {value}".strip()


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for each in get_args(annotation) for choice in _choices(each)]


def _about(parameter: Any) -> str:
    if parameter.required:
        return f"{parameter.help} Required."
    default = parameter.opts[0] if parameter.default is True else parameter.default
    return f"{parameter.help} By default, `{default}`." if default else parameter.help


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/commands.md").write_text(reference(), "utf-8")
