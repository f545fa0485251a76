"""Django's tasks, on mqdelay's backend."""

from contextlib import asynccontextmanager

import django
from django.conf import settings

from benchmarks.contenders import as_datetime, record

settings.configure(
    INSTALLED_APPS=["django_tasks"], TASKS={"default": {"BACKEND": "mqdelay.integrations.django.Backend"}}
)
django.setup()

from django_tasks import task, task_backends  # noqa: E402

worker = task_backends["default"].worker()


@task
def handle(payload):
    record(payload)


@asynccontextmanager
async def sender():
    async def send(payload, due_ms):
        handle.using(run_after=as_datetime(due_ms)).enqueue(payload)

    yield send
