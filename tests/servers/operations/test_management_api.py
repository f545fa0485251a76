"""Where the management API's login goes, and where it does not."""

import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from mqdelay import Client, ConfigurationError
from tests.servers.operations.helpers import at_level, newest_rabbitmq
from tests.targets import with_options


@pytest.mark.parametrize(
    ("url", "sites"),
    [
        ("amqp://one,two:5672,three:5673", ["http://one:15672", "http://two:15672"]),
        ("amqps://host", ["https://host:15671"]),
        ("amqps://host:5672", []),
        ("amqp://host?management=off", []),
        ("amqps://host?management=https://ui/rabbit/api/", ["https://ui:443/rabbit"]),
        ("amqps://host?management=http://viewer:word@ui:15672", ["http://ui:15672"]),
    ],
)
def test_where_it_is_looked_for(url, sites):
    assert (
        list(map(str, Client(url)._session.backend.broker.management.api_endpoints)) == sites
    )  # Nothing is dialled.


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("http://host:15672", "in clear"),
        ("host:15672", "takes off, or a URL"),
        ("ftp://u:hunter2@host", "takes off, or a URL"),
        ("https://u:hunter2/x@host", "percent-encoded"),
    ],
)
def test_an_unsafe_or_malformed_address_is_refused(option, reason):
    with pytest.raises(ConfigurationError, match=reason) as caught:
        Client(f"amqps://u:hunter2@host?management={option}")
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def redirector():
    """Makes a web server that is not RabbitMQ: it notes each path, and redirects to itself."""
    servers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            self.send_response(302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def start(context=None):
        server = HTTPServer(("127.0.0.1", 0), Handler)
        server.paths = []
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@newest_rabbitmq
async def test_no_redirect_is_followed_and_no_proxy_used(site, admin_at, redirector, monkeypatch):
    web, proxy = redirector(), redirector()
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", "")
    stats = await admin_at(with_options(site.url, management=f"http://127.0.0.1:{web.server_port}")).stats()
    assert stats.groups is None and "302" in stats.note
    assert web.paths and "/elsewhere" not in web.paths
    assert proxy.paths == []


@newest_rabbitmq
async def test_the_certificate_is_verified(site, admin_at, redirector, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    web = redirector(context)
    url = with_options(site.url, management=f"https://127.0.0.1:{web.server_port}")

    assert "CERTIFICATE_VERIFY_FAILED" in (await admin_at(url).stats()).note
    assert web.paths == []
    assert "302" in (await admin_at(f"{url}?cafile={tmp_path}/ca.pem").stats()).note


@newest_rabbitmq
async def test_a_refused_login_is_a_warning_without_the_password(site, server, admin_at):
    url = with_options(site.url, management=server.management_url.replace(":guest", ":hunter2"))
    findings = await admin_at(url).doctor()
    assert any("refuses the user" in text for text in at_level(findings, "warning"))
    assert "hunter2" not in repr(findings)
