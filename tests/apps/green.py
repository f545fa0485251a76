"""A Django site for `gunicorn -k gevent`. Each view reports on itself as JSON."""

import asyncio
import os
import time

import django
import gevent
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import JsonResponse
from django.urls import path

from mqdelay import BlockingClient, Outgoing, Worker
from mqdelay.admin import BlockingAdmin
from mqdelay.hooks import Hook
from mqdelay.testing import VirtualClient
from tests.apps.green_client import mq

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DEBUG_PROPAGATE_EXCEPTIONS=True,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
)
django.setup()


def query():
    assert asyncio._get_running_loop() is None
    with connection.cursor() as cursor:
        return cursor.execute("SELECT 1").fetchone()[0]


def publish(request, n):
    mq.publish("order", n, key=str(n))
    return JsonResponse({"query": query()})


def second_client(request):
    def use():
        with BlockingClient() as other:
            other.publish_many([Outgoing("other", 1)])
            other.cancel("other", key="7")
            return BlockingAdmin(other).dead_letters("a", "order")

    use()
    before = len(os.listdir("/dev/fd"))
    letters = [use() for _ in range(3)]
    return JsonResponse({"letters": letters, "leaks": len(os.listdir("/dev/fd")) >= before + 3})


def meanwhile(request):
    """The first publish can end only once another greenlet has run. Its caller gives up before that."""
    ran = []

    class Waiting(Hook):
        def publishing(self, publication):
            while not ran:
                time.sleep(0.01)
            return super().publishing(publication)

    with BlockingClient(hooks=[Waiting()]) as slow:
        with gevent.Timeout(0.05, False):
            slow.publish("other", 1)
        gevent.spawn_later(0.05, lambda: ran.append(query()))
        slow.publish("other", 2)
    return JsonResponse({"ran": ran})


def fork(request):
    arbiter = os.getppid()
    if (child := os.fork()) == 0:
        os.getppid = lambda: arbiter  # Or gunicorn's greenlet, which runs here too, ends the process.
        try:
            mq.publish("order", -1)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    mq.publish("order", -2)
    return JsonResponse({"status": status})


def virtual(request):
    worker = Worker("a")
    worker.on("order")(lambda message: query())
    with VirtualClient(worker) as clock:
        clock.publish("order", 1, delay="1d")
        return JsonResponse({"outcomes": [run.outcome for run in clock.advance("1d")]})


urlpatterns = [
    path("publish/<int:n>", publish),
    *(path(view.__name__, view) for view in (second_client, meanwhile, fork, virtual)),
]
application = get_wsgi_application()
