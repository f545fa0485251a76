"""The management API, which knows what AMQP cannot list."""

import asyncio
import json
import re
import ssl
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote

import pika
from pika.credentials import ExternalCredentials

from mqdelay._contract.address import Address
from mqdelay._model.errors import ConfigurationError, Unavailable
from mqdelay._runtime.threads import call_on_thread

ADD_MANAGEMENT_OPTION = "add ?management=http://HOST:15672 to the URL"
# Any change of a queue's policy makes it try again what it could not route. This definition alters nothing.
RETRY_AT_ONCE = {"dead-letter-strategy": "at-least-once"}

_USUAL_PORTS = {("amqp", 5672): 15672, ("amqps", 5671): 15671}
_GUESS_SECONDS = 3.0
_MALFORMED = (
    "?management= takes off, or a URL such as https://user:password@host:15671, "
    "with any '/', '?', '&', '%' or '[' in the password percent-encoded twice"
)


class NoManagement(Unavailable):
    """The management API cannot be used. What needs it is unknown."""


@dataclass(frozen=True, slots=True)
class ApiEndpoint:
    tls: bool
    host: str
    port: int
    prefix: str = ""
    cafile: str | None = None

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.host}:{self.port}{self.prefix}"


@dataclass(slots=True)
class Management:
    api_endpoints: Sequence[ApiEndpoint]
    is_named: bool
    """The URL names it, so not reaching it is worth a warning."""
    vhost: str
    timeout: float
    login: Address
    """The URL whose user and password it takes."""
    context: ssl.SSLContext | None = None
    date: str | None = None
    """The Date header of the last answer."""

    async def get(self, kind: str, columns: str = "", *, stats: bool = True) -> Any:
        """The virtual host's `queues`, `exchanges`, `policies`, and so on.

        With `stats`, counts are included, and the whole answer may be ten seconds old.
        """
        options = [*([f"columns={columns}"] if columns else []), *([] if stats else ["disable_stats=true"])]
        return await self._request("GET", f"{kind}/{quote(self.vhost, safe='')}?{'&'.join(options)}")

    async def queue(self, name: str, columns: str) -> Any:
        path = f"queues/{quote(self.vhost, safe='')}/{quote(name, safe='')}?columns={columns}"
        return await self._request("GET", path, expected=dict)

    async def nodes(self) -> dict[str, bool]:
        """The cluster's nodes, and whether each is running. Needs the `monitoring` tag."""
        nodes = await self._request("GET", "nodes?columns=name,running")
        return {node["name"]: bool(node.get("running")) for node in nodes}

    async def policies(self) -> dict[str, Any]:
        return {policy["name"]: policy for policy in await self.get("policies")}

    async def put_policy(self, name: str, kind: str, pattern: str, definition: Mapping[str, Any]) -> None:
        """Set a policy that outranks all the others. Needs the `policymaker` tag."""
        priority = 1 + max((policy["priority"] for policy in await self.get("policies")), default=0)
        policy = {"apply-to": kind, "pattern": pattern, "definition": definition, "priority": priority}
        await self.change("PUT", self._policy_path(name), policy)

    async def delete_policy(self, name: str) -> None:
        await self.change("DELETE", self._policy_path(name))

    def _policy_path(self, name: str) -> str:
        return f"policies/{quote(self.vhost, safe='')}/{quote(name, safe='')}"

    async def change(self, method: str, path: str, body: object = None) -> None:
        """Send a PUT, POST or DELETE to `/api/{path}`. The path is already quoted."""
        await self._request(method, path, body)

    async def _request(self, method: str, path: str, body: object = None, expected: type = list) -> Any:
        reasons = []
        for api in self.api_endpoints:
            try:
                async with asyncio.timeout(self.timeout):
                    fetch = partial(
                        self._fetch, api, await self._authorization(), method, path, body, expected
                    )
                    return await call_on_thread(fetch, "mqdelay management")
            except (OSError, HTTPException, ValueError, Unavailable) as error:
                reasons.append(f"the management API at {api} cannot be used: {str(error) or 'timed out'}")
        raise NoManagement("; ".join(reasons) or "the URL names no management API")

    async def _authorization(self) -> str:
        login = "guest:guest"
        if self.login.user or self.login.has_password:
            login = f"{self.login.user or ''}:{await self.login.current_password() or ''}"
        return f"Basic {b64encode(login.encode()).decode()}"

    def _fetch(
        self, api: ApiEndpoint, authorization: str, method: str, path: str, body: object, expected: type
    ) -> Any:
        # Unlike urllib, http.client follows no redirect and uses no proxy, so the login goes nowhere else.
        connection: HTTPConnection
        if api.tls:
            shared = None if api.cafile else self.context
            context = shared or ssl.create_default_context(cafile=api.cafile)
            connection = HTTPSConnection(api.host, api.port, timeout=self.timeout, context=context)
        else:
            connection = HTTPConnection(api.host, api.port, timeout=self.timeout)
        with closing(connection):
            headers = {"Authorization": authorization, "Content-Type": "application/json"}
            content = None if body is None else json.dumps(body)
            connection.request(method, f"{api.prefix}/api/{path.removesuffix('?')}", content, headers)
            response = connection.getresponse()
            if response.status in (401, 403):
                raise HTTPException("it refuses the user, who needs the right password and a tag for this")
            is_gone_already = method == "DELETE" and response.status == 404
            if not (200 <= response.status < 300 or is_gone_already):
                raise HTTPException(f"it answers {response.status} {response.reason}")
            if method != "GET":
                return None
            self.date = response.getheader("Date")
            if not isinstance(answer := json.load(response), expected):
                raise HTTPException("its answer is not RabbitMQ's")
            return answer


