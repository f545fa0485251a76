"""From an `amqp[s]://` URL to pika's parameters, one set for each listed host."""

import ssl
from urllib.parse import urlencode

import pika

from mqdelay._errors import ConfigurationError
from mqdelay.backends.address import Address

_PIKA_OPTIONS = (
    "blocked_connection_timeout",
    "channel_max",
    "client_properties",
    "heartbeat",
    "locale",
    "socket_timeout",
    "ssl_options",
    "stack_timeout",
    "tcp_options",
)
_TLS_OPTIONS = ("cacertfile", "cafile", "certfile", "keyfile", "server_name_indication")
_HEARTBEAT_SECONDS = 15
# Workers must be able to take, and set aside, anything that the broker accepted from someone else.
_BROKERS_LARGEST_BODY = 512 * 1024 * 1024


def take_endpoints(address: Address, timeout: float) -> list[pika.URLParameters]:
    # A silent host must leave time for the next one.
    patience = min(timeout / min(len(address.hosts) + 1, 4), 5) if len(address.hosts) > 1 else timeout
    options = {"heartbeat": _HEARTBEAT_SECONDS, "socket_timeout": patience, "stack_timeout": patience}
    query = urlencode({**options, **address.take_any(_PIKA_OPTIONS)})
    tls = _take_tls(address)
    endpoints = []
    for host, port in address.hosts:
        try:
            endpoint = pika.URLParameters(f"{address.scheme}://localhost?{query}")
        except (ValueError, TypeError, SyntaxError, OSError, AttributeError) as error:
            reason = type(error).__name__ if "ssl_options" in query else error  # It can hold a password.
            raise ConfigurationError(f"an option in the URL is not valid: {reason}") from None
        endpoint.host = host or "localhost"
        endpoint.port = port or endpoint.port
        endpoint.virtual_host = address.path.removeprefix("/") or "/"
        endpoint.ssl_options = tls or endpoint.ssl_options
        endpoint.max_inbound_message_body_size = _BROKERS_LARGEST_BODY
        if address.user:
            endpoint.credentials = pika.PlainCredentials(address.user, address.password or "")
        endpoints.append(endpoint)
    return endpoints


def _take_tls(address: Address) -> pika.SSLOptions | None:
    options = address.take_any(_TLS_OPTIONS)
    if not options:
        return None
    if address.scheme != "amqps":
        raise ConfigurationError(f"?{next(iter(options))}= needs TLS: write amqps://, not amqp://")
    try:
        context = ssl.create_default_context(cafile=options.get("cacertfile") or options.get("cafile"))
        if "certfile" in options or "keyfile" in options:
            context.load_cert_chain(options.get("certfile", ""), options.get("keyfile"))
    except OSError as error:
        raise ConfigurationError(f"cannot load the TLS files {options}: {error}") from error
    return pika.SSLOptions(context, options.get("server_name_indication"))
