"""Who may see the pages, and who may change things through them."""

import asyncio

import pytest
from starlette.responses import RedirectResponse

from mqdelay import InvalidArgument
from tests.servers.operations.helpers import kill
from tests.servers.web.helpers import Visitor
from tests.support import dead_letters

pytestmark = pytest.mark.targets("memory")


async def test_only_known_host_names_are_served(new_app):
    visitor = Visitor(new_app(hosts=["Shop.example:8443", ".ops.example", "*.dev.example"]))
    served = (
        "localhost:1 LOCALHOST. [::1]:8080 127.0.0.1 shop.example ops.example a.ops.example a.dev.example"
    )
    refused = (
        "evil.example localhost.evil.example 127.0.0.1.evil.example a.shop.example xops.example [ a@localhost"
    )
    for hosts, status in ((served.split(), 200), ([*refused.split(), "localhost/x", ""], 400)):
        for host in hosts:
            for path in ("", "static/style.css"):
                assert (await visitor.get(path, headers={"host": host})).status_code == status, host
    assert "--host NAME" in (await visitor.get("", headers={"host": "evil.example"})).text
    assert (await Visitor(new_app(hosts=["*"]), "http://any.example").open()).status == 200


async def test_mistaken_options_are_refused(new_app, caplog):
    app = new_app(hosts=["", " shop.example", "https://other.example"])  # As Django allows.
    statuses = [(await Visitor(app, f"http://{name}.example").open()).status for name in ("shop", "other")]
    assert (statuses, caplog.text.count("no scheme")) == ([200, 400], 1)
    with pytest.raises(InvalidArgument, match="empty"):
        new_app(password="")


async def test_the_password(new_app):
    visitor = Visitor(new_app(password="sé:same"))
    assert (await visitor.get("", auth=("anyone", "sé:same"))).status_code == 200
    assert (await visitor.get("", auth=("sé:same", "sé"))).status_code == 401
    for header in (b"", b"Basic", b"Basic !!", b"Basic /w==", b"Basic \xff", b"Bearer x"):
        refused = await visitor.get("waiting", headers={"authorization": header})
        assert (refused.status_code, refused.headers["www-authenticate"][:5]) == (401, "Basic")


@pytest.mark.parametrize(
    ("verdict", "status"), [(True, 200), (False, 403), (None, 403), (RedirectResponse("/login"), 307)]
)
async def test_the_services_own_login(new_app, verdict, status):
    async def authorize(request):
        return verdict

    response = await Visitor(new_app(authorize=authorize)).get("", follow_redirects=False)
    assert response.status_code == status


async def test_every_answer_forbids_framing_and_foreign_content(new_app):
    visitor = Visitor(new_app())
    for path in ("", "static/page.js", "nowhere", "waiting?after=junk"):
        headers = (await visitor.get(path)).headers
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "frame-ancestors 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]
        assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")


async def test_another_site_cannot_forge_a_change(mq, visit):
    await mq.publish("order", 1, delay="1h", key=7)
    page = await visit("message", topic="order", key=7)
    forgeries = [
        {"token": ""},
        {"token": "guess"},
        {"headers": {"cookie": ""}},
        {"headers": {"cookie": "mqdelay_token_="}, "token": ""},
        {"headers": {"origin": "http://evil.example"}},
        {"headers": {"origin": "http://127.0.0.1:9"}},
        {"headers": {"origin": "null"}},
        {"headers": {"sec-fetch-site": "cross-site"}},
        {"headers": {"sec-fetch-site": "same-site"}},
        {"padding": "x" * 5000},
    ]
    for forgery in forgeries:
        assert (await page.press("Yes, cancel it", **forgery)).status == 403, forgery
    [cancel] = [url for label, url, _ in page.forms if label == "Yes, cancel it"]
    assert (await visit(cancel)).status == 405
    assert await mq.get("order", key=7)

    behind_a_proxy = {"origin": "https://shop.example", "sec-fetch-site": "same-origin"}
    assert "is cancelled" in (await page.press("Yes, cancel it", behind_a_proxy)).text
    assert not await mq.get("order", key=7)


async def test_it_is_read_only_by_default(mq, new_app, visit):
    await kill(mq, [1])
    await mq.publish("order", 1, delay="1h", key=7)
    waiting = await mq.get("order", key=7)
    dead = await visit("dead")
    pages = [await visit("message", topic="order", key=7), dead, await dead.follow("Drop…")]
    changes = [(url, fields) for page in pages for label, url, fields in page.forms if label != "Find"]
    assert len(changes) == 6

    visitor = Visitor(new_app())
    for path in ("message?topic=order&key=7", "dead"):
        page = await visitor.open(path)
        assert "--allow-changes" in page.text
        assert 'method="post"' not in page.html
    for url, fields in changes:
        refused = await visitor.post(url, data=fields | {"token": next(iter(visitor.cookies.values()))})
        assert (refused.status_code, "read-only" in refused.text) == (403, True)
    assert await mq.get("order", key=7) == waiting
    assert len(await dead_letters(mq)) == 1


@pytest.mark.targets("memory")
async def test_authorize_may_be_a_plain_function(new_app):
    visitor = Visitor(new_app(authorize=lambda request: "pass" in request.query_params))
    assert [(await visitor.open(path)).status for path in ("waiting", "waiting?pass")] == [403, 200]


async def test_guesses_are_limited_and_shut_out_nobody_who_is_in(new_app, monkeypatch):
    app = new_app(password="sesame")
    operator, guesser = Visitor(app, auth=("", "sesame")), Visitor(app)
    await operator.open()
    statuses = [(await guesser.get("", auth=("", str(n)))).status_code for n in range(11)]
    assert statuses == [401] * 10 + [429]
    assert (await guesser.get("", auth=("", "sesame"))).status_code == 429
    assert (await operator.open()).status == 200
    monkeypatch.setattr("mqdelay.web._passwords._WINDOW_SECONDS", 0)
    assert (await guesser.get("", auth=("", "sesame"))).status_code == 200


async def test_tabs_that_open_together_can_both_make_changes(mq, new_app):
    await kill(mq, [1, 2])
    browser = Visitor(new_app(allow_changes=True))
    for tab in await asyncio.gather(browser.open("dead"), browser.open("dead")):
        assert (await tab.press("Replay")).status == 200


async def test_a_proxy_that_rewrites_host_is_named(mq, visit):
    refused = await (await visit()).press("Run the checks", {"origin": "http://shop.example"})
    assert (refused.status, "proxy rewrites Host" in refused.text) == (403, True)
