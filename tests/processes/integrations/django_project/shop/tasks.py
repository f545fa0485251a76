from importlib import import_module

import django

from mqdelay import Snooze
from tests.processes.integrations.apps.journal import note

FRAMEWORK = "django_tasks" if django.VERSION < (6,) else "django.tasks"
task = import_module(FRAMEWORK).task


@task
def add(a, b=0):
    return a + b


@task
async def add_async(a, b):
    return a + b


@task(takes_context=True)
def succeed_on(context, attempt):
    if context.attempt < attempt:
        raise ValueError(f"attempt {context.attempt}")
    return context.task_result.id


@task
def snooze():
    raise Snooze("1h")


@task
def write_down(label):
    note("ran", label=label)


def undecorated():
    pass
