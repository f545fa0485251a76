import pytest

from mqdelay import Client
from mqdelay.web import WebApp
from tests.servers.operations.helpers import managed
from tests.servers.web.helpers import Visitor


@pytest.fixture
def url(site, server):
    return managed(site.url, server)


@pytest.fixture
def new_app(site, url):
    """Like the command's, its client declares nothing by connecting."""

    def make(url=url, timeout="10s", **options):
        client = Client(url, timeout=timeout)
        site.push_async_callback(client.close)
        app = WebApp(client, **options)
        site.push_async_callback(app.close)
        return app

    return make


@pytest.fixture
def visit(new_app):
    """Each visit is to a new app, so it sees what is there now."""
    return lambda path="", **query: Visitor(new_app(allow_changes=True)).open(path, **query)
