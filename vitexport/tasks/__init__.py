"""What a model's outputs mean. Each name in `TaskName` is a module here, whose `TASK` is its class."""

from importlib import import_module

from vitexport.bundle import Manifest
from vitexport.names import TaskName
from vitexport.tasks.task import Task


def task_class(name: TaskName) -> type[Task]:
    return import_module(f"{__name__}.{name}").TASK


def task_of(manifest: Manifest) -> Task:
    return task_class(manifest.task)(manifest)
