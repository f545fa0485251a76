import pytest

from mqdelay import Client
from mqdelay.admin import Admin
from tests.servers.operations.helpers import managed


@pytest.fixture
def url(site, server):
    return managed(site.url, server)


@pytest.fixture
def admin_at(site):
    """Like the command's, its client declares nothing by connecting."""

    def make(url, **options):
        client = Client(url, **options)
        site.push_async_callback(client.close)
        return Admin(client)

    return make


@pytest.fixture
def admin(admin_at, url):
    return admin_at(url)
