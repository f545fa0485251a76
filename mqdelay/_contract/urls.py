"""URLs as applications hold them: in other libraries' objects, and in other libraries' spellings."""

import re
from typing import Protocol, TypeAlias, runtime_checkable

_SQLALCHEMY_SCHEME = re.compile(
    r"(postgres(?:ql)?)\+(?:psycopg\w*|asyncpg|pg8000)|(sqlite)\+(?:aiosqlite|pysqlite)|(mysql|mariadb)\+\w+"
)
_CELERY_SCHEMES = {"pyamqp": "amqp", "librabbitmq": "amqp"}
# They tune SQLAlchemy's use of a driver, and say nothing about the database.
_SQLALCHEMY_OPTIONS = ("prepared_statement_cache_size", "async_fallback", "check_same_thread")


@runtime_checkable
class _PydanticUrl(Protocol):
    def unicode_string(self) -> str: ...


@runtime_checkable
class _SqlAlchemyUrl(Protocol):
    def render_as_string(self, hide_password: bool = ...) -> str: ...


@runtime_checkable
class _Secret(Protocol):
    def get_secret_value(self) -> "str | _PydanticUrl": ...


Url: TypeAlias = str | _PydanticUrl | _SqlAlchemyUrl | _Secret
"""Text, one of pydantic's URL or DSN types, a `SecretStr`, or SQLAlchemy's `URL`."""


def url_text(url: Url) -> str:
    """With its password, which `str()` hides for some of these types."""
    if isinstance(url, _Secret):
        url = url.get_secret_value()
    if isinstance(url, _SqlAlchemyUrl):
        return _with_spaces(url.render_as_string(hide_password=False))
    return str(url) if isinstance(url, _PydanticUrl) else url


def clean_form(url: str) -> str:
    """Rewrite a URL that names SQLAlchemy's or Celery's driver. mqdelay always uses its own."""
    scheme, _, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if sql := _SQLALCHEMY_SCHEME.fullmatch(scheme):
        return f"{sql[1] or sql[2] or sql[3]}://{_without_driver_options(_with_spaces(rest), scheme)}"
    return f"{_CELERY_SCHEMES.get(scheme, scheme)}://{rest}"


def _with_spaces(url: str) -> str:
    """In SQLAlchemy's options, a '+' is a space."""
    base, mark, query = url.partition("?")
    return base + mark + query.replace("+", "%20")


def _without_driver_options(url: str, scheme: str) -> str:
    base, mark, query = url.partition("?")
    options = [option for option in query.split("&") if option.partition("=")[0] not in _SQLALCHEMY_OPTIONS]
    if scheme.endswith("+asyncpg"):
        options = [re.sub("^ssl=", "sslmode=", option) for option in options]
    return base + mark + "&".join(options)