def exact_pattern(*names: str) -> str:
    """A policy's pattern for just these names."""
    return "|".join(f"^{re.escape(name)}$" for name in names)


def take_management(address: Address, endpoints: Sequence[pika.URLParameters], timeout: float) -> Management:
    """With no `?management=`, a broker on the usual port is tried on the usual management port."""
    first, tls = endpoints[0], address.scheme == "amqps"
    login, by_certificate = address, isinstance(first.credentials, ExternalCredentials)
    context = first.ssl_options.context if first.ssl_options else None
    if context and not context.check_hostname:
        context = None

    url = address.take("management")
    if url is None and not by_certificate:
        usual = [(e.host, _USUAL_PORTS.get((address.scheme, e.port))) for e in endpoints]
        api_endpoints = [ApiEndpoint(tls, host, port) for host, port in usual if port]
        return Management(
            api_endpoints, False, first.virtual_host, min(timeout, _GUESS_SECONDS), login, context
        )
    if url is None or url == "off":
        return Management([], False, first.virtual_host, timeout, login)

    try:
        named = Address(url)
    except ConfigurationError:
        raise ConfigurationError(_MALFORMED) from None
    if named.scheme not in ("http", "https") or not all(host for host, _ in named.hosts):
        raise ConfigurationError(_MALFORMED)
    secure = named.scheme == "https"
    if named.user or named.has_password:
        login = named
    elif by_certificate:
        raise ConfigurationError(
            "the management API takes no certificate: give ?management= a user and password"
        )
    elif tls and not secure:
        raise ConfigurationError(
            "?management=http:// would send the amqps:// password in clear: "
            "use https://, or give it a user and password of its own"
        )
    prefix = quote(named.path.rstrip("/#").removesuffix("/api"))
    cafile = named.take("cafile") if secure else None
    named.refuse_leftovers()
    api_endpoints = [
        ApiEndpoint(secure, str(host), port or (443 if secure else 80), prefix, cafile)
        for host, port in named.hosts
    ]
    return Management(api_endpoints, True, first.virtual_host, timeout, login, context)
