"""From a template to a response, for pages and for errors."""

from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from mqdelay import ConfigurationError, InvalidArgument, Unsupported
from mqdelay.web._formats import body_text, counted, from_now, indented, link, visible, words_and_times
from mqdelay.web._readings import REFRESH_SECONDS, PageNotReady
from mqdelay.web._site import site_of
from mqdelay.web._ticks import is_tick, runs_at

_VIEW = ("group", "topic", "error", "search", "start", "key", "after")

_templates = Environment(
    loader=PackageLoader("mqdelay.web"),
    autoescape=True,
    finalize=visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["link"] = link
_templates.filters |= {
    each.__name__: each
    for each in (body_text, counted, from_now, indented, is_tick, runs_at, words_and_times)
}


def render(
    request: Request, template: str, status: int = 200, *, needs_reload: bool = False, **values: Any
) -> Response:
    site = site_of(request)
    usual = {
        "site": site,
        "token": request.state.token,
        "query": request.query_params,
        "back": urlencode(list_view(request)),
        "page": request.url.path.rpartition("/")[2],
        "refresh": 0 if needs_reload else 1 if site.operations.running else REFRESH_SECONDS,
        "taken_at": None,
        "needs_reload": needs_reload,
    }
    return HTMLResponse(_templates.get_template(f"{template}.html").render(usual | values), status)


def static(name: str, media_type: str) -> Response:
    return Response(files("mqdelay.web").joinpath("static", name).read_bytes(), media_type=media_type)


def list_view(request: Request) -> dict[str, str]:
    """The search and the page of the list that the visitor is on, or came from."""
    is_list = request.url.path.rpartition("/")[2] in ("dead", "waiting")
    query = dict(request.query_params if is_list else parse_qsl(request.query_params.get("back", "")))
    return {name: query[name] for name in _VIEW if query.get(name)}


def redirect(request: Request, page: str, **query: object) -> Response:
    """The page's script cannot read a redirect, and takes any for a login's. So it gets none."""
    return RedirectResponse(link(page, **query), 204 if "x-mqdelay-script" in request.headers else 303)


async def without_slash(request: Request) -> Response:
    return RedirectResponse(
        f"../{quote(request.path_params['page'], safe='')}?{request.url.query}".rstrip("?")
    )


async def explain(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=404 | 405):  # A page's relative links might not work there.
            return PlainTextResponse(f"{error.detail}\n", error.status_code, error.headers)
        case HTTPException():
            kind, status, text = "refused", error.status_code, error.detail
        case InvalidArgument():
            kind, status, text = "refused", 400, str(error)
        case Unsupported():
            kind, status, text = "unsupported", 200 if request.method == "GET" else 409, str(error)
        case ConfigurationError() if request.method == "GET":
            kind, status, text = "unready", 503, str(error)
        case PageNotReady():
            kind, status, text = "slow", 503, ""
        case _:
            kind, status, text = "down", 503, str(error)
    refresh = 1 if status == 503 and request.method == "GET" else 0
    if text.partition(" ")[0].isalpha():  # Not a URL or an option.
        text = text[0].upper() + text[1:]
    return render(
        request,
        "problem",
        status,
        kind=kind,
        text=text,
        refresh=refresh,
        sent=getattr(request.state, "form", None),
    )
