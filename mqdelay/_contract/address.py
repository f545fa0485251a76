"""A backend's URL, taken apart so that its secrets stay out of errors."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import TypeAlias
from urllib.parse import SplitResult, unquote, urlsplit

from mqdelay._contract.urls import Url, clean_form, url_text
from mqdelay._model.durations import to_ms
from mqdelay._model.errors import ConfigurationError, InvalidArgument, Unavailable
from mqdelay._model.limits import check_namespace

PasswordSource: TypeAlias = Callable[[], str | Awaitable[str]]

_MALFORMED = (
    "the URL is malformed: it should look like amqp://user:password@host:5672/vhost?a=1&b=2, with any "
    "'/', '?', '#' or '[' in the password, and any '@' after the host, percent-encoded"
)
_SCHEME = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]*://")
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")
_PASSWORD_SETTING = re.compile(r"(?i)(password|passwd|pwd|\bpass)\s*[=:]")
_URL_WITH_LOGIN = re.compile("://.*@", re.DOTALL)
_ENCODED_LOGIN = re.compile("(?i).%40")
_URL_OPTIONS = ("keys", "management")
# No error quotes the values of these.
_SECRET_OPTIONS = (*_URL_OPTIONS, "password", "sslpassword", "ssl_options")


class Address:
    """A backend takes the options that it knows; any left over are an error.

    A URL that may have a password in the wrong place is refused here, so the hosts, the path and the
    options that are not secret are safe to show.
    """

    def __init__(self, url: Url, password_source: PasswordSource | None = None) -> None:
        url = url_text(url)
        if not isinstance(url, str) or not _SCHEME.match(url):
            raise ConfigurationError(
                "the URL must begin with a scheme, as in amqp://host or sqlite:///file.db"
            )
        self.hosts: list[tuple[str | None, int | None]] = []
        with suppress(ValueError):  # It quotes the URL, so it must not become the context of our error.
            parts = urlsplit(clean_form(url), allow_fragments=False)
            credentials, _, hosts = parts.netloc.rpartition("@")
            self.hosts = [(host.hostname, host.port) for host in _split_hosts(hosts)]
        if not self.hosts or _UNSENDABLE.search(unquote(url)) or _has_stray_password(parts):
            raise ConfigurationError(_MALFORMED)

        options = _split_options(parts.query)
        user, has_password, password = credentials.partition(":")
        self.scheme = parts.scheme
        self.user = unquote(user) or None
        self.password = unquote(password) if has_password else None
        """As the URL gives it. To log in, use `current_password`."""
        self.path = unquote(parts.path)
        self.base_url = f"{parts.scheme}://{parts.netloc}{parts.path}"
        """Without options, but with the password: for the driver only."""
        self._public = f"{parts.scheme}://{hosts}{parts.path}"
        self._options = {unquote(name): unquote(value) for name, value in options}
        self._known: list[str] = []
        self.namespace = ""
        """Set by `take_namespace`."""
        if len(self._options) < len(options):
            raise ConfigurationError("the URL gives an option twice")
        # An '&' in ?password= turns the rest of the password into options.
        secret_on = dropwhile(lambda option: "pass" not in unquote("=".join(option)).lower(), options)
        self._unquotable = {unquote(name) for name, _ in secret_on}
        self._password_source = self._take_password_source(password_source)
        # Celery's amqp://guest@localhost// leaves out the password that RabbitMQ gives its default user.
        is_guest = self.scheme in ("amqp", "amqps") and credentials == "guest"
        if is_guest and not self._password_source and self._options.get("auth_mechanism") != "external":
            self.password = "guest"

    @property
    def has_password(self) -> bool:
        return bool(self.password or self._password_source)

    async def current_password(self) -> str | None:
        """The password for a new connection. Raises `Unavailable` if its source fails."""
        if self._password_source is None:
            return self.password
        try:
            answer = await asyncio.to_thread(self._password_source)  # It may call a vault.
            password = await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            raise Unavailable(
                f"cannot get the password for {self}: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(password, str) or _UNSENDABLE.search(password):
            raise ConfigurationError(f"the password for {self} must be a str with no NUL or lone surrogate")
        return password

    def __repr__(self) -> str:
        return self._public

    def has(self, name: str) -> bool:
        return name in self._options

    def take(self, name: str) -> str | None:
        self._known.append(name)
        return self._options.pop(name, None)

    def take_choice(self, name: str, choices: Sequence[str]) -> str:
        """The first choice is the default."""
        value = self.take(name)
        if value is not None and value not in choices:
            raise ConfigurationError(f"?{name}= takes {' or '.join(choices)}, not {value!r}")
        return value or choices[0]

    def take_duration_ms(self, name: str, default: str) -> int:
        value = self.take(name)
        if value and value.startswith("-"):
            raise ConfigurationError(f"?{name}= cannot be negative")
        try:
            return to_ms(default if value is None else value)
        except InvalidArgument as error:
            raise ConfigurationError(f"?{name}= takes a duration: {error}") from None

    def take_namespace(self, default: str = "mqdelay") -> str:
        namespace = self.take("namespace")
        self.namespace = default if namespace is None else check_namespace(namespace)
        return self.namespace

    def take_any(self, names: Collection[str]) -> dict[str, str]:
        return {name: value for name in names if (value := self.take(name)) is not None}

    def refuse_leftovers(self) -> None:
        known = ", ".join(sorted(self._known)) or "none"
        for name in self._options:
            if name in self._unquotable:
                raise ConfigurationError(
                    f"the URL has an unknown option, which may be part of a password: write an '&' in a "
                    f"password as %26. {self.scheme}:// takes {known}"
                )
            raise ConfigurationError(
                f"{self.scheme}:// has no option {name!r}; it takes {known}. Options are joined with '&'"
            )

    def _take_password_source(self, source: PasswordSource | None) -> PasswordSource | None:
        if source is not None and not callable(source):
            raise InvalidArgument("password= takes a function that returns it; a fixed one goes in the URL")
        file = self.take("password_file")
        if (source or file) and sum(map(bool, (source, file, self.password, self.has("password")))) > 1:
            raise ConfigurationError("give the password once: in the URL, in ?password_file= or as password=")
        return partial(_read_password, Path(file)) if file else source


def _read_password(file: Path) -> str:
    try:
        return file.read_text("utf-8").rstrip("\r\n")
    except UnicodeDecodeError:  # It quotes the file.
        raise ValueError(f"{file} is not UTF-8") from None


def _split_options(query: str) -> list[tuple[str, str]]:
    return [option.partition("=")[::2] for option in query.split("&") if option]


def _has_stray_password(parts: SplitResult) -> bool:
    hosts, options = parts.netloc.rpartition("@")[2], _split_options(parts.query)
    is_file = parts.scheme == "sqlite" and not parts.netloc
    path = "" if is_file else parts.path
    # An unescaped '/' or '?' in a password moves the rest of it, and the '@', into the path or the options.
    after_host = [name if name in _URL_OPTIONS else name + value for name, value in options]
    if "@" in path or (parts.netloc and "@" in "".join(after_host)) or _ENCODED_LOGIN.search(hosts):
        return True
    # A wrong separator, as in host,password=x or ?db=0?password=x, leaves a password in another part.
    shown = [*(host.hostname or "" for host in _split_hosts(hosts)), path]
    shown += [value for name, value in options if name not in _SECRET_OPTIONS]
    return any(_PASSWORD_SETTING.search(text) or _URL_WITH_LOGIN.search(text) for text in map(unquote, shown))


def _split_hosts(hosts: str) -> list[SplitResult]:
    return [urlsplit(f"//{host.strip()}", allow_fragments=False) for host in hosts.split(",")]
