"""A backend's URL, taken apart so that its secrets stay out of errors."""

from collections.abc import Collection, Sequence
from urllib.parse import unquote, urlsplit

from mqdelay._durations import to_ms
from mqdelay._errors import ConfigurationError, InvalidArgument
from mqdelay._limits import check_namespace

_MALFORMED = (
    "the URL is malformed: it should look like amqp://user:password@host:5672/vhost, "
    "with any '/', '?', '#' or '[' in the password percent-encoded"
)


class Address:
    """A backend takes the options that it knows; any left over are an error."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str) or "://" not in url:
            raise ConfigurationError(
                "the URL must begin with a scheme, as in amqp://host or sqlite:///file.db"
            )
        try:
            parts = urlsplit(url.strip(), allow_fragments=False)
            credentials, _, hosts = parts.netloc.rpartition("@")
            listed = [urlsplit(f"//{host.strip()}", allow_fragments=False) for host in hosts.split(",")]
            self.hosts = [(host.hostname, host.port) for host in listed]
        except ValueError:
            raise ConfigurationError(_MALFORMED) from None
        options = [option.partition("=") for option in parts.query.split("&") if option]
        # An unescaped '/' or '?' in a password moves the '@' out of the host part.
        strays = [parts.path, *(name + ("" if "://" in value else value) for name, _, value in options)]
        if parts.netloc and any("@" in stray for stray in (strays[:1] if credentials else strays)):
            raise ConfigurationError(_MALFORMED)

        user, has_password, password = credentials.partition(":")
        self.scheme = parts.scheme
        self.user = unquote(user) or None
        self.password = unquote(password) if has_password else None
        self.path = unquote(parts.path)
        self.base_url = f"{parts.scheme}://{parts.netloc}{parts.path}"
        """Without options, but with the password: for the driver only."""
        self._public = f"{parts.scheme}://{hosts}{parts.path}"
        self._options = {unquote(name): unquote(value) for name, _, value in options}
        self._known: list[str] = []
        if len(self._options) < len(options):
            raise ConfigurationError("the URL gives an option twice")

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
        try:
            return to_ms(default if value is None else value)
        except InvalidArgument as error:
            raise ConfigurationError(f"?{name}= takes a duration: {error}") from None

    def take_namespace(self, default: str = "mqdelay") -> str:
        namespace = self.take("namespace")
        return default if namespace is None else check_namespace(namespace)

    def take_any(self, names: Collection[str]) -> dict[str, str]:
        return {name: value for name in names if (value := self.take(name)) is not None}

    def refuse_leftovers(self) -> None:
        known = ", ".join(sorted(self._known)) or "none"
        for name in self._options:
            raise ConfigurationError(
                f"{self.scheme}:// has no option {name!r}; it takes {known}. Options are joined with '&'"
            )
