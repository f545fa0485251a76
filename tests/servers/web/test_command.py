"""`mqdelay web`."""

import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from typer.testing import CliRunner

from mqdelay import ConfigurationError, InvalidArgument
from mqdelay.cli import app
from tests.support import ROOT


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def error_of(*arguments):
    return CliRunner().invoke(app, ["web", "--url", "sqlite:///unused.db", *arguments]).exception


@pytest.mark.parametrize(
    "listen", ["0", pytest.param("[::1]:0", marks=pytest.mark.skipif(not has_ipv6(), reason="needs IPv6"))]
)
def test_it_serves_until_a_signal(listen, tmp_path):
    (tmp_path / "password").write_text("sesame\n")
    options = ["--listen", listen, "--password-file", tmp_path / "password", "--host", "mq.example"]
    command = [sys.executable, "-m", "mqdelay", "web", "--url", f"sqlite:///{tmp_path}/typo.db", *options]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            [url] = re.findall(r"(http://(?:127.0.0.1|\[::1]):\d+/), read-only", process.stderr.readline())
            with httpx.Client(trust_env=False, timeout=60) as http:
                assert http.get(url).status_code == 401
                page = http.get(url, auth=("", "sesame"), headers={"host": "mq.example"})
            assert "Nothing to show yet" in page.text and "There is no file" in page.text
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert not (tmp_path / "typo.db").exists()


@pytest.mark.parametrize("listen", ["0.0.0.0:8080", "[::]:8080", "192.0.2.1:8080", "mq.example:8080"])
def test_another_address_needs_a_password(listen, monkeypatch):
    monkeypatch.delenv("MQDELAY_WEB_PASSWORD", raising=False)
    monkeypatch.delattr(socket, "create_server")  # Whatever happens, nothing is opened.
    error = error_of("--listen", listen)
    assert isinstance(error, InvalidArgument)
    assert "MQDELAY_WEB_PASSWORD" in str(error)


def test_an_empty_password_is_refused_on_loopback_too(monkeypatch):
    monkeypatch.setenv("MQDELAY_WEB_PASSWORD", "")
    monkeypatch.delattr(socket, "create_server")
    assert "MQDELAY_WEB_PASSWORD is empty" in str(error_of())


def test_a_bad_password_file_or_a_port_in_use_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("mqdelay.cli.web.log_to_stderr", lambda *_: None)
    assert "cannot read the password" in str(error_of("--password-file", tmp_path / "missing"))
    (tmp_path / "empty").write_text("\n")
    assert "password is empty" in str(error_of("--password-file", tmp_path / "empty"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = error_of("--listen", str(taken.getsockname()[1]))
    assert isinstance(error, ConfigurationError)
    assert "already in use. Choose another with --listen" in str(error)


@pytest.mark.parametrize("module", ["jinja2", "uvicorn"])
def test_a_missing_extra_is_named(module):
    program = f"import sys; sys.modules[{module!r}] = None; from mqdelay.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "web"], cwd=ROOT, capture_output=True, text=True)
    assert result.stderr.endswith("install mqdelay with its extra, mqdelay[web]\n")
    assert result.stderr.count("\n") == 1
