"""The pages of `mqdelay web`, as an ASGI app that a service can mount. Needs the extra `mqdelay[web]`."""

from mqdelay import ConfigurationError

try:
    from mqdelay.web._app import WebApp
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"the web page needs {error.name}: install mqdelay with its extra, mqdelay[web]"
    ) from error

__all__ = ["WebApp"]
