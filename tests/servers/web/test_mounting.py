"""Under a prefix in a service, with no lifespan event."""

import os
import subprocess
import sys

import pytest
from fastapi import FastAPI

from tests.servers.operations.helpers import kill
from tests.servers.test_docs import blocks
from tests.servers.web.helpers import Visitor
from tests.support import ROOT, dead_letters

BASE = "https://shop.example/ops/mq/"


async def check_every_link_and_form(mq, app, first=BASE):
    await kill(mq, [1])
    await mq.publish("order", 1, delay="1h", key=7)
    visitor = Visitor(app, BASE)
    pages, unseen = {}, {first}
    while unseen:
        pages[url] = await visitor.open(url := unseen.pop())
        actions = {action for _, action, _ in pages[url].forms}
        assert pages[url].status == 200, url
        assert all(each.startswith(BASE) for each in pages[url].urls)
        unseen |= {each.partition("#")[0] for each in set(pages[url].urls) - actions} - pages.keys()
    assert {"waiting", "message", "letter", "confirm-drop", "style.css", "page.js"} <= {
        url.partition("?")[0].rpartition("/")[2] for url in pages
    }
    assert [cookie.path for cookie in visitor.cookies.jar] == ["/ops/mq"]
    done = await pages[f"{BASE}dead"].press("Replay", {"origin": "https://shop.example"})
    assert str(done.response.url).startswith(f"{BASE}dead?")
    assert await dead_letters(mq) == []


@pytest.mark.targets("memory")
async def test_fastapi(mq, new_app):
    service = FastAPI()
    service.mount("/ops/mq", new_app(allow_changes=True, hosts=["shop.example"]))
    await check_every_link_and_form(mq, service, first=BASE.rstrip("/"))


@pytest.mark.targets("memory")
async def test_a_plain_dispatcher(mq, new_app):
    app = new_app(allow_changes=True, hosts=["shop.example"])

    async def strip_the_prefix(scope, receive, send):
        await app(scope | {"path": scope["path"].removeprefix("/ops/mq")}, receive, send)

    await check_every_link_and_form(mq, strip_the_prefix)
    page = await Visitor(strip_the_prefix, BASE).open("waiting/?key=7")
    assert page.response.url == f"{BASE}waiting?key=7"


DJANGO = """
import asyncio, django
from django.conf import settings
from django.core.management import call_command

settings.configure(
    SECRET_KEY="test", ALLOWED_HOSTS=["shop.example", ""], ROOT_URLCONF="__main__",
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db"}},
)
django.setup()
call_command("migrate", verbosity=0)

from django.contrib.auth.models import User
from django.db.backends.signals import connection_created
from django.http import HttpResponse
from django.test import Client as Browser
from django.urls import path
from asgi import application
from tests.servers.web.helpers import Visitor

urlpatterns = [path(route, lambda request: HttpResponse()) for route in ("", "admin/login/")]

def session_of(name):
    browser = Browser()
    browser.force_login(User.objects.create(username=name, is_staff=name == "staff"))
    return {"sessionid": browser.cookies["sessionid"].value}

async def main(sessions):
    for cookies in sessions:
        visitor = Visitor(application, "https://shop.example/", cookies=cookies)
        answers = [await visitor.get(path) for path in ("", "mq", "mq/waiting", "mq/static/style.css")]
        print(*[answer.raise_for_status().url.path for answer in answers])

sessions = [{}, session_of("customer"), session_of("staff")]
opened = []
connection_created.connect(lambda connection, **_: opened.append(connection), weak=False)
asyncio.run(main(sessions))
print("kept open:", sum(each.connection is not None for each in opened), "of", "some" if opened else "none")
"""


def test_django_as_the_manual_mounts_it(tmp_path):
    [manual] = blocks(ROOT / "docs/how-to/web.md", "py")
    (tmp_path / "asgi.py").write_text(manual)
    environment = os.environ | {"MQDELAY_URL": "memory://", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", DJANGO], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    refused, let_in = "/" + " /admin/login/" * 3, "/ /mq/ /mq/waiting /mq/static/style.css"
    assert result.stdout.splitlines() == [refused, refused, let_in, "kept open: 0 of some"], result.stderr
